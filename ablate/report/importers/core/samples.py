"""Each question's scores, from lm-eval's samples and lighteval's details."""

from pathlib import Path
from typing import Any

from ablate.report.importers.core.evaluations import Trace, section, trace
from ablate.spec.errors import UserError
from ablate.spec.reader import Row, read_rows
from ablate.spec.reader.cells import as_id, number

_NO_SCORES = {"doc_id", "target", "perplexity"}  # for a perplexity, a question has a log-likelihood


def metric_name(metric: str, filter_name: str) -> str:
    """Return a name that keeps the filters apart, such as `exact_match (strict-match)`."""
    return metric if filter_name in ("", "none") else f"{metric} ({filter_name})"


def read_samples(path: Path) -> list[Trace]:
    """Return a trace for each question, with its scores under all filters."""
    if path.suffix == ".parquet":
        return _read_details(path)
    traces: dict[str, Trace] = {}
    filters: dict[str, set[str]] = {}
    for where, row in read_rows(path):
        if "doc_id" not in row:
            raise UserError(f"{where}: has no doc_id")
        question, filter_name = as_id(row["doc_id"]), str(row.get("filter") or "")
        filters.setdefault(filter_name, set()).add(question)
        if question not in traces:
            prompt = section(row, "arguments", "gen_args_0").get("arg_0", "")
            traces[question] = trace(question, prompt, response_of(row), row.get("target"), {})
        for metric, value in _scores(row, where).items():
            if traces[question]["metrics"].setdefault(metric_name(metric, filter_name), value) != value:
                raise UserError(f"{where}: the question {question} appears twice, with different {metric}")
    if not traces:
        raise UserError(f"{path}: has no rows")
    for filter_name, questions in filters.items():
        if len(questions) < len(traces):
            count = f"{len(questions):,} of its {len(traces):,} questions"
            raise UserError(f"{path}: seems cut short, since the filter {filter_name} has only {count}")
    return list(traces.values())


def _read_details(path: Path) -> list[Trace]:
    traces = []
    for where, row in read_rows(path):
        question = section(row, "doc")
        if not question.get("id"):  # older versions write none
            return []
        scores = _scores(section(row, "metric"), where)
        text = "\n".join(map(str, section(row, "model_response").get("text") or []))
        traces.append(trace(question["id"], question.get("query"), text, question.get("choices"), scores))
    if len({each["id"] for each in traces}) < len(traces):
        raise UserError(f"{path}: its ids are not unique, so questions cannot be paired")
    return traces


def _scores(row: Row, where: str) -> dict[str, float | None]:
    """Return the scores that are one number. For F1 or BLEU, a row holds what the corpus's score needs."""
    listed = row.get("metrics")  # older versions do not list them
    scores = {}
    for name, value in row.items():
        is_metric = name in listed if isinstance(listed, list) else isinstance(value, int | float)
        if is_metric and name not in _NO_SCORES and not isinstance(value, list | dict):
            scores[name] = number(value, f"{where}, {name}")
    return scores


def response_of(row: Row) -> Any:
    """Return the generated text, or the choices' log-likelihoods."""
    match row.get("resps"):
        case [[str(text), *_], *_]:
            return text
    return row.get("filtered_resps", "")
