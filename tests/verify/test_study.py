"""Planning, the two sweeps, and the guide."""

import csv
import re
import shlex
from itertools import islice

import pytest

import ablate
from ablate.planning.amend import plan_evaluation, plan_fork
from ablate.report.publish import publish
from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
from ablate.tasks.loading import build_task
from tests.jobs import execute
from tests.project import CHECKOUT, weights
from tests.tiny_models import save_model
from tests.verify.problems import as_verl, problem, write_parquet

ALL_STAGES = ("warm_start", "train", "evaluate")
SMALL = (
    *(
        "task=verify",
        "name=study",
        "task.data=rows.jsonl",
        "task.eval_data=rows.jsonl",
        "model.scratch.layers=1",
    ),
    *("warm_start.steps=30", "warm_start.batch_size=4", "warm_start.learning_rate=1e-2", "model.lora=null"),
    *("train.max_steps=2", "train.save_steps=1", "train.prompts_per_step=1", "train.keep_trajectories=true"),
)


@pytest.fixture
def project(project, preflight_in_process):
    project.write_rows("rows.jsonl", [problem("3", "7") | {"id": f"q{n}"} for n in range(4)])
    return project


def test_the_price_sweep_has_eight_arms_from_one_start_policy(project):
    plan = project.plan("sweep=explore_cost", "task.data=rows.jsonl", "task.eval_data=rows.jsonl").plan
    assert len(plan.runs) == len({run.id for run in plan.runs}) == 24
    assert len({run.start for run in plan.runs}) == 1
    seen = {}
    for run in plan.runs[::3]:
        config = plan.config_of(run)
        assert (config.advantage.scale, config.model.lora.rank, config.eval.every) == ("none", 8, 5)
        system = build_task(config.task).prompt(problem("3"))[0]["content"]
        seen[config.reward.weights["per_explore"], config.task.stated] = re.findall(r"costs (.*)\.", system)
    prices = (0.01, 0.05, 0.1, 0.3)
    assert seen == {(p, stated): [str(p)] * stated for p in prices for stated in (True, False)}
    # What the model is not told changes no rollout.
    assert len({str(plan.setup_of(run).identity["task"]) for run in plan.runs}) == 5


@pytest.mark.parametrize(("model", "rank"), [("qwen3_5_9b_rank64", 64), ("qwen2_5_1_5b", 16)])
def test_the_price_sweep_trains_an_adapter_on_any_model(configure, model, rank):
    assert configure(f"model={model}", "model.lora={}").model.lora.rank == rank


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.system_prompt=cheking"], "did you mean checking"),
        (["task.judge.model=m"], "give both task.judge.url and task.judge.model"),
        (["task.hold_out=0.2"], "set task.data=FILE"),
        (["task.data=rows.jsonl"], "set task.eval_data=FILE, or split it"),
        (["task.data=rows.jsonl", "task.hold_out=0.001"], "no question of .* is held out"),
        (["curriculum.components=[per_explore]"], "set task.stated=false"),
    ],
)
def test_mistakes_are_named_before_any_job(project, overrides, message):
    with pytest.raises(UserError, match=message):
        project.plan("task=verify", *overrides)


def test_a_fork_charges_and_states_its_new_price_from_that_step_on(project):
    study = project.plan(*SMALL)
    execute(study)
    forked = plan_fork(study, study.plan.runs, 1, ["reward.weights.per_explore=0.01"], "cheap", False).study
    execute(forked)
    forked.save()
    frame = ablate.load(forked.path).trajectories(arm="cheap")
    assert frame["metrics.explores"].groupby(frame.step).max().min() > 0
    for step, price in ((1, 0.05), (2, 0.01)):
        at = frame[frame.step == step]
        assert all(prompt[0]["content"].endswith(f"costs {price}.") for prompt in at.prompt)
        assert list(at.reward) == pytest.approx(at["metrics.accuracy"] - price * at["metrics.explores"])
    again = plan_evaluation(forked, [], dry_run=True).study.plan  # from the stored weights, all written out
    assert [run.cells for run in again.runs] == [run.cells for run in forked.plan.runs]


