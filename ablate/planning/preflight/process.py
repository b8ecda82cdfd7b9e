"""The subprocess that loads a task, its data and its tokenizer, to find mistakes before any job starts."""

import gc
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Any

from ablate.dependencies import watcher
from ablate.dependencies.planned import watch
from ablate.evaluate.traces import GENERATION_METRICS
from ablate.planning.preflight.agents import check_agent
from ablate.planning.preflight.architecture import architecture_of
from ablate.planning.preflight.client import ANSWERS, JOURNAL, QUESTIONS, VARIABLES, Facts, Question
from ablate.planning.preflight.components import check_components, check_warm_start
from ablate.planning.preflight.model import check_model
from ablate.planning.preflight.prompts import LongestPrompt, Sources
from ablate.planning.preflight.trial import Trial, run_trials, trials_of
from ablate.planning.validate import check_ranked_fields
from ablate.report.units import listed
from ablate.rewards.advantage import own_function
from ablate.rewards.order import difficulties
from ablate.scores import vocabulary
from ablate.spec import usercode
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line
from ablate.spec.ids import map_inputs
from ablate.spec.plan import Notice, Trait
from ablate.spec.reader import Row, read_json
from ablate.spec.schema import Role, roles
from ablate.store.files import write_json
from ablate.store.inputs import Inputs
from ablate.store.root import Store
from ablate.tasks.base import Task
from ablate.tasks.data import SplittingConfig
from ablate.tasks.data_cache import share_files, sharing
from ablate.tasks.data_checks import data_warnings, traits_of
from ablate.tasks.episode import Episode
from ablate.tasks.loading import (
    benchmark_task,
    benchmarks,
    build_task,
    built_in_class,
    for_benchmark,
    has_own_dev_split,
    with_task_schema,
)
from ablate.tasks.scorer import Scorer
from ablate.trainers.base import trainer_for
from ablate.trainers.start_policy import demonstrated_episodes
from ablate.trainers.trl.releases import check_releases


def examine_all(
    questions: dict[str, Question], inputs: Inputs, trials: dict[str, list[Trial]] | None = None
) -> dict[str, Any]:
    """Return the facts for each question. Data that several of them need is read and tokenized once."""
    splits = any(question.config["task"].get("hold_out") for question in questions.values())
    with sharing() if splits or len(questions) > 1 else nullcontext():
        return {
            key: examine(question, inputs, None if trials is None else trials[key]).model_dump(mode="json")
            for key, question in questions.items()
        }


def examine(question: Question, inputs: Inputs, trials: list[Trial] | None = None) -> Facts:
    """Load a config's task, data and tokenizer, and report on them. A mistake raises `UserError`.

    `trials` gets a trial of each of the user's components, which is not yet run.
    """
    config = inputs.localize(with_task_schema(Config.model_validate(question.config)), question.inputs)
    task = build_task(config.task)
    scorer = Scorer(task, reward=config.reward)
    if not (scorer.components if question.trains else scorer.directions):
        raise UserError(
            "the task has no reward components; set task.rewards=rewards.py, or list task.components"
        )

    needs_training_rows = question.trains or config.has_warm_start
    files = benchmarks(config)
    share_files([config.task.data, *files.values()])
    train_rows = task.rows(config.task.data, "train") if needs_training_rows else []
    eval_rows = {name: benchmark_task(task, config, name).rows(files[name], "test") for name in files}
    sources = {config.task.data or "the training data": train_rows} if train_rows else {}
    sources |= {_source_of(config, name): rows for name, rows in eval_rows.items()}
    if question.trains:
        task.check_split(train_rows, config.task.data, "train")
    for name, rows in eval_rows.items():
        task.check_split(rows, files[name], "test")
    _require_other_rows_for_choosing(config, eval_rows)
    ranks = difficulties(train_rows, config.curriculum)
    if config.advantage.function and question.trains:
        own_function(config.advantage)
    if config.has_warm_start:
        demonstrated_episodes(task, train_rows[:64], config)
    trainer = trainer_for(config)
    if task.choices and trainer.can.use_rollouts:
        check_ranked_fields(config.train.trl)
    uses_trl = config.has_warm_start or (question.trains and trainer.can.use_rollouts)
    of_libraries = list(check_releases()) if uses_trl else []
    trainer.validate(config)
    of_model = list(check_model(config, task, sources, train_rows, question.trains))
    examples = (Episode(row, task.prompt(row)) for rows in sources.values() for row in rows)
    of_code: list[Notice | Trait] = [*scorer.find_parts(examples)]
    of_code += [*check_components(config, scorer, sources, train_rows), *check_warm_start(config, task)]
    of_rows = [*_suspects(task, sources), *_leaks(config, task, train_rows, eval_rows), *_flat(config, ranks)]
    of_rows += _unused_hold_out(config, files) if question.trains else []
    found = [*of_rows, *of_model, *data_warnings(task, sources), *traits_of(task, sources), *of_code]
    found += [*of_libraries, *_of_vllm(config), *check_agent(config, task, train_rows)]
    if trials is not None:
        held_out = next(iter(eval_rows.values()), [])
        trials += trials_of(config, scorer, train_rows if question.trains else [], held_out)
    longest = next(fact for fact in found if isinstance(fact, LongestPrompt))
    leading = list(task.metrics) or list(scorer.directions)
    added = [component.name for component in scorer.added if component.options.eval_only]
    return Facts(
        components=scorer.components,
        own_components=[*(component.name for component in scorer.added), *scorer.parts],
        parts=scorer.parts,
        verl_names={c.name: c.verl_name for c in scorer.added if c.verl_name},
        directions=scorer.directions | GENERATION_METRICS,
        columns=list(dict.fromkeys([*leading, *added])),
        has_cap=task.has_cap,
        choices=len(task.choices.texts) if task.choices else None,
        train_rows=len(train_rows),
        eval_rows={name: len(rows) for name, rows in eval_rows.items()},
        warnings=[notice for notice in found if isinstance(notice, Notice)],
        traits=[trait for trait in found if isinstance(trait, Trait)],
        longest_prompt=longest.tokens + task._unseen_prompt_tokens,
        longest_training_prompt=longest.in_training,
        architecture=architecture_of(config),
        **_own_keys(task, config, inputs),
    )


