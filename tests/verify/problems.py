"""Rows and turns for the tests."""

import pyarrow
import pyarrow.parquet

LOOK = "<explore/>"


def submit(answer):
    return f"<submit>{answer}</submit>"


def problem(*answers, truth="7", **columns):
    """An answer is text, or a whole candidate."""
    candidates = [
        a if isinstance(a, dict) else {"answer": a, "reasoning": f"So it is {a}.", "is_correct": a == truth}
        for a in answers
    ]
    return {
        "id": "q",
        "question": "How many?",
        "ground_truth": truth,
        "cached_candidates": candidates,
    } | columns


def as_verl(row, cost=None, system="Find the right answer.", max_explores=4):
    return {
        "data_source": "gsm8k",
        "agent_name": "tool_agent",
        "ability": "math",
        "prompt": [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}],
        "reward_model": {"style": "rule", "ground_truth": row["ground_truth"]},
        "extra_info": {
            "question_id": row.get("question_id", row.get("id")),
            "question": row["question"],
            "max_explores": max_explores,
            "cached_candidates": row["cached_candidates"],
            "cost": cost or {"per_explore": 0.05, "per_usd": 0.0, "stated": False},
        },
    }


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return str(path)
