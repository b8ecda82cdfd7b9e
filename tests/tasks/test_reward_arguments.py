"""Rewards of every kind get the same arguments under `ablate` as under the stock `GRPOTrainer`."""

import json
import random

import pytest
from accelerate.state import AcceleratorState
from datasets import Dataset
from transformers import TrainerState
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from ablate.check.sampling import sample
from ablate.check.scoring import score
from ablate.cli.commands.score import score_predictions
from ablate.rollout.policy import Policy
from ablate.spec import usercode
from ablate.tasks.loading import build_task, with_task_schema
from ablate.tasks.scorer import Scorer
from ablate.trainers.start_policy import TEMPLATE
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.tiny_models import build_model, byte_codec, save_model

pytestmark = pytest.mark.usefixtures("preflight_in_process")

RECORDING = """
import copy, functools

CALLS = []

def _record(name, **arguments):
    logs = {key: callable(arguments.pop(key)) for key in ("log_metric", "log_extra")}
    CALLS.append((name, copy.deepcopy(arguments) | logs))
    return [len(str(ids)) % 5 for ids in arguments["completion_ids"]]

def plain(completions, **kwargs): return _record("plain", completions=completions, **kwargs)
async def waiting(completions, **kwargs): return _record("waiting", completions=completions, **kwargs)
def of_ids(completion_ids, **kwargs): return _record("of_ids", completion_ids=completion_ids, **kwargs)
def of_prompts(prompts, **kwargs): return _record("of_prompts", prompts=prompts, **kwargs)
def of_keys(**kwargs): return _record("of_keys", first=kwargs["completions"][0], **kwargs)
def generating(completions, **kwargs): yield from _record("generating", completions=completions, **kwargs)
anonymous = lambda completions, **kwargs: _record("anonymous", completions=completions, **kwargs)

def _named(completions, name, **kwargs): return _record(name, completions=completions, **kwargs)
bound = functools.partial(_named, name="bound")
overridden = functools.partial(_named, name="overridden", level="unless a column has this name")

def _factory(name):
    def reward(completions, **kwargs): return _named(completions, name, **kwargs)
    return reward
made = _factory("made")

def _bare(function):
    def inner(*args, **kwargs): return function(*args, **kwargs)
    return inner
def _wrapping(function): return functools.wraps(function)(_bare(function))
@_bare
def decorated(completion_ids, **kwargs): return _record("decorated", completion_ids=completion_ids, **kwargs)
@_wrapping
def wrapped(completions, **kwargs): return _named(completions, "wrapped", **kwargs)
assigned = _bare(_factory("assigned"))

class Object:
    def __call__(self, completion_ids, **kw): return _record("instance", completion_ids=completion_ids, **kw)
    def method(self, completions, **kwargs): return _named(completions, "method", **kwargs)
class Waiting:
    async def __call__(self, completions, name, **kwargs): return _named(completions, name, **kwargs)
instance, method = Object(), Object().method
waiting_instance = functools.partial(Waiting(), name="waiting_instance")
"""
KINDS = [
    *(
        "plain",
        "waiting",
        "of_ids",
        "of_prompts",
        "of_keys",
        "generating",
        "anonymous",
        "bound",
        "overridden",
    ),
    *("made", "decorated", "wrapped", "assigned", "instance", "method", "waiting_instance"),
]
STATE = ("global_step", "max_steps", "epoch", "num_train_epochs", "is_world_process_zero", "logging_steps")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
SETTINGS = ("train.threads=1", "train.prompts_per_step=2", "train.num_generations=2", "train.max_steps=3")
SETTINGS += ("train.trl.shuffle_dataset=false", "task=prompts", "task.rewards=rewards.py")


