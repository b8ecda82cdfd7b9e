"""The subprocess that fetches a benchmark of lm-eval, and tries it on a few questions without a model."""

import os
import sys
import traceback
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from ablate.dependencies import watcher
from ablate.dependencies.planned import watch
from ablate.evaluate.harness.tasks import Benchmark, Catalogue, scores_of
from ablate.planning.preflight.client import ANSWERS, JOURNAL, QUESTIONS, VARIABLES
from ablate.spec import usercode
from ablate.spec.config import EvalConfig
from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.plan import Direction, HarnessFacts
from ablate.spec.reader import read_json
from ablate.store.files import write_json
from ablate.store.root import Store

TRIED_QUESTIONS = 2  # of each task
_LENGTHS = ("max_new_tokens", "max_tokens", "max_completion_tokens")  # other names of `max_gen_toks`
_OF_THE_HARNESS = ("until", "max_gen_toks", "do_sample", "temperature", *_LENGTHS)


class _Placeholder(LM):  # type: ignore[misc]
    """Answers every request alike, so that the prompts, filters and metrics run."""

    tokenizer_name = ""

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return ["0"] * len(requests)

    def apply_chat_template(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return "\n".join(message["content"] for message in messages)


def examine(name: str, catalogue: Catalogue, key: str, store: Store) -> HarnessFacts:
    """Load a benchmark and report on it. A mistake raises `UserError`."""
    benchmark = Benchmark(catalogue, store.datasets / key)
    _require_fitting_options(benchmark, f"eval.lm_eval.{name}")
    decoding = [normalize_gen_kwargs(task.config.generation_kwargs) for task in benchmark.generating]
    _require_honoured(benchmark.settings.gen_kwargs, decoding, f"eval.lm_eval.{name}.gen_kwargs")
    return HarnessFacts(
        key=key,
        version=version("lm_eval"),
        data=benchmark.data_digest(),
        sizes=[len(task.task_docs) for task in benchmark.tasks.values()],
        folders=catalogue.folders_of([*benchmark.tasks, *benchmark.groups]),
        samples=any(options.get("do_sample") for options in decoding),
        longest_answer=max((options["max_gen_toks"] for options in decoding), default=0),
        directions=_tried_metrics(benchmark),
    )


def _require_fitting_options(benchmark: Benchmark, key: str) -> None:
    settings = benchmark.settings
    for name, task in benchmark.tasks.items():
        if getattr(task, "UNSAFE_CODE", False) and not settings.confirm_run_unsafe_code:
            raise UserError(
                f"{name} runs the code that the model writes, with your rights; "
                f"to allow that, set {key}.confirm_run_unsafe_code=true"
            )
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"{name} needs images or sound, and ablate's models read text; choose another")
    if settings.num_fewshot and len(benchmark.without_examples) == len(benchmark.tasks):
        raise UserError(
            f"the task fixes num_fewshot at 0, so lm-eval would ignore {key}.num_fewshot; drop it"
        )
    for option in ("gen_kwargs", "think_end_token"):
        if getattr(settings, option) and not benchmark.generating:
            raise UserError(f"it generates no text, so {key}.{option} has no effect; leave it out")


def _require_honoured(given: dict[str, Any], decoding: list[dict[str, Any]], key: str) -> None:
    """Refuse an option of generation that the task's own would overrule, or that would fail in the job."""
    if given.get("temperature") and not any(options["do_sample"] for options in decoding):
        raise UserError(f"the task is greedy, so {key}.temperature has no effect; add {key}.do_sample=true")
    for name in (name for name in _LENGTHS if name in given):
        if any(options["max_gen_toks"] != given[name] for options in decoding):
            raise UserError(f"the task's own length limit overrides {key}.{name}; set {key}.max_gen_toks")
    for name in (name for name in given if name not in _OF_THE_HARNESS):
        from transformers import GenerationConfig

        known = [*_OF_THE_HARNESS, *(field for field in vars(GenerationConfig()) if field[0] != "_")]
        if name not in known:
            raise UserError(f"{key}.{name} is not a generation option; {suggest(name, known)}")


def _tried_metrics(benchmark: Benchmark) -> dict[str, Direction | None]:
    """Return the metrics that a trial gives, each with its direction. A task's code may name its own."""
    for task in benchmark.tasks.values():
        task.aggregation = lambda: defaultdict(lambda: len)  # a real one may need all the questions
    results = benchmark.run(_Placeholder(), TRIED_QUESTIONS)
    ways: dict[bool | None, Direction] = {True: "higher", False: "lower"}
    directions = {}
    for part in benchmark.parts():
        stated = [results["higher_is_better"].get(task) or {} for task in part.tasks]
        for metric, filter_name, _ in scores_of(results, part):
            found = {own[metric] for own in stated if metric in own}
            directions[part.metric(metric, filter_name)] = ways.get(found.pop()) if len(found) == 1 else None
    if not directions:
        raise UserError("it gives no score; check its metric_list, or a group's aggregate_metric_list")
    return directions


def _explained(error: Exception) -> str:
    """Return what the harness or a task has raised, as one line with a fix."""
    cause = one_line(error)
    if isinstance(error, ImportError):
        return f"it needs code that cannot be imported ({cause}); install that, or correct its !function"
    if any(frame.name == "download" for frame in traceback.extract_tb(error.__traceback__)):
        return f"its data cannot be loaded ({cause[:250]}); check its files, or the network and HF_TOKEN"
    place = usercode.place_of(error)
    return (
        f"lm-eval cannot run it ({': '.join(filter(None, [place, cause]))}); check the task and its options"
    )


def main(root: str, folder: str) -> None:
    store, question = Store(Path(root)), read_json(Path(folder, QUESTIONS))
    usercode.import_from(Path.cwd())
    answer: dict[str, Any]
    try:
        # Before the watch, since a group's folder is read in full. The files that it uses are read again.
        catalogue = Catalogue(EvalConfig.Harness(**question["settings"]))
        if catalogue.settings.file:
            watch(store, Path(folder, JOURNAL), Path(folder, VARIABLES), [{}])
        facts = examine(question["name"], catalogue, question["key"], store)
        answer = {"facts": facts.model_dump(mode="json")}
    except UserError as error:
        answer = {"error": str(error)}
    except Exception as error:
        answer = {"error": _explained(error)}
    watcher.finish()
    write_json(Path(folder, ANSWERS), answer)
    os._exit(0)  # a task's code may have started threads


if __name__ == "__main__":
    main(*sys.argv[1:])
