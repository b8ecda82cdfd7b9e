"""Beam search over a task's choices, against plain forward passes of real architectures."""

import itertools
import math
from collections import Counter

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, set_seed

from ablate.rollout.backends.base import NonFiniteOutput
from ablate.rollout.backends.beam import BeamBackend, Branches
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.loop import play
from ablate.spec.errors import UserError
from ablate.tasks import Choices, Task, TaskConfig
from tests.tiny_models import ARCHITECTURES, SIZES, byte_codec

CODEC = byte_codec()
END = CODEC.tokenizer.eos_token_id
PROMPTS = [CODEC.encode(text) for text in ("a", "a longer prompt", "between")]
EVEN = ["".join(letters) for letters in itertools.product("abc", "defg", "hi")][:-3]
UNEVEN = ["a", "ab", "abc", "abd", "b", "cdefg", "ce"]  # some begin with others
KINDS = ARCHITECTURES | {"sliding": lambda **kw: transformers.MistralConfig(**SIZES, sliding_window=4, **kw)}


def build(kind="llama", **options):
    set_seed(0)
    ids = {"bos_token_id": None, "eos_token_id": END}
    config = KINDS[kind](vocab_size=len(CODEC.tokenizer), initializer_range=0.2, **ids)
    return AutoModelForCausalLM.from_config(config, **options).eval()


def log_probability(model, prompt, ids, temperature=1.0):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(ids)), ids].sum().item()


def rank(model, texts, width, prompts=PROMPTS, batch_size=8, **options):
    return BeamBackend(model, CODEC, Choices(texts), batch_size, width, **options).rank(prompts, 1, END)


@pytest.mark.parametrize("texts", [EVEN, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize("kind", [*KINDS, "eager"])
def test_a_wide_beam_equals_exhaustive_scoring(kind, texts):
    model = build(attn_implementation="eager") if kind == "eager" else build(kind)
    for prompt, beams in zip(PROMPTS, rank(model, texts, width=50), strict=True):
        scores = {text: log_probability(model, prompt, [*CODEC.encode(text), END]) for text in texts}
        assert [beam.text for beam in beams] == sorted(texts, key=scores.get, reverse=True)
        assert [b.log_probability for b in beams] == pytest.approx([scores[b.text] for b in beams], abs=1e-3)
        assert all(beam.ids == [*CODEC.encode(beam.text), END] for beam in beams)
    with torch.no_grad():
        assert Branches(model, PROMPTS, END).in_one_row == (kind in ("llama", "qwen2", "eager"))


@pytest.mark.parametrize("width", [2, 5])
def test_a_narrow_beam_equals_transformers_own(width):
    model, sequences = build(), [[*CODEC.encode(text), END] for text in EVEN]
    for prompt, beams in zip(PROMPTS, rank(model, EVEN, width, batch_size=2), strict=True):

        def allowed(_, ids, start=len(prompt)):  # noqa: B008
            so_far = ids[start:].tolist()
            return [s[len(so_far)] for s in sequences if s[: len(so_far)] == so_far] or [END]

        found = model.generate(
            torch.tensor([prompt]),
            num_beams=width,
            num_return_sequences=width,
            length_penalty=0.0,
            max_new_tokens=4,
            prefix_allowed_tokens_fn=allowed,
        )
        assert [beam.ids for beam in beams] == found[:, len(prompt) :].tolist()


def test_each_prompt_is_computed_once():
    model, shapes = build(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    rank(model, EVEN, width=5)
    assert shapes == [(3, 15), (3, 3), (3, 5), (3, 5)]


def test_sampled_beams_are_distinct_and_drawn_by_their_probability():
    model, texts = build(), ["a", "b", "c"]
    options = {"batch_size": 2000, "sampled": True, "temperature": 2.0}
    set_seed(1)
    drawn = Counter(beams[0].text for beams in rank(model, texts, 1, PROMPTS[:1] * 2000, **options))
    weights = [math.exp(log_probability(model, PROMPTS[0], CODEC.encode(text), 2.0)) for text in texts]
    assert [drawn[text] / 2000 for text in texts] == pytest.approx(
        [weight / sum(weights) for weight in weights], abs=0.04
    )
    groups = rank(model, EVEN, 6, PROMPTS[:1] * 20, **options)
    assert len({frozenset(beam.text for beam in beams) for beams in groups}) > 10
    for beams in groups:
        scores = [beam.log_probability for beam in beams]
        assert len({beam.text for beam in beams}) == 6 and scores == sorted(scores, reverse=True)


def test_a_group_is_the_best_beams_and_an_evaluation_has_them_all():
    task, model = Task(TaskConfig(target="any")), build().train()
    task.choices = Choices(EVEN, eval_beams=30)
    rows = [{"id": number, "prompt": "the same"} for number in range(2)]

    def played(split, samples):
        backend = local_backend(task, split, model, CODEC, {"temperature": 1.0}, batch_size=4, fast=())
        return play(task, rows, samples, backend, CODEC)

    episodes = played("train", 4)
    assert [e.text for e in episodes] == 2 * list(episodes[0].ranking) and model.training
    assert all(e.ending == "done" and e.model_mask == [1] * 4 and not e.truncated for e in episodes)
    assert [sorted(episode.ranking) for episode in played("test", 1)] == [EVEN, EVEN]


def test_what_cannot_be_ranked_is_refused():
    model = build()
    with pytest.raises(UserError, match="spells the choices 'a' and 'a' alike"):
        rank(model, ["a", "b", "a"], 2)
    with pytest.raises(UserError, match="holds the model's end token"):
        rank(model, ["a", "a<|end|>b"], 2)
    with pytest.raises(UserError, match="do not fit in the model's context"):
        rank(model, EVEN, 2, [[7] * (CODEC.context - 3)])
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(NonFiniteOutput):
        rank(model, EVEN, 2)
