"""The sentiment study's own reward component. The classifier is listed in `sweeps/sentiment.yaml`."""

import re


def repetition(completions: list[str], **kwargs: object) -> list[float]:
    """Return the share of each completion's words that it has used before: 2/3 for "good good good"."""
    texts = [re.findall(r"[\w']+", completion.casefold()) for completion in completions]
    return [1 - len(set(words)) / len(words) if words else 0.0 for words in texts]
