"""A beginning that several runs share: the first one trains it, and hands it to the others.

At the step where a follower parts, the leader puts an *offer* into that run's folder: its checkpoints, log
and trajectories so far, as links. The follower takes it when it starts, and goes on as after an
interruption. A run that gets no offer, or one that does not fit, trains all of its steps.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ablate.dependencies.present import Present
from ablate.dependencies.records import Records
from ablate.scheduling.graph import in_order
from ablate.scheduling.scheduler import needed_runs
from ablate.scheduling.sharing import followers
from ablate.spec.config import Config
from ablate.spec.plan import Run
from ablate.store.files import discard, remove, scratch_beside, try_model, write_json
from ablate.store.launches import Launch
from ablate.store.runs import Checkpoint, RunFolder
from ablate.store.study import Study
from ablate.tasks.components.held_state import HeldState, Opaque
from ablate.tasks.components.trainer_state import stored_on
from ablate.tasks.scorer import Scorer
from ablate.trainers.resume import has_shorter_run, inherit

_OFFER = "offer.json"


class Origin(BaseModel):
    """How a run's first steps were made. In all of them, the user's code was seen to hold no state."""

    conditions: str  # a hash of the settings, the hardware and the libraries
    launch: str | None  # the one that trained the first step
    step: int = 0


class Offer(BaseModel):
    leader: str
    label: str
    origin: Origin
    journal: list[tuple[str, str, Any]]  # what the user's code has used so far


def is_regular(config: Config, step: int) -> bool:
    """Return whether a run that shares nothing has a checkpoint at this step."""
    intervals = filter(None, [config.train.save_steps, config.eval.every])
    return step == config.train.max_steps or any(step % steps == 0 for steps in intervals)


@dataclass
class Handover:
    """One run's part in sharing, during one attempt. It may follow one run, and lead others.

    The job calls `take` and `prepare`. The trainer calls the methods from `begin` on.
    """

    study: Study
    run: Run
    launch: Launch | None
    complete_journal: Callable[[], None] = lambda: None
    _followers: dict[int, list[Run]] = field(default_factory=lambda: defaultdict(list))  # by their step

    def __post_init__(self) -> None:
        plan, train = self.study.plan, self.launch.order.train if self.launch else None
        self._folder, self._config = self.study.run_folder(self.run), plan.config_of(self.run)
        self._launch_name = self.launch.path.name if self.launch else None
        for follower, step in followers(plan, in_order(plan), self.run):
            if train is None or follower.id in train:
                self._followers[step].append(follower)
        self._origin: Origin | None = None  # None unless it leads
        self._state: HeldState | None = None
        self._fingerprint: str | None = None
        self._doubt: str | None = None

    # Following

    def take(self, conditions: Callable[[], str], present: Present) -> None:
        """Take the longest offer that fits, unless the run has steps of its own, and delete all offers."""
        folder = self._folder
        for step in reversed(folder.offered_steps()):
            offered = folder.offer(step)
            offer = try_model(Offer, offered.path / _OFFER)
            if offer is None:
                continue
            shared = {"run": offer.leader, "step": step}
            if folder.checkpoints():  # unless it was killed while it took this one, they are its own
                if folder.provenance().get("shared") != shared or folder.last_saved_step() > step:
                    continue
            elif objection := self._objection(offer, offered, step, conditions(), present):
                print(f"Not continuing from step {step} of {offer.label}: {objection}.", flush=True)
                continue
            Records(self.study.store).extend(self.run.id, offer.journal)
            folder.add_provenance(shared=shared)
            folder.set_passing(step, not is_regular(self._config, step))
            inherit(folder, offered, step, keeps=lambda kept: not folder.checkpoint(kept).path.exists())
            folder.add_provenance(continues=offer.leader)
            write_json(folder.origin, offer.origin.model_dump())
            print(f"Steps 1 to {step} are those of {offer.label}, which has trained them.", flush=True)
            break
        if not folder.checkpoints() and folder.provenance().get("shared"):
            folder.add_provenance(shared=None, continues=None)
        if folder.offers.exists():
            discard(folder.offers)

    def _objection(
        self, offer: Offer, offered: RunFolder, step: int, conditions: str, present: Present
    ) -> str | None:
        """Return why an offer may not be what this run would train itself."""
        records = Records(self.study.store)
        made, wanted = records.read(offer.leader), records.read(self.run.id)
        if offer.origin.conditions != conditions:
            return "it had other hardware, libraries or settings"
        is_earlier = offer.origin.launch != self._launch_name
        if records.is_retired(offer.leader) or (wanted and wanted.from_scratch and is_earlier):
            return "--retrain was given"
        if changes := made and wanted and present.changes(made, offer.journal, wanted):
            return changes[0]
        is_whole = offered.checkpoint(step).resumable and not any(c.damage() for c in offered.checkpoints())
        if not is_whole or [record["step"] for record in offered.read_metrics()] != [*range(1, step + 1)]:
            return "its files are damaged"
        return None

    # Leading

    def prepare(self, conditions: Callable[[], str], present: Present, resume: Checkpoint | None) -> None:
        """Record whether the run can lead in this attempt. If it cannot, nobody waits for it any longer."""
        folder, record = self._folder, self._folder.record()
        reached = resume.step if resume else 0
        if not self._followers:
            remove(folder.origin)
            return
        now = Origin(conditions=conditions(), launch=self._launch_name)
        origin = try_model(Origin, folder.origin) if resume else now
        forced = (record.micro_batch, record.micro_batch_tokens, record.rollout_rows, record.without_vllm)
        if any(forced):  # its numerics are not the planned ones, and the next run to lead would fare alike
            self._release([self.run, *self._all_followers])
        elif not origin or origin.conditions != now.conditions or origin.step < reached:
            # Where a finished study is made longer, each run goes on from its own shorter one.
            continuing = (run for run in self._all_followers if has_shorter_run(self.study, run, present))
            self._release([self.run, *continuing] if reached <= max(self._followers) else [*continuing])
        else:
            write_json(folder.origin, origin.model_dump())

    def watch(self, config: Config, scorer: Scorer) -> None:
        """Take note of the user's code, if the run leads. Every process calls this."""
        self._origin = None if self._folder.is_alone else try_model(Origin, self._folder.origin)
        if self._origin:
            self._state = HeldState(config, scorer, Path.cwd())

    def begin(self) -> None:
        """Note the state of the user's code before the first step of this attempt."""
        self._fingerprint = self._read_state()

    def is_due(self, step: int) -> bool:
        """Return whether a follower waits for this step."""
        return bool(self._origin and self._takers(step))

    def holds_state(self, step: int, trainer_state: Any) -> bool:
        """Return whether the user's code may hold something by now that no checkpoint has."""
        if not self._leads_at(step):
            return False
        self.complete_journal()
        if self._read_state() != self._fingerprint or stored_on(trainer_state):
            self._doubt = self._doubt or "keeps state in memory"
        return bool(self._doubt)

    def give_up(self, is_main_process: bool) -> None:
        """Let this run and its followers train by themselves, since the user's code holds state."""
        self._origin = None
        if is_main_process:
            doubt = self._doubt or "keeps state in memory"
            print(f"Your code {doubt}, so no other run goes on from this one's checkpoints.", flush=True)
            self._release([self.run, *self._all_followers])

    def vouch_for(self, step: int) -> None:
        """Record that the steps up to this one may be shared. The main process calls it before it saves."""
        if self._origin and self._leads_at(step):
            self._origin.step = step
            write_json(self._folder.origin, self._origin.model_dump())

    def offer(self, step: int) -> None:
        """Hand the checkpoint of `step`, with its past, to those that part there. It never fails the run."""
        folder = self._folder
        takers = self._takers(step) if self._origin else []
        if not (self._origin and takers) or folder.provenance().get("numerics_changed"):
            return
        journal = Records(self.study.store).entries(self.run.id)
        offer = Offer(leader=self.run.id, label=self.run.label, origin=self._origin, journal=journal)
        offer.origin = offer.origin.model_copy(update={"step": step})
        for run in takers:
            scratch, target = scratch_beside(folder.offers), self.study.run_folder(run).offer(step).path
            try:
                scratch.mkdir()
                inherit(RunFolder(scratch), folder, step, lambda s: s == step or is_regular(self._config, s))
                write_json(scratch / _OFFER, offer.model_dump())
                target.parent.mkdir(parents=True, exist_ok=True)
                scratch.rename(target)
                print(f"{run.label} can go on from step {step}.", flush=True)
            except OSError as error:
                if not target.exists():
                    print(f"Step {step} could not be handed to {run.label}: {error}", flush=True)
            finally:
                remove(scratch)

    @property
    def _all_followers(self) -> list[Run]:
        return [run for runs in self._followers.values() for run in runs]

    def _release(self, runs: list[Run]) -> None:
        """Stop leading, and let these runs neither wait nor be waited for."""
        remove(self._folder.origin)
        for run in runs:
            with suppress(OSError):
                self.study.run_folder(run).set_alone()

    def _leads_at(self, step: int) -> bool:
        return bool(self._origin) and step <= max(self._followers, default=0)

    def _takers(self, step: int) -> list[Run]:
        """Return the followers that part at this step, are needed, and have not begun."""
        parting = self._followers.get(step, [])
        if not parting:
            return []
        needed = {run.id for run in needed_runs(self.study)}
        reads_budget = self._folder.provenance().get("reads_budget")

        def waits(run: Run) -> bool:
            folder = self.study.run_folder(run)
            has_steps = folder.last_saved_step() or max(folder.offered_steps(), default=0) >= step
            return not (has_steps or folder.is_alone) and folder.state() == "pending"

        fitting = (run for run in parting if run.steps == self.run.steps or not reads_budget)
        return [run for run in fitting if run.id in needed and waits(run)]

    def _read_state(self) -> str | None:
        try:
            return self._state.fingerprint() if self._state else None
        except Opaque as error:
            self._doubt = f"holds {error}, whose state cannot be seen"
            return None
