"""`task=reasoning_gym` in planning, in `ablate score` and in a whole study."""

import json

import pytest

from ablate.cli.commands.score import score_predictions
from ablate.spec.errors import UserError
from ablate.tasks.loading import build_task
from ablate.tasks.reasoning_gym import config
from tests.gym.conftest import SMALL
from tests.jobs import execute

TOY = (*SMALL, "name=study", "model=toy", "model.scratch.context=512", "task.max_completion_length=8")


def test_another_release_of_the_library_gives_other_ids(project, preflight_in_process, monkeypatch):
    def ids(*overrides):
        (run,) = project.plan(*TOY, *overrides).plan.runs
        return [run.start, run.id, run.cells[-1].id]

    plan, before = project.plan(*TOY).plan, ids()
    assert [old == new for old, new in zip(before, ids("task.eval_levels=1"), strict=True)] == [1, 1, 0]
    monkeypatch.setattr(config, "version", lambda _: "9.0")
    assert set(before).isdisjoint(ids())
    with pytest.raises(UserError, match=r"planned with reasoning-gym 0\.\S+, and this process has 9\.0"):
        build_task(plan.config_of(plan.runs[0]).task)


def test_completions_are_scored_by_the_id_of_their_row(project, make_task):
    held_out, trained = (make_task().rows(None, split)[0] for split in ("test", "train"))
    right = {"id": held_out["id"], "completion": f"<answer>{held_out['answer']}</answer>"}
    file = project.write_rows("said.jsonl", [right, {"id": trained["id"], "completion": "no idea"}])
    metrics = score_predictions(file, list(SMALL), project.path)["metrics"]
    assert (metrics["accuracy"], metrics["reward"]) == (0.5, pytest.approx(0.55))
    with pytest.raises(UserError, match="no generated row has the id chain_sum-"):
        score_predictions(file, [*SMALL, "task.data_seed=1"], project.path)


def test_the_breakdown_averages_each_generator_and_level(make_task):
    played = [("gcd", 0, 1), ("gcd", 1, 0), ("gcd", 1, 1), ("lcm", None, 0)]
    traces = (
        {"generator": name, "level": level, "components": {"correct": right, "score": 0.5, "format": 1}}
        for name, level, right in played
    )
    tables = {
        title: [[*row.values()][:3] for row in rows] for title, rows in make_task().tables(traces).items()
    }
    assert tables == {
        "By generator": [["gcd", 3, 2 / 3], ["lcm", 1, 0]],
        "By level": [["gcd 0", 1, 1], ["gcd 1", 2, 0.5]],
    }


@pytest.mark.slow
def test_a_study_ends_in_a_report_whose_traces_score_the_same_again(project, preflight_in_process):
    mix = ("task.generators=[chain_sum,gcd]", "task.levels=[0,1]")
    study = project.plan(*TOY, *mix, "curriculum=none,easy_to_hard", "warm_start.steps=60")
    execute(study, stages=("warm_start", "train", "evaluate"))
    study.save()
    project.run("report", "study", "--no_plots")
    assert "By generator" in (project.root / "study/report.html").read_text()
    run = study.plan.runs[1]
    traces = list(study.cell_folder(run, run.cells[-1]).traces())
    assert any(trace["components"]["format"] for trace in traces), json.dumps(traces[0])
    scored = score_predictions(project.write_rows("traces.jsonl", traces), [*SMALL, *mix], project.path)
    for name in ("score", "format"):
        assert scored["metrics"][name] == pytest.approx(sum(t["components"][name] for t in traces) / 6)
