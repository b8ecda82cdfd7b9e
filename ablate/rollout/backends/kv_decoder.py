"""Generation that computes each token once, for the models, settings and lengths that it can serve.

A prompt is computed once for all its samples, and so is an opening that all prompts share. The cache is kept
from one turn to the next, and a row that has finished leaves the batch, or makes room for one that waits.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ablate.rollout.backends.base import Backend, Receiver, TurnRequest, without_dropout
from ablate.rollout.backends.kv_forward import Forward, RowCache
from ablate.rollout.backends.prefill import PREFILL_TOKENS
from ablate.rollout.backends.sampling import Choose, checked, streams_of
from ablate.rollout.codec import Codec
from ablate.rollout.fast_paths import any_mask, reach

PADDING_TOKENS = 256  # more padding than this costs more than another pass
SHARED_OPENING = 16  # a shorter one is not worth a pass of its own
SPARE_COLUMNS = 24
FREE_SHARE = 0.25  # of the rows, before waiting turns take them: that costs a pass and a copy of the cache
# The tokens of a row between two looks at them. A look makes the host wait for a GPU, which then idles.
TOKENS_AT_ONCE = {"cpu": 1, "cuda": 8}


@dataclass
class _Turn:
    request: TurnRequest
    stream: torch.Generator | None
    tokens: list[int] = field(default_factory=list)


class Decoder:
    """Samples up to `rows` turns at a time, token by token, and keeps the cache for the next turn."""

    def __init__(
        self, forward: Forward, codec: Codec, choose: Choose, device: torch.device, rows: int
    ) -> None:
        self._forward, self._codec, self._choose, self._device = forward, codec, choose, device
        self._rows = rows
        self._cache = RowCache(device)
        self._held: list[list[int]] = []  # each row's tokens; the cache has all but the last

    def deliver(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str], to: Receiver
    ) -> None:
        """Give `to` each turn as it ends. The requests begin in their order."""
        stopped = self._codec.stop_test(tuple(stop))
        streams = streams_of(requests, self._device) or [None] * len(requests)
        waiting = [_Turn(request, stream) for request, stream in zip(requests, streams, strict=True)]
        # Not torch's own generator, from which the user's code may draw meanwhile.
        shared = torch.Generator(self._device).manual_seed(int(torch.randint(2**62, (), device="cpu")))
        opening = _opening([request.ids for request in requests])
        active: list[_Turn] = []  # they have the first rows of the cache
        while active or waiting:
            free = self._rows - len(active)
            if waiting and free >= min(len(waiting), FREE_SHARE * self._rows):
                holds_opening = len(waiting) < len(requests)
                active, waiting = active + waiting[:free], waiting[free:]
                self._load([turn.request.ids + turn.tokens for turn in active], opening, holds_opening)
            finished = []
            for row, tokens in enumerate(self._next_tokens(active, shared)):
                turn = active[row]
                for token in map(checked, tokens):
                    turn.tokens.append(token)
                    self._held[row].append(token)
                    if (
                        token in end_ids
                        or len(turn.tokens) >= turn.request.max_tokens
                        or stopped(turn.tokens)
                    ):
                        finished.append(row)
                        break
            to({active[row].request.episode: active[row].tokens for row in finished})
            self._retire(active, finished)

    def _next_tokens(self, active: list[_Turn], shared: torch.Generator) -> list[list[int]]:
        """Return a few more tokens for each row. Those beyond a turn's end are leftovers in the cache."""
        held = self._held[: len(active)]
        room = min(turn.request.max_tokens - len(turn.tokens) for turn in active)
        last, positions = self._tensor([[row[-1] for row in held], [len(row) - 1 for row in held]]).unsqueeze(
            -1
        )
        streams = [turn.stream for turn in active if turn.stream is not None] or shared
        longest, chosen = max(map(len, held)), []
        for ahead in range(max(1, min(room, TOKENS_AT_ONCE[self._device.type]))):
            mask = self._cache.aim(0, positions + ahead, longest + ahead)
            chosen.append(
                self._choose(self._forward(last, positions + ahead, mask, self._cache, True), streams)
            )
            last = chosen[-1].clamp(min=0)[:, None]
        tokens: list[list[int]] = torch.stack(chosen, 1).tolist()
        return tokens

    def _retire(self, active: list[_Turn], finished: list[int]) -> None:
        """Move the `finished` rows behind the others, and take them out of `active`."""
        held, left = self._held, len(active) - len(finished)
        gaps = [row for row in finished if row < left]
        fillers = [row for row in range(left, len(active)) if row not in finished]
        for gap, filler in zip(gaps, fillers, strict=True):
            active[gap], held[gap], held[filler] = active[filler], held[filler], held[gap]
        if gaps:
            self._cache.move(gaps + fillers, fillers + gaps)
        del active[left:]

    def _load(self, rows: list[list[int]], opening: list[int], holds_opening: bool) -> None:
        """Make the cache hold all but the last token of each of `rows`, which all begin with `opening`."""
        distinct = [list(row) for row in dict.fromkeys(map(tuple, rows))]
        known = [self._continued(row) for row in distinct]
        if not holds_opening and not any(length for _, length in known):
            self._cache = RowCache(self._device)
            holds_opening = len(distinct) > 1 and len(opening) >= SHARED_OPENING
            if holds_opening:
                self._cache.select([0], len(opening) + 1)
                self._prefill(0, [opening], [0])
        if holds_opening:
            known = [(source, length) if length else (0, len(opening)) for source, length in known]

        by_work = sorted(zip(distinct, known, strict=True), key=lambda item: item[1][1] - len(item[0]))
        columns = max(map(len, distinct)) + SPARE_COLUMNS
        self._cache.select([source for _, (source, _) in by_work], columns)
        starts = [start for _, (_, start) in by_work]
        missing = [row[start:-1] for row, (_, start) in by_work]
        for first, end in _alike(list(map(len, missing))):
            self._prefill(first, missing[first:end], starts[first:end])
        places = {tuple(row): place for place, (row, _) in enumerate(by_work)}
        self._cache.select([places[tuple(row)] for row in rows], columns)
        self._held = [list(row) for row in rows]

    def _continued(self, row: list[int]) -> tuple[int, int]:
        """Return the cache's row whose turn `row` goes on from, and how many tokens that spares.

        Other overlaps go unused, so that a batch's numbers do not depend on which batch came before it.
        """
        for place, tokens in enumerate(self._held):
            size = len(tokens)
            if size <= len(row) and row[size - 1] == tokens[-1] and row[:size] == tokens:
                return place, size - 1
        return 0, 0

    def _prefill(self, first_row: int, rows: list[list[int]], starts: list[int]) -> None:
        width = max(map(len, rows))
        ids = self._tensor([row + [0] * (width - len(row)) for row in rows])
        ends = [start + len(row) for start, row in zip(starts, rows, strict=True)]
        begin, end = self._tensor([starts, ends]).unsqueeze(-1)
        # Padding all lands on the column after a row's end, which its next token overwrites.
        positions = torch.minimum(begin + torch.arange(width, device=self._device), end)
        parts = zip(ids.split(PREFILL_TOKENS, 1), positions.split(PREFILL_TOKENS, 1), strict=True)
        for part, places in parts:
            mask = self._cache.aim(first_row, places, int(places.max()) + 1)
            self._forward(part, places, mask, self._cache, False)

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, device=self._device)


