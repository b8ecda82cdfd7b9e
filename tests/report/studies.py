"""Builds studies as a launch leaves them, in a store, from scores that a test chooses."""

import random
from pathlib import Path
from statistics import fmean
from typing import Any

from ablate.report.build import Report
from ablate.report.health import Flag, run_entry
from ablate.report.selection import View
from ablate.spec.ids import digest
from ablate.spec.plan import Arm, Block, Cell, Plan, Run, Setup, run_path
from ablate.store.cells import CellFolder, CellSummary, QuestionScores
from ablate.store.study import Study

# A mean, or a score for each question, or either by benchmark; None is a cell not evaluated.
Score = float | list[float] | dict[str, Any] | None


class Builder:
    def __init__(self, root: Path, datasets: tuple[str, ...] = ("test",), direction: Any = "higher") -> None:
        self.datasets, self.direction = datasets, direction
        plan = Plan(name="demo", created="2026-01-01", seeds=[], blocks=[], arms=[], runs=[])
        self.study = Study(root / "demo", plan)

    def arm(self, name: str, scores: list[Score], **options: Any) -> "Builder":
        """One run for each score, at seeds from 42, evaluated at step 100."""
        for seed, score in enumerate(scores, 42):
            self.run(name, seed, {100: score}, **options)
        return self

    def run(
        self,
        arm: str,
        seed: int,
        curve: dict[int, Score],
        *,
        block: str = "",
        start: Score = None,
        state: str = "done",
        error: str | None = None,
        training: list[dict[str, Any]] | None = None,
        swept: dict[str, str] | None = None,
        config: dict[str, Any] | None = None,
        summary: dict[str, Any] | None = None,
        text: str = "answer",
        weights: str | None = None,
        **fields: Any,
    ) -> Run:
        plan = self.study.plan
        if block not in [b.label for b in plan.blocks]:
            plan.blocks.append(self._block(block, arm))
        if (block, arm) not in [(a.block, a.name) for a in plan.arms]:
            setup = Setup(config={"warm_start": {"steps": 0}, **(config or {})})
            plan.arms.append(Arm(name=arm, block=block, swept=swept or {}, setup=setup))
        run_id, start_id = digest([block, arm, seed]), digest(start)
        fields.setdefault("steps", max(curve))
        run = Run(arm=arm, block=block, seed=seed, id=run_id, path=run_path(block, arm, seed), **fields)
        run.cells = [self._cell(run_id, step, dataset) for step in curve for dataset in self.datasets]
        if start is not None:
            run.start, run.start_cells = start_id, [self._cell(start_id, 0, d) for d in self.datasets]
        plan.runs.append(run)
        if seed not in (*plan.seeds, *plan.tuning_seeds):
            plan.seeds.append(seed)
        for cell in run.start_cells + run.cells:
            score = curve.get(cell.step, start)
            score = score.get(cell.dataset) if isinstance(score, dict) else score
            if score is not None:
                _evaluate(self.study.cell_folder(run, cell), score, summary or {}, text)
        folder = self.study.run_folder(run)
        folder.update(state=state, error=error)
        folder.write_metrics(training or [])
        if state == "done":
            folder.final.mkdir()
            (folder.final / "model.safetensors").write_text(weights or run_id)
        self.study.save()
        return run

    def planned(self, arms: list[str], seeds: list[int], **fields: Any) -> "Builder":
        """Runs that have not begun. An arm's name may end in the value of a tuned key, as `a,lr=1` does."""
        plan = self.study.plan = self.study.plan.model_copy(update={"seeds": seeds, **fields})
        for arm in arms:
            for seed in (*plan.seeds, *plan.tuning_seeds):
                self.run(arm, seed, {100: None}, state="pending")
            row, _, setting = arm.partition(",")
            if setting:
                plan.arms[-1].candidate_for, plan.arms[-1].tuned = row, dict([setting.split("=")])
        self.study.save()
        return self

    def end(self, run: Run, score: Score, state: str = "done") -> None:
        """Let a planned run end."""
        folder = self.study.run_folder(run)
        folder.update(state=state, seconds=360)
        if state == "done":
            folder.final.mkdir()
            (folder.final / "model.safetensors").write_text(run.id)
            self.study.store.evaluation(run.id, 100).update(seconds=36)
            for cell in run.cells:
                own = score[cell.dataset] if isinstance(score, dict) else score
                _evaluate(self.study.cell_folder(run, cell), own, {}, "answer")

    def report(self, **view: Any) -> Report:
        return Report.of(self.study, View(**view))

    def summary(self, **view: Any) -> dict[str, Any]:
        return self.report(**view).summary

    def _block(self, label: str, baseline: str) -> Block:
        return Block(
            label=label,
            baseline=baseline,
            metric="em" if len(self.datasets) == 1 else "avg_em",
            directions={"em": self.direction, "turns": None},
            columns=["em", "turns"],
            datasets=list(self.datasets),
        )

    @staticmethod
    def _cell(policy: str, step: int, dataset: str) -> Cell:
        return Cell(id=digest([policy, step, dataset]), step=step, dataset=dataset)


def _evaluate(folder: CellFolder, score: float | list[float], summary: dict[str, Any], text: str) -> None:
    if not isinstance(score, list):
        folder.finish(CellSummary(metrics={"em": score, "turns": 2.0}, **summary), None, {})
        return
    ids = [f"q{index}" for index in range(len(score))]
    folder.resume(1)
    folder.append(
        [
            {
                "id": question,
                "sample": 0,
                "prompt": [
                    {"role": "system", "content": "Be brief."},
                    {"role": "user", "content": f"{question}?"},
                ],
                "turns": [{"text": f"{text} scoring {value}", "observation": "noted"}],
                "ending": "finished",
                "components": {"format": 1.0},
                "metrics": {"em": value},
            }
            for question, value in zip(ids, score, strict=True)
        ]
    )
    folder.close_traces(compress=False)
    means = CellSummary(n=len(score), metrics={"em": fmean(score), "turns": 2.0}, **summary)
    folder.finish(means, QuestionScores(ids=ids, metrics={"em": [*score]}), {})


def answers(rate: float, seed: int, questions: int = 40) -> list[float]:
    chance = random.Random(seed)
    return [float(chance.random() < rate) for _ in range(questions)]


def log(rewards: list[float], **columns: list[Any]) -> list[dict[str, Any]]:
    """A training log. In the names of `columns`, `__` stands for `/`."""
    return [
        {"step": step + 1, "reward_mean": reward}
        | {k.replace("__", "/"): v[step] for k, v in columns.items()}
        for step, reward in enumerate(rewards)
    ]


def arm_of(summary: dict[str, Any], name: str) -> dict[str, Any]:
    return next(arm for arm in summary["arms"] if arm["name"] == name)


def warnings_of(summary: dict[str, Any]) -> dict[str, str]:
    messages: dict[str, str] = {}
    for warning in summary["warnings"]:
        messages[warning["code"]] = messages.get(warning["code"], "") + warning["message"]
    return messages


def run_flags(study, run):
    return [Flag(**flag) for flag in run_entry(study, run)["health"]]