def summary_rows(study):
    with (study.path / "summary.csv").open() as text:
        return list(csv.DictReader(text))


def test_a_probe_trains_nothing_and_lists_every_trajectory_finished_or_not(project):
    save_model(project.path / "model")  # its weights are random, so it never submits
    settings = ("model=model", "task.eval_data=rows.jsonl", "task.max_turn_length=3", "seed=1,2")
    study = project.plan("sweep=prompt_probe", *settings, "task.system_prompt='Go on.','Be wary.'")
    assert {run.steps for run in study.plan.runs} == {0}
    execute(study, ALL_STAGES)
    last = study.plan.runs[-1]
    for name in ("summary.json", "traces.jsonl"):
        (study.cell_folder(last, last.cells[0]).path / name).unlink()
    report = publish(study, figures=False)

    rows = summary_rows(study)
    keys = {(row["task.system_prompt"], row["task.stated"], row["seed"], row["id"]) for row in rows}
    assert len(keys) == len(rows) == 2 * 2 * 2 * 4
    assert [row["ending"] for row in rows[-4:]] == ["missing"] * 4
    assert {(row["ending"] in ("context", "no_call"), row["accuracy"]) for row in rows[:-4]} == {
        (True, "0.0")
    }
    assert report.summary["arms"][0]["metrics"]["accuracy"]["values"] == {"1": 0, "2": 0}
    assert [row["name"] for row in report.summary["references"]] == ["first candidate", "majority", "oracle"]


@pytest.mark.slow
def test_the_guide(project):
    guide = (CHECKOUT / "docs" / "tasks" / "verify.md").read_text().partition("## Guide")[2]
    commands = re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].replace("\\\n", "").splitlines()
    printed = [project.run(*shlex.split(command, comments=True)[1:]).stdout for command in commands]
    assert "smoke test" in printed[0] and "fork of priced at step 15" in printed[-1]

    summary = project.summary("prices")
    scores = {arm["name"]: arm["metrics"]["accuracy"]["mean"] for arm in summary["arms"]}
    first, majority, _ = (reference["scores"]["accuracy"] for reference in summary["references"])
    assert list(scores) == ["priced", "cheaper"]
    assert min(scores.values()) > summary["start"]["accuracy"] > max(first, majority)
    plots = project.root / "prices" / "plots"
    assert "priced, forked at step 15" in (plots / "learning_curves.svg").read_text()
    assert all(f">{name}<" in (plots / "task_accuracy_by_explores.svg").read_text() for name in scores)

    code = re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1].replace('"prices"', repr(str(plots.parent)))
    exec(code, names := {})
    assert len(names["explores"]) == 2 * 30


@pytest.mark.slow
def test_a_real_model_is_probed_and_trained_on_real_candidates_from_parquet(project, real_file):
    rows = [as_verl(row) for _, row in islice(read_rows(real_file), 2)]
    path = write_parquet(project.path / "rows.parquet", rows)
    shared = ("model=smollm2_135m", f"task.eval_data={path}", "task.max_turn_length=12", "seed=1")
    probe = project.plan("sweep=prompt_probe", *shared, "task.stated=true", "task.system_prompt=checking")
    execute(probe, ALL_STAGES)
    publish(probe, figures=False)
    assert [row["id"] for row in summary_rows(probe)] == ["gsm8k-test-0", "gsm8k-test-1"]

    # So few tokens hold no answer. A reward for length gives the adapter something to learn.
    project.write("length.py", "def length(completions):\n    return [len(str(c)) for c in completions]\n")
    steps = ("train.max_steps=2", "train.save_steps=1", "train.prompts_per_step=1", "train.num_generations=2")
    (run,) = execute(
        project.plan("task=verify", *shared, f"task.data={path}", "task.rewards=length.py", *steps)
    )
    assert weights(run) != (run.checkpoint(1).path / "adapter_model.safetensors").read_bytes()
    assert (run.final / "adapter_config.json").exists()
