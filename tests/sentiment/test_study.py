"""`sweep=sentiment`: its files, and a small version of it on the real models."""

import json
import runpy

import pytest
import transformers

from ablate.spec.errors import UserError
from ablate.store.models import Hub
from ablate.store.root import Store
from tests.jobs import execute
from tests.project import CHECKOUT, Project

FOLDER = CHECKOUT / "sweeps/sentiment"
POLICY, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def test_no_opening_is_in_two_splits():
    splits = [
        [
            json.loads(line)["prompt"].casefold()
            for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()
        ]
        for name in ("train", "dev", "test")
    ]
    assert list(map(len, splits)) == [144, 40, 100]
    assert len(set().union(*splits)) == 284


def test_repetition_is_the_share_of_words_used_before():
    repetition = runpy.run_path(str(FOLDER / "rewards.py"))["repetition"]
    assert repetition([" Good, good and GOOD.", " it's a fine film", "\n"]) == [0.5, 0, 0]


@pytest.mark.slow
def test_the_study_trains_the_real_models_from_an_empty_folder(tmp_path, require, preflight_in_process):
    project = Project(tmp_path, toy=False)
    hub = Hub(Store(project.root))
    try:
        _, classifier = (hub.model(name, hub.pin(name), weights=True) for name in (POLICY, CLASSIFIER))
    except UserError as error:
        require(False, str(error))
    small = ("train.max_steps=2", "train.prompts_per_step=1", "train.micro_batch=4", "eval.limit=2")
    whole = project.plan("sweep=sentiment", dry_run=True).plan
    assert (len(whole.runs), whole.warnings) == (9, [])
    assert (whole.blocks[0].metric, whole.blocks[0].directions["repetition"]) == ("positive", "lower")
    assert "repetition" in whole.blocks[0].columns

    study = project.plan("sweep=sentiment", *small, "seed=42", experiments=["with_kl"])
    execute(study, stages=("train", "evaluate"))
    (run,) = study.plan.runs
    first, second = study.run_folder(run).read_metrics()
    assert first["kl"] == pytest.approx(0, abs=1e-7)
    assert second["kl"] > 1e-5

    traces = list(study.cell_folder(run, run.cells[-1]).traces())
    texts = [trace["prompt"] + trace["turns"][0]["text"] for trace in traces]
    results = transformers.pipeline("text-classification", str(classifier), device="cpu")(texts, top_k=None)
    expected = [next(entry["score"] for entry in found if entry["label"] == "POSITIVE") for found in results]
    assert len(traces) == 4
    assert [trace["components"]["positive"] for trace in traces] == pytest.approx(expected, abs=1e-5)
