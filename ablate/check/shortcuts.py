"""Plays a task's shortcuts in the real episode loop, so that its limits and endings hold for them too."""

from collections.abc import Collection, Sequence
from itertools import chain, repeat

from ablate.rollout.backends.base import TurnRequest
from ablate.rollout.codec import Codec
from ablate.rollout.loop import play
from ablate.spec.reader import Row
from ablate.tasks.base import Shortcut, Task
from ablate.tasks.episode import Episode


class ScriptedBackend:
    """Writes the turns of one episode. If the episode outlasts them, the last one is said again."""

    def __init__(self, turns: Sequence[str], codec: Codec, closing_id: int) -> None:
        self._turns = chain(turns, repeat(turns[-1]))
        self._codec, self._closing_id = codec, closing_id

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        (request,), text = requests, next(self._turns)
        closing = [] if text.endswith(tuple(stop)) else [self._closing_id]
        return [(self._codec.encode(text) + closing)[: request.max_tokens]]


def play_shortcut(task: Task, shortcut: Shortcut, rows: Sequence[Row], codec: Codec) -> list[Episode | None]:
    """An episode for each row that the shortcut applies to, and on which a policy would be allowed it."""
    allowed = task.choices and set(task.choices.texts)

    def played(row: Row) -> Episode | None:
        script = shortcut(row)
        turns = [script] if isinstance(script, str) else script
        if not turns or (allowed and turns[0] not in allowed):
            return None
        return play(task, [row], 1, ScriptedBackend(turns, codec, codec.closing_id(task.prompt(row))), codec)[
            0
        ]

    return list(map(played, rows))
