import pytest

from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.tasks.loading import has_own_dev_split
from ablate.tasks.tool_use.task import ToolUse, ToolUseConfig
from tests.project import TOY

BOTH = "eval.benchmarks={test:null,dev:null}"


def planned(project, *overrides):
    (run,) = project.plan(*overrides).plan.runs
    return run.id, {cell.dataset: cell.id for cell in run.cells}


@pytest.mark.parametrize(
    ("task", "split"),
    [
        ("tool_use", "dev"),
        pytest.param("verify", "dev", marks=pytest.mark.slow),
        pytest.param("search_qa", "dev", marks=pytest.mark.slow),
        pytest.param("recommend", "valid", marks=pytest.mark.slow),
    ],
)
def test_dev_and_test_are_the_cells_of_the_two_splits(project, task, split):
    runs = project.plan(f"task={task}", f"task.held_out=test,{split}").plan.runs
    test, dev = (run.cells[-1].id for run in runs)
    assert test != dev
    assert planned(project, f"task={task}", BOTH) == (runs[0].id, {"test": test, "dev": dev})


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        ("ablate.tasks.tool_use.ToolUse", {}, True),
        ("ablate.tasks.verify.Verify", {}, True),
        ("ablate.tasks.verify.Verify", {"data": "own.jsonl", "hold_out": 0.2}, False),
        ("ablate.tasks.search_qa.SearchQA", {}, True),
        ("ablate.tasks.search_qa.SearchQA", {"retriever": {"corpus": "own.jsonl"}}, False),
        ("ablate.tasks.recommend.Recommend", {}, True),
        ("ablate.tasks.recommend.Recommend", {"folder": "shop"}, False),
        ("never_imported.py:Mine", {}, False),
    ],
)
def test_which_tasks_have_a_dev_split(task, settings, expected):
    config = Config.model_validate({"task": {"_target_": task, **settings}, "model": {"name": "any"}})
    assert has_own_dev_split(config) is expected


def test_a_copy_of_the_test_rows_cannot_be_used_for_choosing(project):
    lines = (project.path / "test.jsonl").read_text().splitlines()
    project.write("copy.jsonl", "\n".join(reversed(lines)))
    with pytest.raises(UserError, match="dev is used for choosing, and has the same rows as test"):
        project.plan(*TOY, "eval.benchmarks.dev=copy.jsonl")
    _, cells = planned(project, *TOY, "eval.benchmarks.dev=copy.jsonl", "eval.used_for_choosing=[]")
    assert list(cells) == ["test", "dev"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ([BOTH, "task.held_out=dev"], "leave out task.held_out"),
        (["eval.benchmarks={test:null,valid:null}"], "the task's own as eval.benchmarks.dev=null"),
    ],
)
def test_one_generated_split_under_two_names_is_refused(project, overrides, fix):
    with pytest.raises(UserError, match=f"has the same rows as test.*{fix}"):
        project.plan("task=tool_use", *overrides)


@pytest.mark.slow
def test_ablate_eval_adds_the_dev_rows_to_a_study(project):
    short = ["warm_start.steps=2", "train.max_steps=1", "task.eval_size=4", "task.max_completion_length=16"]
    project.run("task=tool_use", "name=study", "seed=1", *short)
    project.run("eval", project.root / "study", "eval.benchmarks.dev=null")
    study = project.study()
    (run,) = study.plan.runs
    for cell in run.start_cells + run.cells:
        task = ToolUse(ToolUseConfig(_target_="", held_out=cell.dataset, eval_size=4))
        requests = [row["task"] for row in task.rows(None, "test")]
        prompts = [trace["prompt"][-1]["content"] for trace in study.cell_folder(run, cell).traces()]
        assert all(request in prompt for request, prompt in zip(requests, prompts, strict=True))
    assert [cell.dataset for cell in run.cells] == ["test", "dev"]
    assert project.summary()["benchmarks"] == ["test"]
