import pytest

from tests.project import REWARDS, TOY


def ids(project, *overrides):
    """Of the warm start, the run and its evaluation."""
    (run,) = project.plan(*TOY, *overrides).plan.runs
    return run.start, run.id, run.cells[-1].id


def changed(before, after):
    return [
        part for part, old, new in zip(("start", "run", "eval"), before, after, strict=True) if old != new
    ]


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        (
            ["name=other", "root=elsewhere", "launcher.slots=7", "train.save_steps=1", "train.micro_batch=2",
             "train.keep_optimizer=1", "eval.metric=brevity", "eval.batch_size=3",
             "task.components.correct.retries=2", "reward.weights.brevity=1.0", "reward.weights.correct=1"],
            [],
        ),
        (["eval.temperature=1"], ["eval"]),
        (["task.eval_data=train.jsonl"], ["eval"]),
        (["task.components.again={function:'rewards.py:brevity',eval_only:true}"], ["eval"]),
        (["seed=43"], ["run", "eval"]),
        (["reward.weights.brevity=0.2"], ["run", "eval"]),
        (["model.lora.rank=2"], ["run", "eval"]),
        (["warm_start.steps=21"], ["start", "run", "eval"]),
    ],
)  # fmt: skip
def test_what_a_setting_changes(project, overrides, parts):
    assert changed(ids(project), ids(project, *overrides)) == parts


def test_data_counts_by_content_and_not_by_path(project):
    before = ids(project)
    (project.path / "train.jsonl").rename(project.path / "moved.jsonl")
    assert ids(project, "task.data=moved.jsonl") == before
    project.write_rows("train.jsonl", [{"question": "1+1=", "answer": 2}])
    assert changed(before, ids(project)) == ["start", "run", "eval"]


def test_evaluation_data_changed_under_the_same_path_is_evaluated_again(project):
    before = ids(project)
    project.write_rows("test.jsonl", [{"question": "1+1=", "answer": 2}])
    assert changed(before, ids(project)) == ["eval"]


@pytest.mark.parametrize("edited", ["rewards.py", "helpers/text.py", "helpers/deep.py", "words.txt"])
def test_a_reward_counts_with_its_imports_and_declared_files(project, edited):
    project.write("rewards.py", f"from helpers import text\nABLATE_FILES = ['words.txt']\n{REWARDS}")
    project.write("helpers/text.py", "from .deep import LIMIT\n")
    project.write("helpers/deep.py", "LIMIT = 1\n")
    project.write("words.txt", "a\n")
    before = ids(project)
    project.write("unrelated.py", "x = 1")
    assert ids(project) == before
    with (project.path / edited).open("a") as file:
        file.write("b = 2\n")
    assert changed(before, ids(project)) == ["run", "eval"]


def test_the_order_of_weights_has_no_say(project):
    project.write("conf/reward/ab.yaml", "weights: {correct: 0.7, brevity: 0.3}")
    project.write("conf/reward/ba.yaml", "weights: {brevity: 0.3, correct: 0.7}")
    first, second = project.plan(*TOY, "reward=ab,ba").plan.runs
    assert first.id == second.id


@pytest.mark.parametrize(
    ("overrides", "released"),
    [
        (TOY, ("1e67e11cfcd0", "fe2e8c872d56", "970059d2f9d8")),
        (["task=tool_use"], ("44ec9fe6897c", "34964410cb6c", "7d4394f99d0c")),
        (["task=search_qa"], ("f30fbe6787b0", "427e4bd42837", "dee773d38d32")),
        (["task=verify"], ("9f964bb320a0", "66409ffef886", "2bcead8f92dc")),
        (["task=recommend"], ("1e4d1d71961c", "3344e65968dc", "6b192c1d043e")),
    ],
    ids=["prompts", "tool_use", "search_qa", "verify", "recommend"],
)
def test_released_ids_never_move(project, overrides, released):
    """A change here would make every user's finished runs train again."""
    (run,) = project.plan(*overrides).plan.runs
    assert (run.start, run.id, run.cells[-1].id) == released