class CachingBackend:
    """Feeds `decoder` with requests of similar lengths. Rows beyond the model's window go to `plain`."""

    def __init__(self, model: Any, decoder: Decoder, plain: Backend) -> None:
        self._model, self._decoder, self._plain = model, decoder, plain
        self._reach, self._device_type = reach(model), model.device.type

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        turns: dict[int, list[int]] = {}
        numbered = [replace(request, episode=number) for number, request in enumerate(requests)]
        self.deliver(numbered, end_ids, stop, turns.update)
        return [turns[number] for number in range(len(requests))]

    def deliver(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str], to: Receiver
    ) -> None:
        if any(len(request.ids) + request.max_tokens > self._reach for request in requests):
            turns = self._plain.generate(requests, end_ids, stop)
            to({request.episode: turn for request, turn in zip(requests, turns, strict=True)})
            return
        # Autocast keeps its cast weights only outside inference mode.
        no_graph = torch.no_grad if torch.is_autocast_enabled(self._device_type) else torch.inference_mode
        with no_graph(), without_dropout(self._model), any_mask(self._model):
            self._decoder.deliver(sorted(requests, key=lambda request: len(request.ids)), end_ids, stop, to)


def _opening(rows: list[list[int]]) -> list[int]:
    """Return what all rows begin with, short of any row's last token."""
    return rows[0][: min(shared_length(min(rows), max(rows)), min(map(len, rows)) - 1)] if rows else []


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Return the length of the opening that two rows share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (own, theirs) in pairs if own != theirs), min(len(one), len(other)))


def _alike(lengths: list[int]) -> Iterator[tuple[int, int]]:
    """Yield ranges of falling `lengths` that one pass can hold with little padding."""
    first = 0
    while first < len(lengths) and lengths[first]:
        width, end, padding = lengths[first], first + 1, 0
        while end < len(lengths) and lengths[end] and (end + 1 - first) * width <= PREFILL_TOKENS:
            padding += width - lengths[end]
            if padding > PADDING_TOKENS:
                break
            end += 1
        yield first, end
        first = end