def generated_rows(seed, chat):
    """Four rows with mixed, nested and missing values. The last two lack a column that the others have."""
    rng = random.Random(seed)

    def value(depth=0):
        simple = [rng.randrange(99), round(rng.random(), 3), "1/2", " é\n", "", True, None]
        nested = [[value(1) for _ in range(2)], {rng.choice("xy"): value(1)}] if depth == 0 else []
        return rng.choice(simple + nested)

    def prompt(number):
        asked = [{"role": "user", "content": f"{number}+{rng.randrange(9)}?"}]
        tools = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "3"}]
        return rng.choice([asked, [*asked, *tools, *asked]]) if chat else asked[0]["content"]

    rows = [
        {
            "prompt": prompt(n),
            "level": n,
            "mixed": [18, "1/2"][n % 2],
            "completion": "unused",
            "tools": [CALL],
        }
        | {"nested": {"deep": [{"n": n}], rng.choice("xy"): n}, "any": {f"key{n}": value()}}
        | ({"rare": "here", "episodes": n} if n < 2 else {})
        for n in range(4)
    ]
    return [{"id": f"q{n}"} | row for n, row in enumerate(rows)] if seed % 2 else rows


def comparable(arguments):
    state = arguments["trainer_state"]
    assert isinstance(state, TrainerState)
    logged = [(r["step"], r["epoch"], pytest.approx(r["reward"])) for r in state.log_history]
    return arguments | {"trainer_state": [*(getattr(state, name) for name in STATE), logged]}


def taken(module):
    calls, module.CALLS[:] = list(module.CALLS), []
    return calls


