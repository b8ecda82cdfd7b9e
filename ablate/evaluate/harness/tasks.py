"""Loads and runs a benchmark of lm-eval, with the steps and the seeds of the harness's own command."""

import json
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import lm_eval.api.task
import lm_eval.tasks
import numpy as np
from lm_eval.api.group import Group
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from ablate.report.importers.core.samples import metric_name
from ablate.spec.config import EvalConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.ids import digest

BUILT_IN = Path(lm_eval.tasks.__file__).parent
lm_eval.api.task.tqdm = partial(lm_eval.api.task.tqdm, disable=True)  # a job's log is a plain file


@dataclass(frozen=True)
class Part:
    """A task, or a group with a score of its own. Most benchmarks have one."""

    name: str
    prefix: str  # of its metrics; empty if it is the only part
    tasks: list[str]

    def metric(self, metric: str, filter_name: str) -> str:
        return self.prefix + metric_name(metric, filter_name)


class Catalogue:
    """The definitions that a benchmark is built from.

    Args:
        folders: The folders of built-in tasks that it needs, if known. Reading them all takes many seconds.
    """

    def __init__(self, settings: EvalConfig.Harness, folders: Sequence[str] | None = None) -> None:
        self.settings = settings
        built_in = [BUILT_IN] if folders is None else [BUILT_IN / folder for folder in folders]
        if settings.file:
            self.manager, self.name = _of_file(Path(settings.file), built_in)
        else:
            self.manager = TaskManager(include_path=built_in, include_defaults=False)
            self.name = settings.task or ""
            known = self.manager.all_tasks
            if self.name not in known:
                hint = suggest(self.name, known)
                hint = hint if hint.endswith("?") else "`lm_eval ls tasks` lists them"
                raise UserError(f"lm-eval has no task or group {self.name}; {hint}")

    def folders_of(self, names: Sequence[str]) -> list[str]:
        """Return the folders of those tasks and groups that are built in."""
        index = self.manager.task_index
        paths = [index[name].yaml_path for name in names if name in index and index[name].yaml_path]
        return sorted({path.relative_to(BUILT_IN).parts[0] for path in paths if BUILT_IN in path.parents})


def _of_file(file: Path, built_in: list[Path]) -> tuple[Any, str]:
    """Return a manager that knows a file's task or group, and what to ask it for."""
    content = load_yaml(file, resolve_func=False)
    if "group" not in content:
        if "task" not in content:
            raise UserError(f"{file.name} does not define an lm-eval task; give it a `task` or a `group`")
        return TaskManager(include_defaults=False), str(file)
    manager = TaskManager(include_path=file.parent, include_defaults=False)
    if not _has_all_members(manager.task_index, content):
        manager = TaskManager(include_path=[*built_in, file.parent], include_defaults=False)
    entry = manager.task_index.get(content["group"])
    if file.suffix != ".yaml":
        raise UserError(f"lm-eval finds a group only in a file that ends in .yaml; rename {file.name}")
    if entry is None or entry.yaml_path != file:
        raise UserError(f"another file beside {file.name} has the name {content['group']} too; rename one")
    return manager, content["group"]


def _has_all_members(index: dict[str, Any], group: dict[str, Any]) -> bool:
    members = group.get("task") or []
    for member in [members] if isinstance(members, str) else members:
        name = member if isinstance(member, str) else member.get("group") or member.get("task")
        if name not in index:
            return False
        own = index[name].cfg or {}
        if "group" in own and not _has_all_members(index, own):
            return False
    return True


class Benchmark:
    """The loaded tasks of one benchmark, with the user's options applied.

    Args:
        cache: Where `datasets` prepares the data of a user's file. Its usual cache misses edits to helpers.
    """

    def __init__(self, catalogue: Catalogue, cache: Path) -> None:
        self.settings = settings = catalogue.settings
        self._cache = cache if settings.file else None
        random.seed(DEFAULT_RANDOM_SEED)  # some tasks shuffle their choices as they load
        np.random.seed(DEFAULT_OTHER_SEED)
        with self._own_caches():
            self._loaded = catalogue.manager.load([catalogue.name])
        self.tasks: dict[str, Any] = self._loaded["tasks"]
        self.groups: dict[str, Any] = self._loaded["groups"]
        if not self.tasks:
            raise UserError(f"{catalogue.name} holds no task; list some under `task`")
        # As in the harness, a task that asks for no examples gets none.
        self.without_examples = [name for name, task in self.tasks.items() if task.config.num_fewshot == 0]
        for name, task in self.tasks.items():
            if settings.num_fewshot is not None and name not in self.without_examples:
                task.set_config("num_fewshot", settings.num_fewshot)
            task.set_config("num_fewshot", task.config.num_fewshot or 0)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        for task in self.generating:
            task.set_config("generation_kwargs", dict(settings.gen_kwargs), update=True)

    @property
    def generating(self) -> list[Any]:
        return [task for task in self.tasks.values() if task.config.output_type == "generate_until"]

    def parts(self) -> list[Part]:
        """Return what has scores. A group with its own score stands for its tasks, as in an import."""

        def within(item: Any) -> Iterator[tuple[str, list[str]]]:
            if not isinstance(item, Group):
                yield item.task_name, [item.task_name]
            elif item.has_aggregation:
                yield item.name, [task.task_name for task in item.get_all_tasks()]
            else:
                for child in item:
                    yield from within(child)

        members = {name for group in self.groups.values() for name in group.child_names}
        roots = [item for name, item in (self.groups | self.tasks).items() if name not in members]
        found = dict(part for root in roots for part in within(root))
        return [Part(name, f"{name}_" if len(found) > 1 else "", tasks) for name, tasks in found.items()]

    def data_digest(self) -> str:
        """Return a hash of the questions, and of the rows that examples are drawn from."""
        hashes = {}
        for name, task in self.tasks.items():
            examples = task.sampler.df if task.config.num_fewshot and hasattr(task, "sampler") else []
            rows = (json.dumps(row, sort_keys=True, default=str) for row in (*task.task_docs, *examples))
            hashes[name] = digest(list(rows))
        return digest(hashes)

    def run(self, model: Any, limit: int | None) -> dict[str, Any]:
        """Return the harness's results and samples, for the first `limit` questions of each task."""
        settings = self.settings
        with self._own_caches():
            results: dict[str, Any] = evaluate(
                model,
                self._loaded,
                limit=limit,
                bootstrap_iters=0,  # the table has intervals of its own
                system_instruction=settings.system_instruction,
                apply_chat_template=settings.apply_chat_template,
                fewshot_as_multiturn=settings.apply_chat_template and settings.fewshot_as_multiturn,
                confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
            )
        return results

    @contextmanager
    def _own_caches(self) -> Iterator[None]:
        before = datasets.config.HF_DATASETS_CACHE, sys.dont_write_bytecode
        datasets.disable_progress_bars()
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call a server even for a local file
        if self._cache:
            # Compiled code misses an edit that keeps a file's size and second.
            datasets.config.HF_DATASETS_CACHE, sys.dont_write_bytecode = self._cache, True
        try:
            yield
        finally:
            datasets.config.HF_DATASETS_CACHE, sys.dont_write_bytecode = before


def scores_of(results: dict[str, Any], part: Part) -> Iterator[tuple[str, str, Any]]:
    """Yield each metric of a part, with its filter and its value."""
    for key, value in results["results"][part.name].items():
        metric, comma, filter_name = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            yield metric, filter_name, value
