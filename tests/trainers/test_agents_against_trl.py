"""On the same turns of the model, an agent gives the stock trainer's tokens, rewards and gradients."""

from collections import Counter, defaultdict

import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from ablate.spec import usercode
from ablate.tasks.episode import json_tool_call
from ablate.trainers.trl import grpo
from tests.jobs import execute
from tests.tasks.agents import SOURCE, save_chat_model
from tests.trainers.test_against_trl import Gradients

LONGEST = 420


def xml_call(name, arguments):
    given = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"


def scripts(call):
    """The turns of each episode. The last is said again for as long as the episode goes on."""
    add = call("add", {"amount": 2})
    return [
        ["No need."],
        [f"Let me add.\n{add}", "Done."],
        [f"{call('halve', {'number': 3})}\n{call('double', {'number': 4})}\n{add}", add, "Three at once."],
        [call("add", {"amount": -1}), call("missing", {}), call("add", {"wrong": 1}), "Errors."],
        [add],  # until a limit ends it
        ["<tool_call>\n{broken\n</tool_call>"],
        [add, "On and on. " * 60],
        ["Long. " * 54 + add, "Never said."],  # the result does not fit
    ]


@pytest.mark.parametrize(
    ("template", "call", "environment", "fields"),
    [
        ("qwen3", json_tool_call, "Counter", {"mask_truncated_completions": True}),
        ("qwen3_5_nothink", xml_call, "BOTH", {"max_tool_calling_iterations": 2, "loss_type": "grpo"}),
    ],
)
def test_tokens_rewards_and_gradients(project, monkeypatch, template, call, environment, fields):
    project.write("agent.py", SOURCE.replace("random.randrange(10**6)", "7"))
    rows = [
        {"prompt": [{"role": "user", "content": "Go."}], "answer": goal, "environment": name}
        for goal, name in ((2, "count"), (5, "dice"))
    ]
    project.write_rows("train.jsonl", rows)
    model = save_chat_model(project.path / "model", template)
    study = project.plan(
        *("task=prompts", "task.data=train.jsonl", "task.eval_data=train.jsonl", "task.rewards=agent.py"),
        *("task.tools=agent.py", f"task.environment=agent.py:{environment}", f"model={model}"),
        *("train.max_steps=1", "train.prompts_per_step=2", "train.num_generations=8", "train.threads=1"),
        *(f"task.max_completion_length={LONGEST}", "train.trl.shuffle_dataset=false"),
        *("train.keep_trajectories=true", *(f"train.trl.{name}={value}" for name, value in fields.items())),
    )
    said, ours, taken = defaultdict(list), Gradients(), Counter()

    class Scripted:
        def __init__(self, task, split, model, codec, *_):
            self.codec = codec

        def generate(self, requests, end_ids, stop):
            for request in requests:
                script = scripts(call)[request.episode % 8]
                text = script[min(taken[request.episode], len(script) - 1)]
                taken[request.episode] += 1
                said[tuple(request.ids)].append(self.codec.encode(f"{text}<|im_end|>"))
                yield said[tuple(request.ids)][-1][: request.max_tokens]

    run = grpo.EpisodeTrainer.run
    monkeypatch.setattr(grpo, "local_backend", Scripted)
    monkeypatch.setattr(grpo.EpisodeTrainer, "run", lambda t, resume: (t.add_callback(ours), run(t, resume)))
    (folder,) = execute(study)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            return [said[tuple(ids)].pop(0)[:LONGEST] for ids in prompt_ids], None, None

        def _calculate_rewards(self, inputs, prompts, completions, *args):
            self.seen = completions, super()._calculate_rewards(inputs, prompts, completions, *args)
            return self.seen[1]

    AcceleratorState._reset_state(reset_partial_state=True)
    agent, theirs = usercode.load(str(project.path / "agent.py")), Gradients()
    plain = {
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "shuffle_dataset": False,
    }
    sizes = {"max_steps": 1, "max_completion_length": LONGEST, "per_device_train_batch_size": 16}
    stock = Replaying(
        str(model),
        [agent.reached, agent.talk],
        GRPOConfig(str(project.path / "stock"), **plain, **sizes, **fields),
        Dataset.from_list(rows),
        callbacks=[theirs],
        tools=[agent.double, agent.halve],
        environment_factory=getattr(agent, environment),
    )
    stock.train()

    traces, (completions, rewards) = list(folder.trajectories.read(1)), stock.seen
    assert not any(said.values())
    assert [trace["messages"] for trace in traces] == completions
    scored = [[t["components"][name] for name in ("reached", "talk", "Counter")] for t in traces]
    known = torch.tensor([[torch.nan if value is None else value for value in row] for row in scored])
    torch.testing.assert_close(known, rewards, equal_nan=True)
    assert theirs.steps[0].norm() > 0.01
    torch.testing.assert_close(ours.steps[0], theirs.steps[0], atol=2e-5, rtol=1e-3)
    endings = {"done", "out_of_tokens", *(["out_of_turns"] if "loss_type" in fields else [])}
    assert {trace["ending"] for trace in traces} == endings
    assert traces[3]["metrics"]["tool_errors"] == (2 if "loss_type" in fields else 3)
