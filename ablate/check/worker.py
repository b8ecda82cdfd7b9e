"""The one process that runs the model and the user's code for a check: it samples, scores and times."""

import gc
import json
import os
import sys
import time
import traceback
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.check import RARELY
from ablate.check.needs import Need
from ablate.check.records import Pace, Rollouts, Sample
from ablate.check.scoring import score
from ablate.dependencies import watcher
from ablate.dependencies.planned import watch
from ablate.launch import services
from ablate.launch.processes import die_with
from ablate.planning.preflight.client import JOURNAL, VARIABLES
from ablate.spec import usercode
from ablate.spec.config import Config
from ablate.spec.errors import ComponentError, UserError, one_line
from ablate.spec.launcher import LauncherConfig
from ablate.spec.reader import read_json
from ablate.store.files import intact_model, write_json, write_text
from ablate.store.inputs import Inputs
from ablate.store.logs import flush_output, mask_output
from ablate.store.root import Store
from ablate.tasks.base import Task
from ablate.tasks.components.cache import StoredVerdicts
from ablate.tasks.loading import build_task, trained_part, with_task_schema
from ablate.tasks.scorer import Scorer

if TYPE_CHECKING:
    from ablate.rollout.policy import Policy


class Worker:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._inputs = Inputs(store, Path.cwd())
        self._prepared: dict[str, Task] = {}

    def fulfil(self, needs: Sequence[Need]) -> None:
        """Sample, score and time what the store lacks. Timing is last, since a step may not fit in memory."""
        wanted = LauncherConfig.model_validate(needs[0].setup.config["launcher"]).services_of("train")
        with services.running(wanted, services.take_gpus(wanted), self._store.check(needs[0].samples)):
            for key in dict.fromkeys(need.samples for need in needs):
                self._score_all(list({need.scores: need for need in needs if need.samples == key}.values()))
            for need in needs:
                if need.pace and not intact_model(Pace, self._store.check(need.samples).pace(need.pace)):
                    self._time(need, need.pace)

    def _score_all(self, needs: Sequence[Need]) -> None:
        folder = self._store.check(needs[0].samples)
        if all(intact_model(Sample, folder.scored(need.scores)) for need in needs):
            return
        configs = [self._config(need) for need in needs]
        if any(options.model for config in configs for options in config.task.components.values()):
            from ablate.rollout.cuda import take_gpu

            take_gpu(configs[0].train.device)  # reward models follow it there
        build_task(configs[0].task)  # episodes may hold instances of the user's classes
        rollouts = folder.episodes() or self._sample(needs[0])
        for need, config in zip(needs, configs, strict=True):
            if not intact_model(Sample, folder.scored(need.scores)):
                verdicts = StoredVerdicts(self._store, need.setup.verdicts)
                scorer = Scorer(build_task(config.task), verdicts, config.reward)
                scored = score(config, scorer, rollouts, need.metric)
                write_text(folder.scored(need.scores), json.dumps(scored.model_dump()))

    def _sample(self, need: Need) -> Rollouts:
        config, task, policy = self._ready(need)
        from ablate.check.sampling import sample

        folder = self._store.check(need.samples)
        rollouts = sample(config, task, policy, need.groups, folder, need.setup.longest_prompt)
        folder.keep_episodes(rollouts)
        return rollouts

    def _time(self, need: Need, key: str) -> None:
        config, task, policy = self._ready(need)
        from ablate.check.timing import measure_pace

        folder = self._store.check(need.samples)
        planned = need.setup.longest_prompt, need.setup.loss_bytes
        pace = measure_pace(config, task, policy, self._imports, folder.path, *planned)
        write_text(folder.pace(key), pace.model_dump_json())

    def _ready(self, need: Need) -> tuple[Config, Task, "Policy"]:
        assert self._imports
        from ablate.rollout.cuda import take_gpu
        from ablate.rollout.policy import Policy
        from ablate.rollout.runtime import use_threads

        config = self._config(need)
        use_threads(config.train.cpu_threads)
        take_gpu(config.train.device)
        if need.samples not in self._prepared:
            task = self._prepared[need.samples] = build_task(config.task)
            task.prepare(self._store, "train", print)
        return config, self._prepared[need.samples], Policy.start(config, self._store.start(need.start))

    @cached_property
    def _imports(self) -> float:
        """The CPU seconds that torch and transformers take to import: a measure of the machine."""
        began = time.thread_time()
        import transformers.modeling_utils  # noqa: F401

        import ablate.rollout.policy  # noqa: F401

        return time.thread_time() - began

    def _config(self, need: Need) -> Config:
        planned = need.setup.eval_inputs | need.setup.inputs
        self._inputs.verify(planned)
        config = with_task_schema(Config.model_validate(need.setup.config))
        task = trained_part(config.task, keep=need.metric)
        return self._inputs.localize(config.model_copy(update={"task": task}), planned, weights=True)


def main(root: str, asked: str, answered: str) -> None:
    gc.set_threshold(RARELY)
    mask_output()  # also of keys that a reward loads itself
    die_with(os.getppid())
    usercode.import_from(Path.cwd())
    try:
        store, needs = Store(Path(root)), [Need.model_validate(need) for need in read_json(Path(asked))]
        variables = Path(asked).with_name(VARIABLES)
        if variables.exists():
            planned = [need.setup.eval_inputs | need.setup.inputs for need in needs]
            watch(store, variables.with_name(JOURNAL), variables, planned)
        Worker(store).fulfil(needs)
    except Exception as error:
        traceback.print_exc()
        bad_input = isinstance(error, UserError | ComponentError)
        write_json(Path(answered), {"cause": one_line(error), "bad_input": bad_input})
    watcher.finish()
    flush_output()
    os._exit(0)  # the user's code may have started threads, and torch takes a second to shut down


if __name__ == "__main__":
    main(*sys.argv[1:])
