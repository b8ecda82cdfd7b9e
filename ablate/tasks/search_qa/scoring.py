"""FlashRAG's metrics, and the reward shapes."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ablate.rewards.weights import Scores

FORMAT_REWARD = 0.1

# The terms of `shaped`. A wrong answer earns below OVERLAP + EVIDENCE, and a right one above 1 - MOST_COST.
OVERLAP, EVIDENCE, MALFORMED = 0.4, 0.2, -0.5
SEARCH_COST, MOST_COST = 0.05, 0.2

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_VERDICTS = ("yes", "no", "noanswer")
_BOXED = "\\boxed{"


@dataclass(frozen=True)
class Search:
    query: str
    found: str  # what the model was shown


@dataclass(frozen=True)
class Attempt:
    """What an episode came to. Of a bare prediction, only the answer is known."""

    answer: str | None
    well_formed: bool | None = None
    searches: Sequence[Search] | None = None


def score_attempt(attempt: Attempt, golds: Sequence[str]) -> Scores:
    """Return all scores. Those that need the gold answers, or the turns, are None without them."""
    well_formed = None if attempt.well_formed is None else float(attempt.well_formed)
    searches = None if attempt.searches is None else float(len(attempt.searches))
    scores: Scores = dict.fromkeys(("em", "f1", "acc", "em_lower", "token_f1", "f1_format", "shaped"))
    scores |= {"format": well_formed, "format_rate": well_formed, "searches": searches}
    if not golds:
        return scores
    said = normalize(unboxed(attempt.answer or ""))
    f1 = max(token_f1(said, normalize(gold)) for gold in golds)
    scores |= answer_metrics(attempt.answer or "", golds) | {"token_f1": f1}
    if attempt.searches is not None:
        right = bool(scores["em"]) or said in map(normalize, golds)
        scores["f1_format"] = (f1 or FORMAT_REWARD) if well_formed else 0.0
        scores["shaped"] = _shaped(attempt.searches, golds, right, f1) if well_formed else MALFORMED
    return scores


def normalize(text: str) -> str:
    """Return `text` in lower case, without punctuation and articles.

    >>> normalize("The Jean-Paul Sartre!")
    'jeanpaul sartre'
    """
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def token_f1(prediction: str, gold: str) -> float:
    """Return the F1 of the words of two normalised texts."""
    predicted, wanted = prediction.split(), gold.split()
    shared = (Counter(predicted) & Counter(wanted)).total()
    return 2 * shared / (len(predicted) + len(wanted)) if shared else 0.0


def unboxed(answer: str) -> str:
    r"""Return the content of the last `\boxed{...}`, or the answer itself if it has no whole one."""
    _, boxed, rest = answer.rpartition(_BOXED)
    depth = 1
    for place, character in enumerate(rest if boxed else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:place]
    return answer


def answer_metrics(answer: str, golds: Sequence[str]) -> dict[str, float]:
    said, wanted = normalize(answer), [normalize(gold) for gold in golds]
    comparable = [gold for gold in wanted if gold == said or not (gold in _VERDICTS or said in _VERDICTS)]
    return {
        "em": float(said in wanted),
        "f1": max((token_f1(said, gold) for gold in comparable), default=0.0),
        "acc": float(any(gold in said for gold in wanted)),
        "em_lower": float(answer.strip().lower() in [gold.strip().lower() for gold in golds]),
    }


def _shaped(searches: Sequence[Search], golds: Sequence[str], right: bool, f1: float) -> float:
    """Return `shaped`. A search is wasted if it is a repeat, or comes after the answer was on the page."""
    # "yes" and "no" stand in most passages, and show nothing.
    sought = [f" {gold} " for gold in map(normalize, golds) if gold and gold not in _VERDICTS]
    asked: set[str] = set()
    wasted, seen = 0, False
    for search in searches:
        if seen or normalize(search.query) in asked:
            wasted += 1
        asked.add(normalize(search.query))
        page = f" {normalize(re.sub(r'Doc [0-9]+[(]Title:', ' ', search.found))} "
        seen = seen or any(gold in page for gold in sought)
    earned = 1.0 if right else OVERLAP * f1 + (EVIDENCE if seen else 0.0)
    return earned - min(MOST_COST, SEARCH_COST * wasted)