def _source_of(config: Config, benchmark: str) -> str:
    """Return what messages call a benchmark's rows."""
    own = "the held-out data" if for_benchmark(config, benchmark) is config else "the development data"
    return benchmarks(config)[benchmark] or own


def _require_other_rows_for_choosing(config: Config, eval_rows: Sources) -> None:
    """Raise `UserError` if a benchmark that is used for choosing has the rows of one in the verdict."""
    ranked = vocabulary.held_out(list(eval_rows), config.eval.used_for_choosing)
    named = config.eval.used_for_choosing or ()
    left_out = (name for name in eval_rows if name not in ranked)
    choosing = [name for name in left_out if name in named or not vocabulary.is_training_score(name)]
    for name, other in product(choosing, ranked):
        ours, theirs = eval_rows[name], eval_rows[other]
        if len(ours) != len(theirs) or set(map(_content, ours)) != set(map(_content, theirs)):
            continue
        fix = f"set eval.benchmarks.{name} to a file of other rows"
        if for_benchmark(config, name) is not config and benchmarks(config)[other] is None:
            fix = "leave out task.held_out"
        elif has_own_dev_split(config) and "dev" not in eval_rows:
            fix += ", or take the task's own as eval.benchmarks.dev=null"
        raise UserError(
            f"eval.benchmarks.{name} is used for choosing, and has the same rows as {other}, "
            f"which gives the verdict; {fix}"
        )


def _of_vllm(config: Config) -> Iterator[Trait]:
    trl = config.train.trl
    is_corrected = trl.get("use_vllm") and trl.get("vllm_importance_sampling_correction", True)
    if is_corrected and trainer_for(config).can.use_rollouts:
        reason = "the correction for vLLM's rounding does not discount long episodes"
        yield Trait(name="vllm_by_token", stages=["train"], reason=reason)


def _suspects(task: Task, sources: Sources) -> Iterator[Notice]:
    for source, rows in sources.items():
        for warning in task.row_warnings(rows):
            yield Notice(code="suspect_rows", message=f"{Path(source).name}: {warning}")


def _leaks(config: Config, task: Task, train_rows: Sequence[Row], eval_rows: Sources) -> Iterator[Notice]:
    for name, rows in eval_rows.items():
        leaked = [row["id"] for row in _leaked_rows(task, train_rows, rows)]
        if not leaked:
            continue
        held_out, trained = _source_of(config, name), config.task.data or "training"
        parts = 2 if Path(held_out).name == Path(trained).name else 1  # as train/x.csv and test/x.csv
        held_out, trained = ("/".join(Path(file).parts[-parts:]) for file in (held_out, trained))
        verb, ids = ("occurs", "id") if len(leaked) == 1 else ("occur", "ids")
        message = (
            f"{len(leaked):,} of the {len(rows):,} rows of {held_out} also {verb} in {trained} ({ids} "
            f"{listed(leaked, most=3)}), so memorised answers count as skill; keep each row in only one of "
            "the two"
        )
        yield Notice(code="train_eval_overlap", message=message)


