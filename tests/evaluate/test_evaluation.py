import json

import pytest
from transformers import AutoModelForCausalLM

from ablate.cli.main import main
from ablate.evaluate.cell import CellEvaluation, subsample
from ablate.evaluate.traces import means, question_scores
from ablate.rollout.backends.generate import InProcessBackend
from ablate.rollout.backends.selection import local_backend
from ablate.spec.config import EvalConfig
from ablate.store.cells import CellFolder
from ablate.tasks import Reply, Task, TaskConfig
from ablate.tasks.prompts import Prompts
from ablate.tasks.scorer import Scorer
from tests.tiny_models import build_model, byte_codec, checked, save_model


def test_mean_and_pass_at_k():
    samples = {"a": [1, 0, 0, 0], "b": [0, 0, 0, 0]}
    traces = [
        {
            "id": "same",
            "components": {"right": value},
            "metrics": {"graded": value / 2, "rare": value or None},
        }
        for values in samples.values()
        for value in values
    ]
    scores = question_scores(traces, dict.fromkeys(("right", "graded", "rare"), "higher"), samples=4)
    assert scores.ids == ["same", "same#2"]
    assert means(scores) == {
        "right": 1 / 8,
        "right_pass@2": 1 / 4,
        "right_pass@4": 1 / 2,
        "graded": 1 / 16,
        "rare": 1,
    }


def test_a_subsample_is_fixed_and_nested():
    small, large = subsample(100, 10), subsample(100, 30)
    assert small == subsample(100, 10) != list(range(10))
    assert set(small) < set(large)
    assert list(subsample(100, None)) == list(range(100))


def test_an_interrupted_sampled_evaluation_equals_an_unbroken_one(project):
    model = AutoModelForCausalLM.from_pretrained(save_model(project.path / "model"))
    options = {
        "rewards": str(project.path / "rewards.py"),
        "prompt_field": "question",
        "max_completion_length": 4,
    }
    task = Prompts(Prompts.Config(target="prompts", **options))
    rows, settings = (
        task.rows(str(project.path / "test.jsonl"), "test"),
        EvalConfig(samples=2, temperature=1, batch_size=4),
    )
    broken, whole = (
        CellEvaluation(CellFolder(project.path / name), rows, Scorer(task), settings) for name in "ab"
    )

    backend = InProcessBackend(model, byte_codec(), {"temperature": 1.0}, settings.batch_size)

    def interrupt(questions):
        if questions == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        broken.generate(backend, byte_codec(), interrupt)
    for evaluation, expected in ((broken, [6, 7]), (whole, [2, 4, 6, 7])):
        reached = []
        evaluation.generate(backend, byte_codec(), reached.append)
        evaluation.finish({}, {}, compress=False)
        assert reached == expected
    assert list(broken.folder.traces()) == list(whole.folder.traces())
    assert whole.folder.summary().n == 7


class TwoTurns(Task):
    def step(self, episode):
        return Reply("more") if len(episode.turns) == 1 else Reply(ending="done")


def test_the_samples_of_a_question_are_the_same_in_every_batch_and_backend(tmp_path):
    model, codec = build_model(), byte_codec()
    task = TwoTurns(TaskConfig(target="test", max_turn_length=5))
    task.ends_when_cut, task.stop = False, tuple("abcdefghijklmnopqrstuvwxyz")  # rows end at different times
    rows = [{"id": number, "prompt": "?" * (1 + number % 3)} for number in range(5)]

    def samples(batch_size, fast=(), seed=0):
        settings = EvalConfig(samples=3, temperature=0.8, top_k=100, batch_size=batch_size, seed=seed)
        folder = CellFolder(tmp_path / f"{batch_size}-{len(fast)}-{seed}")
        sampling = settings.model_dump(include={"temperature", "top_p", "top_k"})
        backend = local_backend(task, "test", model, codec, sampling, batch_size, fast)
        CellEvaluation(folder, rows, Scorer(task), settings).generate(backend, codec, lambda _: None)
        return [tuple(turn["text"] for turn in trace["turns"]) for trace in folder.appended()]

    expected, fast = samples(1), ("prefix_cache", "lean_forward")
    assert len(set(expected)) == 15
    assert samples(7) == samples(64) == samples(2, fast) == samples(64, fast) == expected
    assert set(samples(64, seed=1)).isdisjoint(expected)
    folder = save_model(tmp_path / "model")
    assert (checked(folder), checked(folder, eval={"temperature": 1})) == ([], ["question_streams"])


def test_predictions_made_elsewhere_are_scored_with_the_users_rewards(project, monkeypatch, capsys):
    rows = [
        {"prompt": "1+1=", "answer": 2, "completion": text}
        for text in ([{"role": "assistant", "content": "2"}], "333")
    ]
    monkeypatch.chdir(project.path)
    words = [
        "score",
        str(project.write_rows("out.jsonl", rows)),
        "--task",
        "prompts",
        "task.rewards=rewards.py",
    ]
    project.write_rows("other.jsonl", [{"prompt": "2+2=", "answer": 4}] * 2)  # no concern of rows without ids
    assert main([*words, "reward.weights.brevity=0", "task.data=other.jsonl", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result == {"n": 2, "metrics": {"correct": 0.5, "brevity": pytest.approx(-0.2), "reward": 0.5}}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "?", "answer": 1, "completion": None}, "completion must be text"),
        ({"prompt": "?", "completion": "1"}, "needs the column answer"),
        ({"id": 0, "turns": ["2"]}, "turns.0"),
        ({"id": 0, "prompt": "1+1=", "turns": []}, "a different prompt from the one in this trace"),
    ],
)
def test_what_cannot_be_scored_is_named(project, monkeypatch, capsys, row, message):
    monkeypatch.chdir(project.path)
    project.write_rows("rows.jsonl", [{"prompt": "2+2=", "answer": 4}])
    settings = ["task=prompts", "task.rewards=rewards.py", "task.data=rows.jsonl"]
    assert main(["score", str(project.write_rows("out.jsonl", [row])), *settings]) == 2
    assert message in capsys.readouterr().err


def test_every_task_gets_its_length_turns_and_tool_calls(tmp_path):
    task = TwoTurns(TaskConfig(target="test", max_turn_length=3))
    task.ends_when_cut = False
    rows = [{"id": 1, "prompt": "?"}]
    evaluation = CellEvaluation(CellFolder(tmp_path), rows, Scorer(task), EvalConfig())
    backend = InProcessBackend(build_model(), byte_codec(), {"temperature": 0}, 1)
    evaluation.generate(backend, byte_codec(), lambda questions: None)
    evaluation.finish({}, {}, compress=False)
    metrics = evaluation.folder.summary().metrics
    assert (metrics["completion_tokens"], metrics["turns"], metrics["tool_calls"]) == (6, 2, 1)
