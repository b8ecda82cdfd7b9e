"""Tools and rewards work while the other rows are decoded, and no result depends on the timing."""

import math
import random
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import set_seed

from ablate.rollout import overlap as overlapping
from ablate.rollout.backends.kv_decoder import Decoder
from ablate.rollout.backends.selection import sampling_backend
from ablate.rollout.loop import play
from ablate.rollout.overlap import Overlap
from ablate.spec.errors import ComponentError
from ablate.tasks import Reply, Task, TaskConfig
from ablate.tasks.components.arguments import Context
from ablate.tasks.scorer import Scorer
from tests.tiny_models import build_model, byte_codec

CODEC = byte_codec()
VERLS = {"data_source": "sums", "reward_model": {"ground_truth": "1"}}
ROWS = [{"id": number, "prompt": f"Question {number}", **VERLS} for number in range(3)]
REWARDS = """
import random, torch
from overlap_events import EVENTS

def noisy(completions, **kwargs):
    EVENTS.append(("noisy", len(completions)))
    return [random.random() + torch.rand(()).item() + len(text) for text in completions]

async def judge(completions, **kwargs):
    EVENTS.append(("judge", len(completions)))
    return [random.random() + len(text) for text in completions]

def ranked(completions, **kwargs):
    EVENTS.append(("ranked", len(completions)))
    return [sorted(completions).index(text) + random.random() for text in completions]

def broken(completions, **kwargs):
    raise ValueError("no verdict")

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    EVENTS.append(("verl", 1))
    return len(solution_str)
"""
ONE_AT_A_TIME = {"noisy": {"concurrency": 1}, "judge": {"concurrency": 3}, "ranked": {}}
EVENTS = []


class Dice(Task):
    stop = tuple("abcdefghijklmnopqrstuvwxyz")

    def step(self, episode):
        EVENTS.append(("step", 1))
        return Reply(
            str(random.randrange(6) + torch.randint(6, ()).item()), "done" if random.random() < 0.5 else None
        )


class DiceTogether(Dice):
    def step_batch(self, episodes):
        EVENTS.append(("step_batch", len(episodes)))
        return super().step_batch(episodes)


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Plays a batch, and returns each episode's tokens and scores."""
    (tmp_path / "slow.py").write_text(REWARDS)
    model = build_model()
    monkeypatch.setitem(sys.modules, "overlap_events", SimpleNamespace(EVENTS=EVENTS))

    def run(components=ONE_AT_A_TIME, kind=Dice, overlap=None, max_turns=3):
        EVENTS.clear()
        functions = {n: {"function": f"{tmp_path}/slow.py:{n}"} | o for n, o in components.items()}
        task = kind(
            TaskConfig(target="test", components=functions, max_turns=max_turns, max_completion_length=99)
        )
        backend = sampling_backend(model, CODEC, {"temperature": 1}, 64, ["prefix_cache"])
        scorer, context, overlap = (
            Scorer(task),
            Context(columns=list(VERLS), training=True),
            overlap or Overlap(),
        )
        overlap.scoring = early = scorer.early_scores(context, seed=1)
        set_seed(0)
        episodes = play(task, ROWS, 4, backend, CODEC, overlap=overlap)
        return list(
            zip([e.completion_ids for e in episodes], scorer.score(episodes, 4, context, early), strict=True)
        )

    return run


@pytest.fixture
def slow_decoder(monkeypatch):
    """Gives the main thread its turn after each token, and notes the tokens among the events."""
    next_tokens = Decoder._next_tokens

    def slowly(decoder, *arguments):
        time.sleep(0.002)
        EVENTS.append(("token", threading.current_thread() is threading.main_thread()))
        return next_tokens(decoder, *arguments)

    monkeypatch.setattr(Decoder, "_next_tokens", slowly)


def after_quick_code():
    overlap = Overlap()
    overlap._turns = math.inf
    return overlap


@pytest.mark.parametrize("kind", [Dice, DiceTogether])
def test_tokens_and_scores_are_the_same_with_and_without_a_thread(scored, slow_decoder, monkeypatch, kind):
    in_turn = scored(kind=kind, overlap=after_quick_code())
    assert {value for name, value in EVENTS if name == "token"} == {True}
    monkeypatch.setattr(overlapping, "WORTHWHILE_SECONDS", 0)
    assert scored(kind=kind) == in_turn
    assert {value for name, value in EVENTS if name == "token"} == {False}
    assert len({scores["noisy"] for _, scores in in_turn}) == len(in_turn)


def test_an_early_reward_does_not_change_what_is_played(scored):
    assert [ids for ids, _ in scored()] == [ids for ids, _ in scored({"ranked": {}})]


@pytest.mark.parametrize(
    ("components", "name"),
    [(ONE_AT_A_TIME, "step"), (ONE_AT_A_TIME, "noisy"), ({"compute_score": {}}, "verl")],
)
def test_the_code_runs_before_the_last_turn_has_ended(scored, monkeypatch, components, name):
    """The last row waits for it, so without an overlap this fails."""
    next_tokens, waited = Decoder._next_tokens, []

    def waiting(decoder, active, shared):
        deadline = time.monotonic() + 20
        while len(active) <= 4 and not waited and (name, 1) not in EVENTS and time.monotonic() < deadline:
            time.sleep(0.001)
        if len(active) <= 4:
            waited.append((name, 1) in EVENTS)
        return next_tokens(decoder, active, shared)

    monkeypatch.setattr(Decoder, "_next_tokens", waiting)
    scored(components, max_turns=1)
    assert waited and all(waited)


def test_code_that_takes_a_batch_gets_all_of_it(scored, slow_decoder):
    scored({"ranked": {}, "judge": {}}, DiceTogether)
    assert [event for event in EVENTS if event[0] in ("ranked", "judge")] == [("ranked", 12), ("judge", 12)]
    assert next(event for event in EVENTS if event[0] == "step_batch") == ("step_batch", 12)


def test_a_failing_reward_ends_the_decoding(scored, slow_decoder):
    threads = threading.active_count()
    with pytest.raises(ComponentError, match=r"broken failed on row \d: .*no verdict"):
        scored({"broken": {"concurrency": 1}})
    assert threading.active_count() == threads


def test_an_error_of_the_decoder_reaches_the_caller(scored, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Decoder, "_next_tokens", full)
    with pytest.raises(torch.OutOfMemoryError):
        scored()
