"""The episode loop: the model and the task take turns until each episode ends."""

from collections.abc import Sequence

from ablate.rollout.backends.base import Backend, Ranker, TurnRequest
from ablate.rollout.codec import Codec
from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.tasks.episode import OUT_OF_TOKENS, Episode


def play(
    task: Task,
    rows: Sequence[Row],
    samples: int,
    backend: Backend | Ranker,
    codec: Codec,
    seeds: Sequence[int] = (),
) -> list[Episode]:
    """Play `samples` episodes of each row to their end. The episodes of a row are adjacent.

    With `seeds`, one for each row, what is sampled for a row does not depend on the other rows.

    Example:
        backend = local_backend(task, "test", model, codec, {"temperature": 0}, batch_size=16, fast=())
        episodes = play(task, rows, 1, backend, codec)
    """
    if isinstance(backend, Ranker):
        return _play_ranked(task, rows, samples, backend, codec)
    episodes = [task.begin(row, sample) for row in rows for sample in range(samples)]
    end_ids = codec.stop_ids(task.stop)
    before = None
    for episode in episodes:
        if before and (before.prompt, before.tools) == (episode.prompt, episode.tools):
            episode.prompt_ids = before.prompt_ids
        else:
            episode.prompt_ids = codec.prompt_ids(episode.prompt, episode.tools)
        before = episode
        require_room(episode.row, len(episode.prompt_ids), codec.context)
        end_ids |= codec.end_ids(episode.prompt)

    while active := [episode for episode in episodes if episode.ending is None]:
        requests = [
            TurnRequest(
                e.prompt_ids + e.completion_ids,
                _turn_budget(task, e, codec),
                derive_seed(seeds[number // samples], e.sample, len(e.turns)) if seeds else None,
            )
            for number, e in enumerate(episodes)
            if e.ending is None
        ]
        turns = backend.generate(requests, end_ids, task.stop)
        texts = [codec.decode(ids) for ids in turns]
        task.advance(active, texts)
        for episode, ids, text in zip(active, turns, texts, strict=True):
            episode.extend(ids, by_model=True)
            episode.truncated = ids[-1] not in end_ids and not any(stop in text for stop in task.stop)
            if episode.ending is None:
                _prepare_next_turn(task, episode, codec)
    return episodes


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


def _tokens_left(task: Task, episode: Episode, codec: Codec) -> int:
    budget: int = task.config.max_completion_length
    if codec.context:
        budget = min(budget, codec.context - len(episode.prompt_ids))
    return budget - len(episode.completion_ids)


def _turn_budget(task: Task, episode: Episode, codec: Codec) -> int:
    left = _tokens_left(task, episode, codec)
    return min(left, task.config.max_turn_length or left)
