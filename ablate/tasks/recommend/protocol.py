"""The prompt. The answer is a SID, and nothing else."""

from collections.abc import Sequence

from ablate.tasks.episode import Prompt

HISTORY = "{history}"
REQUEST = f"A user chose these items, oldest first: {HISTORY}\nWhich item will they choose next?"


def write_prompt(
    history: Sequence[str], instructions: bool, template: str | None, separator: str | None
) -> Prompt:
    """A `template` is plain text. A model that follows no instructions gets the SIDs alone."""
    if separator is None:
        separator = ", " if instructions or template else ""
    items = separator.join(history)
    if template:
        return template.replace(HISTORY, items)
    return [{"role": "user", "content": REQUEST.replace(HISTORY, items) if instructions else items}]
