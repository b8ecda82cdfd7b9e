"""The episodes of one rollout setting, before they are scored."""

from dataclasses import dataclass, field

from ablate.tasks.episode import Episode

Chosen = tuple[Episode, list[int]]  # with the tokens that `advantages` takes


@dataclass
class Rollouts:
    groups: list[list[Chosen]]
    columns: list[str]  # of all training rows
    train_rows: int
    shortcuts: dict[str, list[Chosen | None]] = field(default_factory=dict)  # one for each group
    crashes: dict[str, str] = field(default_factory=dict)

    def with_shortcut(self, name: str) -> list[list[Chosen]]:
        """The groups as they would be, had their last episode taken it."""
        pairs = zip(self.groups, self.shortcuts[name], strict=True)
        return [[*group[:-1], taken] for group, taken in pairs if taken]
