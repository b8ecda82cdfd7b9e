"""The files that the manual's commands suppose a reader to have."""

import json

from transformers import AutoModelForSequenceClassification

from tests.recommend.shops import write_category
from tests.tiny_models import save_model
from tests.verify.problems import as_verl, problem, write_parquet


def write_samples(project):
    for name, numbers in {"train": range(16), "test": range(16, 20), "dev": range(20, 24)}.items():
        rows = [{"question": f"{n}+1=", "answer": n + 1, "number": n} for n in numbers]
        rows = [row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
        project.write_rows(f"{name}.jsonl", rows)
        problems = [as_verl(problem("7", "8", id=n, question=f"How many in {n}?")) for n in numbers]
        write_parquet(project.path / f"{name}.parquet", problems)
    project.write_rows(
        "hard.jsonl", [{"task": "Find papers on tides.", "expected_tools": ["search_arxiv_papers"]}]
    )
    for name in ("corpus", "wiki"):
        project.write_rows(f"{name}.jsonl", [{"id": "1", "contents": "Paris\nThe capital of France."}])
    write_category(project, "Office_Products", folder="data/Amazon")

    project.write_rows("predictions.jsonl", [{"pred": "Paris", "golden_answers": ["Paris"]}])
    project.write_rows("answers.jsonl", [{"id": "q", "question": "Where?", "golden_answers": ["Paris"]}])
    project.write("test.json", json.dumps([{"id": "q", "pred": "Paris"}]))
    flashrag = [{"id": "q", "golden_answers": ["Paris"], "output": {"pred": "Paris"}}]
    project.write("intermediate_data.json", json.dumps(flashrag))
    for arm in ("f1_only", "em_only"):
        project.write(f"results/{arm}_s1/step_10/nq/metric_score.txt", "em: 0.5\n")
        project.write(f"runs/{arm}/trial-1/out/ckpt10/nq.json", '{"em": 0.5}')
        project.write(f"more_results/{arm}_s2/step_10/nq/metric_score.txt", "em: 0.6\n")
    project.write("last_month/scores.csv", "arm,seed,accuracy\nearlier,1,0.5\n")
    runs = [
        "Name,State,reward,beta,seed,eval/accuracy",
        "a-b-1,finished,f1,0,1,0.5",
        "c-d-2,finished,em,0,1,0.6",
    ]
    project.write("wandb_export.csv", "\n".join(runs))

    project.write("train.py", "")
    project.write("judges.py", "def ask(completions): return [1.0] * len(completions)")


def write_models(folder):
    """Small local ones, to stand for those on the hub."""
    model, judge = save_model(folder / "model"), save_model(folder / "judge")
    AutoModelForSequenceClassification.from_pretrained(judge, num_labels=1).save_pretrained(judge)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16384}))
    return {"OWNER/NAME": str(model), "OWNER/REWARD_MODEL": str(judge)}
