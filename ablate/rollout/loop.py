"""The episode loop: the model and the task take turns until each episode ends."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, takewhile
from typing import TYPE_CHECKING

from ablate.rollout.backends.base import Backend, Gradual, Ranker, Stream, TurnRequest
from ablate.rollout.codec import Codec
from ablate.rollout.tool_format import tool_format
from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.tasks.episode import OUT_OF_TOKENS, Episode

if TYPE_CHECKING:
    from ablate.rollout.overlap import Overlap

Batch = tuple[Sequence[Row], Sequence[int]]  # rows, and a seed for each or none
MOST_HELD = 4096  # episodes that have begun, while one before them has not ended


def play(
    task: Task,
    rows: Sequence[Row],
    samples: int,
    backend: Backend | Ranker,
    codec: Codec,
    seeds: Sequence[int] = (),
    overlap: "Overlap | None" = None,
) -> list[Episode]:
    """Play `samples` episodes of each row to their end. The episodes of a row are adjacent.

    With `seeds`, one for each row, what is sampled for a row does not depend on the other rows. With
    `overlap`, tools and rewards work on the turns that have ended while the others are decoded.

    Example:
        backend = local_backend(task, "test", model, codec, {"temperature": 0}, batch_size=16, fast=())
        episodes = play(task, rows, 1, backend, codec)
    """
    if isinstance(backend, Ranker):
        return _play_ranked(task, rows, samples, backend, codec)
    game = _Game(task, samples, codec)
    episodes = game.begin(rows, seeds)
    if overlap and isinstance(backend, Gradual):
        _play_overlapping(game, task, backend, overlap)
    while game.active:
        requests = game.requests(game.active)
        turns = backend.generate(requests, game.end_ids, task.stop)
        game.take({request.episode: ids for request, ids in zip(requests, turns, strict=True)})
    return episodes


def play_batches(
    task: Task,
    batches: Iterable[Batch],
    samples: int,
    backend: Backend | Ranker | Stream,
    codec: Codec,
    overlap: "Overlap | None" = None,
) -> Iterator[list[Episode]]:
    """Yield what `play` returns for each batch of rows and their seeds, in order.

    With a `Stream`, later batches begin as soon as it has room, and each episode advances on its own.
    """
    if not isinstance(backend, Stream):
        yield from (play(task, rows, samples, backend, codec, seeds, overlap) for rows, seeds in batches)
        return
    game, waiting = _Game(task, samples, codec), iter(batches)
    begun: deque[list[Episode]] = deque()
    decoding: set[int] = set()
    while True:
        while len(game.active) < backend.capacity and sum(map(len, begun)) < MOST_HELD:
            batch = next(waiting, None)
            if batch is None:
                break
            begun.append(game.begin(*batch))
        if not begun:
            return
        if all(episode.ending is not None for episode in begun[0]):
            yield begun.popleft()
            continue
        due = [number for number in game.active if number not in decoding]
        turns = backend.exchange(game.requests(due), game.end_ids, task.stop)
        decoding = decoding.union(due) - turns.keys()
        game.take(turns)


class _Game:
    """The episodes that are being played, by their numbers."""

    def __init__(self, task: Task, samples: int, codec: Codec) -> None:
        self._task, self._samples, self._codec = task, samples, codec
        self._numbers = count()
        self._seeds: dict[int, int] = {}  # of the episodes' rows
        self.active: dict[int, Episode] = {}
        self.end_ids = codec.stop_ids(task.stop)

    def begin(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Episode]:
        """Add a group of episodes for each row, and return them."""
        codec, before = self._codec, None
        episodes = [self._task.begin(row, sample) for row in rows for sample in range(self._samples)]
        for place, episode in enumerate(episodes):
            if before and (before.prompt, before.tools) == (episode.prompt, episode.tools):
                episode.prompt_ids = before.prompt_ids
            else:
                episode.prompt_ids = codec.prompt_ids(episode.prompt, episode.tools)
            before = episode
            require_room(episode.row, len(episode.prompt_ids), codec.context)
            self.end_ids |= codec.end_ids(episode.prompt)
            number = next(self._numbers)
            if episode.ending is None:
                self.active[number] = episode
            if seeds:
                self._seeds[number] = seeds[place // self._samples]
        return episodes

    def requests(self, numbers: Iterable[int]) -> list[TurnRequest]:
        """Return the request for the next turn of each of these episodes."""
        requests = []
        for number in numbers:
            episode, seed = self.active[number], self._seeds.get(number)
            if seed is not None:
                seed = derive_seed(seed, episode.sample, len(episode.turns))
            budget = _turn_budget(self._task, episode, self._codec)
            requests.append(TurnRequest(episode.prompt_ids + episode.completion_ids, budget, seed, number))
        return requests

    def take(self, turns: dict[int, list[int]]) -> list[Episode]:
        """Add the model's turns to their episodes, and let the task reply. Return those that have ended."""
        ended = []
        task, texts = self._task, [self._codec.turn_text(ids, self.end_ids) for ids in turns.values()]
        for number, ids in turns.items():
            messages = self.active[number].messages
            own_format = None if messages is None else tool_format(self._codec)
            if messages is not None and own_format:
                messages.append(own_format.read(self.active[number], ids))
        task.advance([self.active[number] for number in turns], texts)
        for (number, ids), text in zip(turns.items(), texts, strict=True):
            episode = self.active[number]
            episode.extend(ids, by_model=True)
            episode.truncated = ids[-1] not in self.end_ids and not any(stop in text for stop in task.stop)
            if episode.ending is None and episode.messages:
                _add_tool_replies(task, episode, self._codec, self.end_ids)
            elif episode.ending is None:
                _prepare_next_turn(task, episode, self._codec)
            if episode.ending is not None:
                ended.append(self.active.pop(number))
                self._seeds.pop(number, None)
        return ended


