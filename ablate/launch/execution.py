"""What each kind of job does, in the process of one attempt."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ablate.dependencies import journal, watcher
from ablate.dependencies.present import Present
from ablate.dependencies.records import Records
from ablate.evaluate.cell import CellEvaluation, benchmark_rows
from ablate.launch.devices import visible_gpus
from ablate.launch.services import running
from ablate.report.health import keep_log_flags
from ablate.rollout.backends.base import Backend, Ranker
from ablate.rollout.codec import Codec
from ablate.rollout.player import Player
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine, use_threads
from ablate.rollout.vllm.hosted import stop_host
from ablate.scheduling.graph import Job
from ablate.spec.config import Config
from ablate.spec.errors import ComponentError, UserError
from ablate.spec.ids import digest, input_key
from ablate.spec.launcher import LauncherConfig
from ablate.spec.plan import HARNESS_MEMO, Cell, HarnessFacts, Run
from ablate.spec.schema import Role
from ablate.spec.version import library_versions
from ablate.store.files import discard, remove, scratch_beside, write_json
from ablate.store.jobs import ProgressClock
from ablate.store.launches import Launch
from ablate.store.models import damaged_file
from ablate.store.study import policy_of
from ablate.tasks.base import Task
from ablate.tasks.components.arguments import Context
from ablate.tasks.components.cache import StoredVerdicts
from ablate.tasks.components.trainer_state import Course
from ablate.tasks.loading import benchmark_task, benchmarks, build_task, trained_part, with_task_schema
from ablate.tasks.scorer import Scorer
from ablate.trainers.base import Interrupted, Training, trainer_for
from ablate.trainers.batches import planned_micro_batch
from ablate.trainers.handover import Handover, is_regular
from ablate.trainers.resume import checkpoint_to_resume, register_family
from ablate.trainers.trl.sft import warm_start


@dataclass
class Execution:
    """The work of one job: it gathers the inputs, and calls the warm start, a trainer or the evaluation."""

    job: Job
    launcher: LauncherConfig
    launch: Launch | None = None  # it holds the snapshot of the code

    def __post_init__(self) -> None:
        self.study = self.job.study
        self._present = Present(self.study.store, Path.cwd(), self.launcher, self.launch)
        self._records = Records(self.study.store)
        self.inputs = self._present.planned.inputs
        self._caches: list[StoredVerdicts] = []
        self._served: Path | None = None  # the folder that a model server was started with

    def whole(self) -> None:
        """Do the job in this process."""
        if self.job.stage == "evaluate":
            self.evaluate()
        elif self.job.stage == "warm_start":
            config = self._training_config()
            write_json(self.job.run_folder.config, self.study.plan.settings_of(self.job.run))
            warm_start(config, build_task(config.task), self.job.run_folder)
        else:
            if self.prepare_training():
                self.train()
            self.finish_training()

    def prepare_training(self) -> bool:
        """Bring the run's folder to where training goes on. Return False if no step is left."""
        run, folder, config = self.job.run, self.job.run_folder, self._training_config()
        write_json(folder.config, self.study.plan.settings_of(run) | {"launcher": self.launcher.model_dump()})
        folder.add_provenance(start=run.start)
        if not trainer_for(config).can.resume:
            return True
        for other in self.study.plan.runs:
            if other.fork and other.fork.run == run.id:
                folder.pin(other.fork.step)
        handover = Handover(self.study, run, self.launch)
        handover.take(self._conditions, self._present)
        resume = checkpoint_to_resume(self.study, run, self._present)
        handover.prepare(self._conditions, self._present, resume)
        self._drop_scores_after(resume.step if resume else 0)
        print(f"Going on from step {resume.step}." if resume else "Starting at step 0.", flush=True)
        return not resume or resume.step < config.train.max_steps

    def train(self) -> None:
        """Train, as the only process or as one of several."""
        run, folder, config = self.job.run, self.job.run_folder, self._training_config()
        trainer, start = trainer_for(config), self._start_policy(config)
        planned, name = self.study.plan.setup_of(run).inputs, self.study.plan.config_of(run).model.name
        on_hub = name and not Path(name).is_absolute() and not config.has_warm_start
        hub_base = planned[input_key(Role.MODEL, name)] if name and on_hub else None
        resume = next(reversed(folder.checkpoints()), None) if trainer.can.resume else None
        handover = Handover(self.study, run, self.launch, self._pass_on_journal)

        def scorer() -> Scorer:
            built = self._scorer(run, config)
            self._prepare(built.task, config, "train")
            handover.watch(config, built)
            return built

        given = Training(
            config=config,
            folder=folder,
            start=start,
            scorer=scorer,
            resume=resume,
            handover=handover,
            hub_base=hub_base,
            longest_prompt=self.study.plan.setup_of(run).longest_prompt,
            loss_bytes=self.study.plan.setup_of(run).loss_bytes,
        )
        trainer.train(given)
        self._complete_journal()

    def finish_training(self) -> None:
        """Make the last checkpoint the run's result."""
        folder, run = self.job.run_folder, self.job.run
        keep_log_flags(folder)
        folder.drop_passing(run.steps or 0, partial(is_regular, self.study.plan.config_of(run)))
        remove(folder.offers)  # one may have come just as the run began by itself
        remove(folder.origin)
        folder.checkpoint(run.steps or 0).export_weights(folder.final)
        register_family(self.study, run)

    def evaluate(self) -> None:
        """Make every cell that is missing."""
        self._require_whole_checkpoint()
        missing, setup_of = self.job.missing_cells(), self.study.plan.setup_of
        of_harness = [(run, cell) for run, cell in missing if cell.dataset in setup_of(run).harness]
        later = sum(setup_of(run).harness[cell.dataset].questions(cell.limit) for run, cell in of_harness)
        # lm-eval comes last, so that what it reads is in the journal of no other cell.
        done, errors = self._evaluate_task([pair for pair in missing if pair not in of_harness], later)
        if of_harness:
            self._evaluate_harness(of_harness, done, later)
        if errors:
            raise errors[0]

    def _evaluate_task(self, cells: list[tuple[Run, Cell]], later: int) -> tuple[int, list[ComponentError]]:
        """Load the checkpoint once, for all of the task's cells. Return their questions, and any errors."""
        job, plan = self.job, self.study.plan
        work, scorers = [], {}
        for run, cell in cells:
            planned = plan.setup_of(run).eval_inputs
            config = self._config(run, planned, cell.id)
            if run.path not in scorers:
                scorers[run.path] = self._scorer(run, config)
                self._prepare(scorers[run.path].task, config, "test")
            scorer = scorers[run.path]
            task = benchmark_task(scorer.task, config, cell.dataset)
            rows = benchmark_rows(task, benchmarks(config)[cell.dataset], cell.limit, job.folder.path)
            batch_size = job.folder.record().micro_batch or config.eval.batch_size
            if config.eval.server.url:
                batch_size = max(batch_size, config.eval.server.concurrency)
            seed = config.eval.seed if run.steps else run.seed  # in a probe, sampling is all that a seed does
            settings = config.eval.model_copy(update={"batch_size": batch_size, "seed": seed})
            context = Context(self._trainer_state(run, config), list(rows.columns))
            folder = self.study.cell_folder(run, cell)
            work.append((cell, config, CellEvaluation(folder, rows, scorer, settings, context)))
        # Last comes what an earlier attempt began: that arm's reward may have ended the process.
        work.sort(key=lambda item: item[2].folder.path.exists())

        clock = ProgressClock(job.folder, 0, sum(len(evaluation.rows) for *_, evaluation in work) + later)
        finished = 0
        errors: list[ComponentError] = []

        began_with = (evaluation.folder.began_with() for *_, evaluation in work)
        player = Player(job.folder.path, next(filter(None, began_with), None))

        def on_progress(cell: Cell, questions: int) -> None:
            self._complete_journal(cell)
            clock.reach(finished + questions)
            if job.folder.stop_request.exists():
                raise Interrupted("stopped between two batches")

        for cell, config, evaluation in work:
            policy = self._evaluated_policy(config)
            codec = policy.load_codec()
            backend, environment = self._backend(player, evaluation, policy, codec)
            try:
                evaluation.generate(backend, codec, partial(on_progress, cell), player.overlap)
            except ComponentError as error:  # one arm's broken reward must not cost the others their cells
                errors.append(error)
                continue
            evaluation.finish(environment, *self._filing(cell, config))
            self._complete_journal(cell)
            finished += len(evaluation.rows)
            print(f"{cell.dataset}: {len(evaluation.rows)} questions", flush=True)
        player.close()
        return finished, errors

    def _evaluate_harness(self, cells: list[tuple[Run, Cell]], done: int, questions: int) -> None:
        """Load the checkpoint once, for all cells of lm-eval. The job has answered `done` questions."""
        from ablate.evaluate.harness.cell import HarnessEvaluation

        job, plan = self.job, self.study.plan
        stop_host()  # vLLM's engine would hold the memory
        clock = ProgressClock(job.folder, done, done + questions)
        model, loaded = None, None

        def on_progress(before: int, size: int, share: float) -> None:
            clock.reach(before + int(share * size))
            if job.folder.stop_request.exists():
                raise Interrupted("stopped between two answers")

        for run, cell in cells:
            config = self._config(run, plan.setup_of(run).eval_inputs)
            facts = plan.setup_of(run).harness[cell.dataset]
            use_threads(config.train.cpu_threads)
            policy, machine = self._evaluated_policy(config), Machine.choose(config.train)
            if loaded != policy.variant(machine):
                model = None  # so that two are never held at once
                gc.collect()
                torch.cuda.empty_cache()
                model, loaded = policy.load_for_generation(machine), policy.variant(machine)
            benchmark = self._harness_benchmark(cell.dataset, config, facts)
            evaluation = HarnessEvaluation(self.study.cell_folder(run, cell), benchmark, facts, cell.limit)
            size = facts.questions(cell.limit)
            results = evaluation.run(model, policy, partial(on_progress, done, size))
            evaluation.finish(results, machine.describe(), *self._filing(cell, config))
            done += size
            print(f"{cell.dataset}: {size} questions", flush=True)

    def _harness_benchmark(self, name: str, config: Config, facts: HarnessFacts) -> Any:
        """Load a benchmark of lm-eval, or raise `UserError` if it is not the one that was planned."""
        from ablate.evaluate.harness.tasks import Benchmark, Catalogue

        settings, smaller = config.eval.lm_eval[name], self.job.folder.record().micro_batch
        if smaller and smaller < settings.batch_size and not facts.samples:  # memory has run out before
            settings = settings.model_copy(update={"batch_size": smaller})
        fix = "after this run was planned; run the command again to use the new version"
        if version("lm_eval") != facts.version:
            raise UserError(f"the version of lm-eval changed {fix}")
        # A new `Present`, since a file may have been edited during the job's earlier cells.
        now = Present(self.study.store, Path.cwd(), self.launcher, self.launch)
        if now.differs_from([entry for entry in facts.used if entry[0] != "variable"]):
            raise UserError(f"a file of eval.benchmarks.{name} changed {fix}")
        benchmark = Benchmark(Catalogue(settings, facts.folders), self.study.store.datasets / facts.key)
        if benchmark.data_digest() != facts.data:
            self.study.store.remember(
                HARNESS_MEMO, facts.key, None
            )  # planning cannot see a change on the hub
            raise UserError(f"the data of eval.benchmarks.{name} changed {fix}")
        return benchmark

    def _filing(self, cell: Cell, config: Config) -> tuple[dict[str, Any], bool]:
        """Return the labels of a cell, and whether its traces are compressed."""
        run = self.job.run
        labels = {"policy": policy_of(run, cell.step), "step": cell.step, "dataset": cell.dataset}
        return labels, config.eval.compress_intermediate and 0 < cell.step != run.steps

    def _backend(
        self, player: Player, evaluation: CellEvaluation, policy: Policy, codec: Codec
    ) -> tuple[Backend | Ranker, dict[str, Any]]:
        """Return what generates a cell's episodes, and the record of it that is kept with each score."""
        settings, job = evaluation.settings, self.job
        if settings.server.url:
            from ablate.rollout.backends.openai import ModelServer, ServedBackend

            server = ModelServer(settings.server, [str(policy.adapter or policy.base), *self._served_names()])
            served = ServedBackend(server, codec, settings)
            # A server's hardware and precision cannot be seen from here.
            return served, {"backend": f"server ({served.dialect})", "versions": library_versions()}
        sampling = settings.model_dump(include={"temperature", "top_p", "top_k"})
        longest = max(self.study.plan.setup_of(run).longest_prompt or 0 for run, _ in job.cells)
        task = evaluation.scorer.task
        backend = player.backend(task, "test", policy, codec, sampling, settings.batch_size, longest)
        evaluation.folder.begin(player.environment["backend"])
        return backend, player.environment

    @contextmanager
    def services(self, gpus: dict[str, str]) -> Iterator[None]:
        """Run the services that `gpus` names. A model server gets the checkpoint under evaluation."""
        wanted = {name: self.launcher.services[name] for name in gpus}
        scratch = scratch_beside(self.job.folder.path / "merged")
        try:
            if any(service.serves_model for service in wanted.values()):
                self._require_whole_checkpoint()
                self._served = self._only_policy().whole_model(scratch)
            with running(wanted, gpus, self.job.folder, self._served):
                yield
        finally:
            remove(scratch)

    def _only_policy(self) -> Policy:
        """Return the policy of all missing cells. Arms that share a start policy may load it differently."""
        plan = self.study.plan
        runs = {(run.block, run.arm): run for run, _ in self.job.missing_cells()}.values()
        first, *others = (self._evaluated_policy(self._config(r, plan.setup_of(r).eval_inputs)) for r in runs)
        if any(other.init_kwargs.overrides != first.init_kwargs.overrides for other in others):
            raise UserError(
                "the arms differ in train.trl.model_init_kwargs, and a model server holds one start policy "
                "for all of them; evaluate without eval.server.url"
            )
        return first

    def _served_names(self) -> list[str]:
        """Return what a server may call the checkpoint under evaluation, besides its own folder."""
        config = self.study.plan.config_of(self.job.run)
        given = None if self.job.step or config.has_warm_start else config.model.adapter or config.model.name
        return [str(name) for name in (self._served, given) if name]

    def _prepare(self, task: Task, config: Config, split: str) -> None:
        def report(line: str) -> None:
            print(line, flush=True)
            self.job.folder.note_activity()

        use_threads(config.train.cpu_threads)
        task.prepare(self.study.store, split, report)

    def _training_config(self) -> Config:
        run = self.job.run
        result = run.id if self.job.stage == "train" else run.start
        return self._config(run, self.study.plan.setup_of(run).inputs, result)

    def _config(self, run: Run, planned: dict[str, str], result: str | None = None) -> Config:
        self._present.planned.verify(planned, self._records.read(result) if result else None)
        config = with_task_schema(self.study.plan.config_of(run))
        return self.inputs.localize(config, planned).model_copy(update={"launcher": self.launcher})

    def _trainer_state(self, run: Run, config: Config) -> Any:
        """Return the state of `run` at the checkpoint under evaluation."""
        rows, log = self.study.plan.setup_of(run).train_rows, self.study.run_folder(run).read_metrics
        return Course(config.train, rows, log, planned_micro_batch(config)).state_at(self.job.step)

    def _scorer(self, run: Run, config: Config) -> Scorer:
        # Held-out judges are not even imported in training, so they are no input of it.
        task = config.task if self.job.stage == "evaluate" else trained_part(config.task)
        results = [run.id, *(cell.id for _, cell in self.job.cells)]
        records = filter(None, map(self._records.read, results))
        planned = frozenset(name for record in records for name in (*record.code, *record.files))
        self._caches.append(StoredVerdicts(self.study.store, self.study.plan.setup_of(run).verdicts, planned))
        return Scorer(build_task(task), self._caches[-1], config.reward)

    def _complete_journal(self, cell: Cell | None = None) -> None:
        """Add to the job's journal what its caches stand for, and copy it all to the cell's."""
        for cache in self._caches:
            cache.pass_on()
        own = watcher.journal_folder()
        if cell and own:
            watcher.finish()
            self._records.extend(cell.id, journal.read(own))

    def _pass_on_journal(self) -> None:
        """Bring the job's journal up to date, since another run is about to get a copy."""
        self._complete_journal()
        watcher.finish()

    def _conditions(self) -> str:
        """Return a hash of all that two runs must have in common here to share steps. It touches no GPU."""
        run, train = self.job.run, self.study.plan.config_of(self.job.run).train
        gpus = [] if train.device == "cpu" else sorted({str(gpu.name) for gpu in visible_gpus()})
        hardware = gpus or Machine("cpu", train.precision, frozenset()).describe()["hardware"]
        machine = [hardware, library_versions(), train.cpu_threads, self.launcher.world_size]
        return digest([self.study.plan.setup_of(run).beginning, run.start, machine])

    def _drop_scores_after(self, step: int) -> None:
        """Delete the scores of later checkpoints, since those weights are about to be made again."""
        for folder in (self.study.store.evals / self.job.run.id).glob("step_*"):
            if int(folder.name.removeprefix("step_")) > step:
                for cell in filter(Path.is_dir, folder.glob("[!.]*")):
                    discard(cell)

    def _start_policy(self, config: Config) -> Policy:
        folder = self.study.store.start(policy_of(self.job.run, 0))
        if config.has_warm_start and (damage := damaged_file(folder.final)):
            raise UserError(f"{damage} is damaged; delete {folder.path} to make the warm start again")
        return Policy.start(config, folder)

    def _evaluated_policy(self, config: Config) -> Policy:
        start, step = self._start_policy(config), self.job.step
        folder = self.study.run_folder(self.job.run)
        if not step:
            return start
        return start.at(folder.final if step == self.job.run.steps else folder.checkpoint(step).path)

    def _require_whole_checkpoint(self) -> None:
        folder = self.study.run_folder(self.job.run)
        checkpoint = folder.checkpoint(self.job.step)
        if checkpoint.path.is_dir() and (damage := checkpoint.damage(weights_only=True)):
            raise UserError(
                f"{checkpoint.path / damage} is damaged; delete {folder.path} to train the run again"
            )
