"""Result tables and logs, as `ablate import` meets them."""

import json

import pytest

import ablate
from tests.report.studies import warnings_of

WIDE = "arm,seed,nq_em,pop_em,avg_em\na,1,0.25,0.5,0.375\na,2,0.5,0.5,0.5\nb,1,0.75,0.5,0.625\n"
LOG = "_step,train/global_step,train/reward,eval/accuracy\n0,10,0.25,0.5\n1,1200,0.5,0.75\n"


def frames(command, folder, text):
    (folder / "run.csv").write_text(text)
    printed = command("import", folder / "run.csv", "--out", folder / "study")
    results = ablate.load(folder / "study")
    return [results.scores.to_dict("list"), results.training.to_dict("list")], printed


def restyled(text, style):
    header, _, rows = text.partition("\n")
    return f"{style(header)}\n{rows}"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: restyled(text, str.upper),
        lambda text: restyled(text, lambda header: header[:1] + header[1:].replace("_", " ").title()),
        lambda text: f"Seed,7\n\n{text}Total,3,1.5,1.5{',1.5' * (text is WIDE)}\n",
    ],
    ids=["capitals", "words", "details and totals"],
)
@pytest.mark.parametrize("text", [WIDE, LOG], ids=["scores", "log"])
def test_a_saved_table_imports_as_the_clean_one(command, tmp_path, text, save):
    assert frames(command, tmp_path, save(text))[0] == frames(command, tmp_path, text)[0]


@pytest.mark.parametrize("bad", ["NaN", "-Infinity"])
def test_nan_in_a_log_is_told_at_import_and_in_every_report(command, imported, tmp_path, bad):
    entries = [{"step": step, "reward": 0.5, "grad_norm": "X" if step > 1 else 1} for step in (1, 2, 3)]
    entries += [{"step": 1, "eval_em": 0.5}, {"step": 3, "eval_em": "X"}]
    state = tmp_path / "source/a_s1/trainer_state.json"
    state.parent.mkdir(parents=True)
    state.write_text(json.dumps({"log_history": entries}).replace('"X"', bad))
    told = "a/seed1 has NaN or infinity for grad_norm and em at 2 steps, from step 2."
    assert told in command("import", tmp_path / "source", "--out", tmp_path / "study")
    assert told in warnings_of(imported(tmp_path / "source"))["non_finite"]
    assert ablate.load(tmp_path / "study").scores["step"].tolist() == [1]


def test_nan_that_a_resume_has_overwritten_is_no_finding(command, tmp_path):
    assert "NaN" not in frames(command, tmp_path, LOG.replace("0,10,0.25", "0,1200,NaN"))[1]


def test_what_is_no_score_or_no_step_is_named_and_the_rest_is_read(command, tmp_path):
    assert (
        "run.csv:2, column nq_em: inf is not a score"
        in frames(command, tmp_path, WIDE.replace("0.25", "inf"))[1]
    )
    (scores, _), printed = frames(command, tmp_path, LOG.replace("0,10,", "0,ten,"))
    assert "'ten' is not a number" in printed
    assert scores["step"] == [1200]


def test_names_that_differ_only_in_case_are_pointed_out(command, tmp_path):
    assert "kept apart" in frames(command, tmp_path, WIDE.replace("a,2", "A,2"))[1]