def _play_overlapping(game: _Game, task: Task, backend: Gradual, overlap: "Overlap") -> None:
    """Play the active episodes to their end. The turns are still taken in rounds, so timing has no say."""
    one_by_one = task._steps_one_by_one
    ended: list[Episode] = []
    while game.active:
        decode = partial(backend.deliver, game.requests(game.active), game.end_ids, task.stop)
        with overlap.decoding(decode, len(game.active)) as arrivals:
            overlap.score(ended, arrivals.is_decoding)
            ended = []
            whole_round: dict[int, list[int]] = {}
            for turns in arrivals:
                if one_by_one:
                    with overlap.timing():
                        done = game.take(turns)
                    overlap.score(done, arrivals.is_decoding)
                else:
                    whole_round |= turns
        if whole_round:
            ended = game.take(dict(sorted(whole_round.items())))
    overlap.score(ended, is_decoding=False, is_last=True)


def _play_ranked(
    task: Task, rows: Sequence[Row], samples: int, ranker: Ranker, codec: Codec
) -> list[Episode]:
    """Return each row's best beams as its episodes, in order."""
    groups = [[task.begin(row, sample) for sample in range(samples)] for row in rows]
    prompts = [codec.prompt_ids(group[0].prompt, group[0].tools) for group in groups]
    rankings = ranker.rank(prompts, samples, codec.closing_id(groups[0][0].prompt))
    for group, prompt_ids, beams in zip(groups, prompts, rankings, strict=True):
        assert len(beams) >= samples, "planning fits the size of a group to the task's choices"
        ranking = [beam.text for beam in beams]
        for episode, beam in zip(group, beams, strict=False):
            episode.prompt_ids, episode.ranking = prompt_ids, ranking
            episode.extend(beam.ids, by_model=True)
    episodes = [episode for group in groups for episode in group]
    task.advance(episodes, [episode.ranking[episode.sample] for episode in episodes])
    return episodes


def require_room(row: Row, prompt_length: int, context: int | None) -> None:
    """Raise `UserError` if the prompt leaves no room in the model's context."""
    if context and prompt_length >= context:
        raise UserError(
            f"the prompt of row {row['id']} has {prompt_length} tokens, and the model's context holds "
            f"{context}; shorten or drop the row, or choose a model with a longer context"
        )


def _prepare_next_turn(task: Task, episode: Episode, codec: Codec) -> None:
    ids = codec.observation_ids(episode, episode.turns[-1].observation or "", task.observation_role)
    if (episode.truncated and task.ends_when_cut) or len(ids) >= _tokens_left(task, episode, codec):
        episode.ending, episode.truncated = OUT_OF_TOKENS, True
    else:
        episode.extend(ids, by_model=False)


def _add_tool_replies(task: Task, episode: Episode, codec: Codec, end_ids: set[int]) -> None:
    """Add the results of an agent's calls. As in TRL, those that do not fit are dropped, and cut no turn."""
    messages, own_format = episode.messages or [], tool_format(codec)
    first = len(messages) - len(
        list(takewhile(lambda message: message["role"] == "tool", reversed(messages)))
    )
    if own_format:
        ids = own_format.reply_ids(messages[first:], end_ids, episode.completion_ids[-1] in end_ids)
    else:
        ids = codec.observation_ids(episode, episode.turns[-1].observation or "", task.observation_role)
    left = _tokens_left(task, episode, codec)
    if episode.truncated or len(ids) > left:
        del messages[first:]
        episode.ending = OUT_OF_TOKENS
        return
    episode.extend(ids, by_model=False)
    if len(ids) == left:
        episode.ending, episode.truncated = OUT_OF_TOKENS, True


def _tokens_left(task: Task, episode: Episode, codec: Codec) -> int:
    budget: int = task.config.max_completion_length
    if codec.context:
        budget = min(budget, codec.context - len(episode.prompt_ids))
    return budget - len(episode.completion_ids)


def _turn_budget(task: Task, episode: Episode, codec: Codec) -> int:
    left = _tokens_left(task, episode, codec)
    return min(left, task.config.max_turn_length or left)
