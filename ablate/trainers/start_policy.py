"""What a warm start begins with: the demonstrations and, from scratch, a tokenizer and a small Llama."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ablate.rollout.codec import Codec
from ablate.rollout.init_kwargs import InitKwargs
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.tasks.episode import Episode

END, PAD = "<|end|>", "<|pad|>"
ROLES = ("system", "user", "assistant", "tool")
TEMPLATE = (
    "{% for tool in tools or [] %}<|tool|>{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Words and numbers stay apart, so that they can be copied. Runs of punctuation and names, as in JSON, may
# merge into single tokens: with a token for each byte, a step takes several times as long.
_PIECES = r" ?[^\d\s]+(?: [^\p{L}\d\s][^\d\s]*)*| ?\d+|\s"


def demonstrated_episodes(task: Task, rows: Sequence[Row], config: Config) -> list[Episode]:
    """Return the task's demonstrations. If it has none, a model from scratch gets the bare prompts."""
    settings = config.warm_start
    rng = random.Random(derive_seed("demonstrations", settings.seed))
    played = (task.replay(row, turns) for row, turns in task.demonstrations(rows, settings.mistakes, rng))
    episodes = [replace(episode, state=None) for episode in played]  # a state may hold an environment
    if not episodes and not config.model.scratch:
        raise UserError(
            f"warm_start.steps={settings.steps}, but the task has no demonstrations for these rows; "
            "add a column of completions, or set warm_start.steps=0"
        )
    return episodes or [replace(task.begin(row), state=None) for row in rows]


def build_codec(episodes: Iterable[Episode], config: Config, words: Sequence[str] = ()) -> Codec:
    """Train a tokenizer on the episodes, with a token for each of `words`. It can spell any bytes."""
    # These are slow to import, and most preflights need only the episodes.
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    scratch = config.model.scratch
    assert scratch is not None
    bpe = Tokenizer(models.BPE())
    into_pieces = pre_tokenizers.Split(Regex(_PIECES), "isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([into_pieces, into_bytes])
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=scratch.vocabulary,
        min_frequency=2,
        special_tokens=[END, PAD, *(f"<|{role}|>" for role in ROLES)],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(_between(words, _texts(episodes)), trainer)
    bpe.add_tokens(list(words))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=END, pad_token=PAD, chat_template=TEMPLATE
    )
    return Codec.of(config.model, tokenizer, scratch.context)


def build_model(config: Config, codec: Codec) -> Any:
    """Return a Llama of the size of `model.scratch`, with random weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    scratch, tokenizer, asked = config.model.scratch, codec.tokenizer, InitKwargs.of(config)
    assert scratch is not None
    architecture = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=scratch.width,
        intermediate_size=2 * scratch.width,
        num_hidden_layers=scratch.layers,
        num_attention_heads=scratch.heads,
        max_position_embeddings=scratch.context,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **asked.attention,
    )
    return LlamaForCausalLM(asked.applied_to(architecture))


def _texts(episodes: Iterable[Episode]) -> Iterator[str]:
    for episode in episodes:
        prompt = episode.prompt
        yield from [prompt] if isinstance(prompt, str) else (str(message["content"]) for message in prompt)
        for turn in episode.turns:
            yield from (turn.text, turn.observation or "")


def _between(words: Sequence[str], texts: Iterable[str]) -> Iterable[str]:
    """Return the pieces of `texts` between `words`, which is all that the BPE has to learn."""
    if not words:
        return texts
    any_word = re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))))
    return (piece for text in texts for piece in any_word.split(text) if piece)