def _leaked_rows(task: Task, train_rows: Sequence[Row], eval_rows: Sequence[Row]) -> list[Row]:
    """Return the evaluation rows with a training row's prompt, but for case and spacing, or its `sameness`.

    Where most training rows share their prompts, as in a game, all of a row but its id has to agree.
    """
    if train_rows and task.sameness(train_rows[0]) is not None:
        seen = {_plain(task.sameness(row)) for row in train_rows}
        return [row for row in eval_rows if _plain(task.sameness(row)) in seen]
    seen = {_plain(task.prompt(row)) for row in train_rows}
    if 2 * len(seen) > len(train_rows):
        return [row for row in eval_rows if _plain(task.prompt(row)) in seen]
    seen = set(map(_content, train_rows))
    return [row for row in eval_rows if _content(row) in seen]


def _content(row: Row) -> str:
    return _plain({name: value for name, value in row.items() if name.casefold() != "id"})


def _plain(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = " ".join(str(message.get("content")) for message in value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return " ".join(text.casefold().split())


def _unused_hold_out(config: Config, files: Mapping[str, str | None]) -> Iterator[Notice]:
    share = config.task.hold_out if isinstance(config.task, SplittingConfig) else 0
    if share and config.task.eval_data and all(files.values()):
        message = (
            f"task.hold_out keeps {share:.0%} of {Path(config.task.data or '').name} out of training, but "
            "task.eval_data is evaluated instead; to train on these rows, set task.hold_out=0"
        )
        yield Notice(code="unused_hold_out", message=message)


def _flat(config: Config, ranks: list[float] | None) -> Iterator[Notice]:
    if ranks and min(ranks) == max(ranks):
        key = f"curriculum.order_by={config.curriculum.order_by}"
        message = f"{key} is the same in every row, so it orders nothing; name a field that varies"
        yield Notice(code="inert_curriculum", message=message)


def _own_keys(task: Task, config: Config, inputs: Inputs) -> dict[str, Any]:
    """Return the roles and paths of the keys that a user's task declares in its `Config`."""
    known = built_in_class(config.task.target).Config.model_fields
    own = [name for name in type(task.config).model_fields if name not in known]
    paths: dict[str, list[str]] = {}

    def note(role: Role, reference: str, key: str) -> str:
        if key.partition(".")[0] in own and role in (Role.FILE, Role.DATA, Role.MODEL):
            anchored = inputs.anchor(role, str(reference), f"task.{key}")
            if Path(anchored).is_absolute():
                paths.setdefault(key.partition(".")[0], []).append(anchored)
        return reference

    map_inputs(task.config, note)
    watcher.note_files([path for found in paths.values() for path in found])
    marks = {name: sorted(role.value for role in roles(task.config, name)) for name in own}
    return {"task_roles": marks, "task_paths": paths}


def main(root: str, folder: str) -> None:
    gc.set_threshold(100_000)  # rows and imports make millions of objects, and hardly any garbage
    store, project = Store(Path(root)), Path.cwd()
    usercode.import_from(project)
    inputs = Inputs(store, project)
    answer: dict[str, Any]
    trials: dict[str, list[Trial]] = defaultdict(list)
    try:
        asked = read_json(Path(folder, QUESTIONS))
        questions = {key: Question.model_validate(value) for key, value in asked.items()}
        if Path(folder, VARIABLES).exists():
            planned = [question.inputs for question in questions.values()]
            watch(store, Path(folder, JOURNAL), Path(folder, VARIABLES), planned)
        answer = {"facts": examine_all(questions, inputs, trials)}
    except UserError as error:
        answer = {"error": str(error)}
    except Exception as error:
        answer = {"error": ": ".join(filter(None, [usercode.place_of(error), one_line(error)]))}
    watcher.stop()
    write_json(Path(folder, ANSWERS), answer)
    try:
        if "facts" in answer and any(trials.values()):
            write_json(Path(folder, ANSWERS), _after_trials(answer["facts"], trials))
    finally:
        os._exit(0)  # the user's code may have started threads


def _after_trials(facts: dict[str, Any], trials: dict[str, list[Trial]]) -> dict[str, Any]:
    try:
        warnings = run_trials(trials)
    except UserError as error:
        return {"error": str(error)}
    return {"facts": {key: own | {"trial_warnings": warnings[key]} for key, own in facts.items()}}


if __name__ == "__main__":
    main(*sys.argv[1:])