def stock_trainer(kind, model, functions, file, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = GRPOConfig(
        output_dir=str(file.parent / "stock"),
        **{"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True},
        **{"shuffle_dataset": False, "num_generations": 2, "per_device_train_batch_size": 4},
        **options.pop("settings"),
    )
    rows = Dataset.from_json(str(file), cache_dir=str(file.parent / "cache"))
    return kind(str(model), functions, arguments, rows, **options)


@pytest.mark.parametrize(("seed", "chat"), [(0, False), (1, True), (2, True)])
def test_every_stage_passes_what_stock_trl_passes(project, monkeypatch, seed, chat):
    rows, model = generated_rows(seed, chat), save_model(project.path / "model")
    with_calls = "{{ message.content }}{{ message.get('tool_calls', '') }}"
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("{{ message.content }}", with_calls))
    data, module = (
        project.write_rows("rows.jsonl", rows),
        usercode.load(str(project.write("rewards.py", RECORDING))),
    )
    words = [*SETTINGS, f"model={model}", "task.data=rows.jsonl", "task.eval_data=rows.jsonl"]
    study = project.plan(*words, "task.max_completion_length=4", "eval.batch_size=2")
    batches, play_batch = [], EpisodeTrainer.play_batch

    def recording(trainer):
        batches.append(play_batch(trainer))
        return batches[-1]

    monkeypatch.setattr(EpisodeTrainer, "play_batch", recording)
    execute(study)
    ours, replayed = taken(module), iter(batches)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            return [episode.completion_ids for episode in next(replayed)], None, None

    functions = [getattr(module, name) for name in KINDS]
    stock_trainer(Replaying, model, functions, data, settings={"max_steps": 3}).train()
    theirs = taken(module)
    assert [name for name, _ in ours] == [name for name, _ in theirs] and len(ours) == 3 * len(KINDS)
    for (name, given), (_, expected) in zip(ours, theirs, strict=True):
        assert comparable(given) == comparable(expected), name
    trained = [arguments for name, arguments in theirs if name == "plain"]

    def plain_calls():
        return [arguments for name, arguments in taken(module) if name == "plain"]

    def data_of(arguments, stride=1):
        made = ("completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
        return {name: None if name in made else items[::stride] for name, items in arguments.items()}

    execute(study, ["evaluate"])
    evaluated = plain_calls()
    assert [data_of(call) for call in evaluated] == [data_of(call, 2) for call in trained[:2]] * 2
    start, end = (comparable(evaluated[n])["trainer_state"] for n in (0, -1))
    assert start == comparable(trained[0])["trainer_state"]
    assert end[:4] == [3, 3, 1.5, 2] and end[-1][:2] == comparable(trained[2])["trainer_state"][-1]

    checked(study, project)
    assert [data_of(call).keys() for call in plain_calls()][:1] == [trained[0].keys()]

    played = [row for row in rows for _ in range(2)]
    outputs = [
        pair for call in trained[:2] for pair in zip(call["completions"], call["completion_ids"], strict=True)
    ]
    predictions = [
        row | {"completion": c, "completion_ids": ids} for row, (c, ids) in zip(played, outputs, strict=True)
    ]
    score_predictions(project.write_rows("said.jsonl", predictions), list(SETTINGS), project.path)
    (scored,) = plain_calls()
    lists = {name: items + trained[1][name] for name, items in trained[0].items() if isinstance(items, list)}
    assert {name: items for name, items in scored.items() if isinstance(items, list)} == lists


def checked(study, project):
    """Sample and score as `ablate check` does."""
    config = with_task_schema(study.plan.config_of(study.plan.runs[0]))
    folder, task = study.store.check("samples"), build_task(config.task)
    folder.path.mkdir(parents=True)
    rollouts = sample(config, task, Policy.given(config), 4, folder)
    score(config, Scorer(task, reward=config.reward), rollouts, "plain")


TOOL_TASK = """
from transformers.utils import get_json_schema
from ablate.tasks import Reply, Task

def add(a: int, b: int) -> int:
    \"\"\"Add two numbers.

    Args:
        a: The first.
        b: The second.
    \"\"\"
    return a + b

class Adding(Task):
    tools = [get_json_schema(add)]
    observation_role = "tool"

    def step(self, episode):
        return Reply(observation="3") if '"add"' in episode.text else Reply(ending="done")
"""


def test_a_task_with_tools_gives_the_messages_of_stock_trl(project, monkeypatch):
    model = project.path / "model"
    tokenizer = byte_codec().tokenizer
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = qwen3_chat_template
    network = build_model()
    network.resize_token_embeddings(len(tokenizer))
    network.config.max_position_embeddings = 2048
    network.save_pretrained(model)
    tokenizer.save_pretrained(model)
    call = f"<think>\nHm.\n</think>\n\n<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    turns = [tokenizer.encode(f"{text}<|im_end|>") for text in (call, "It is 3.")]

    def said(prompt_ids):
        return list(turns["<tool_response>" in tokenizer.decode(prompt_ids)])

    class Scripted:
        def generate(self, requests, *_):
            return [said(request.ids) for request in requests]

    data = project.write_rows("rows.jsonl", [{"prompt": [{"role": "user", "content": "1+2?"}]}] * 2)
    module = usercode.load(str(project.write("rewards.py", RECORDING)))
    add = usercode.load(f"{project.write('adding.py', TOOL_TASK)}:add")
    project.write(
        "conf/task/adding.yaml", "{_target_: 'adding.py:Adding', data: rows.jsonl, eval_data: rows.jsonl}"
    )
    study = project.plan(
        *SETTINGS[:3], "train.max_steps=1", "task=adding", "task.rewards=rewards.py", f"model={model}"
    )
    monkeypatch.setattr("ablate.trainers.trl.grpo.local_backend", lambda *_, **__: Scripted())
    execute(study)
    ours = dict(taken(module))["plain"]

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            return list(map(said, prompt_ids)), None, None

    stock_trainer(Replaying, model, [module.plain], data, settings={"max_steps": 1}, tools=[add]).train()
    theirs = dict(taken(module))["plain"]
    assert [message["role"] for message in theirs["completions"][0]] == ["assistant", "tool", "assistant"]
    assert theirs["completions"][0][0]["tool_calls"] == [CALL]
    assert comparable(ours) == comparable(theirs)
