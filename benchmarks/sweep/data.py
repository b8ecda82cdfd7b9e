"""Writes the workloads' `train.jsonl` and `test.jsonl`, which both sides read."""

import json
import random
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.sweep.measuring import CHECKOUT

GSM8K = CHECKOUT.parent / "shared/data/gsm8k"
INSTRUCTION = 'Think step by step, and end with "The answer is" and the number.'
_NOUNS = "harbour library orchard market bridge school mill garden station bakery"
_CHANGES = ("opened earlier", "hired two people", "lost its roof", "doubled its visitors", "was painted blue")


def write_essay_prompts(folder: Path) -> None:
    """Write prompts of a little over 256 of SmolLM2's tokens."""
    rng, nouns = random.Random(0), _NOUNS.split()
    for split, count in (("train", 16), ("test", 4)):
        rows = []
        for _ in range(count):
            facts = (
                f"On day {day}, the {rng.choice(nouns)} {rng.choice(_CHANGES)}." for day in range(10, 30)
            )
            rows.append(_asked(f"{' '.join(facts)} Describe this town."))
        _write(folder / f"{split}.jsonl", rows)


def why_no_gsm8k(source: Path) -> str | None:
    """Return what to tell the user if `source` lacks GSM8K."""
    if all((source / f"{split}.jsonl").is_file() for split in ("train", "test")):
        return None
    return f"GSM8K is not in {source}; name a folder with its train.jsonl and test.jsonl as --gsm8k FOLDER"


def write_word_problems(source: Path, folder: Path) -> None:
    """Write the first questions of GSM8K, which is in `source`, each with its final number."""
    for split, count in (("train", 64), ("test", 4)):
        with (source / f"{split}.jsonl").open(encoding="utf-8") as lines:
            problems = [json.loads(line) for line in islice(lines, count)]
        rows = (
            _asked(f"{problem['question']}\n{INSTRUCTION}") | {"answer": problem["answer"].split()[-1]}
            for problem in problems
        )
        _write(folder / f"{split}.jsonl", rows)


def _asked(text: str) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": text}]}


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
