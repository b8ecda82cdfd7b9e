"""The workloads, and one timed trial of either side."""

import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from ablate.launch.backends.local import slots_for
from ablate.launch.devices import visible_gpus
from ablate.planning.hydra.overrides import quoted
from ablate.scheduling.graph import graph_of
from ablate.spec.launcher import cpu_cores
from ablate.store.study import Study
from benchmarks.sweep.data import GSM8K, write_essay_prompts, write_word_problems
from benchmarks.sweep.measuring import CHECKOUT, CommandFailed, learning, measure

HERE = Path(__file__).parent
PEERS = ("basic", "submitit_local", "vllm")
VLLM_PYTHON = CHECKOUT / ".venv-vllm/bin/python"


@dataclass(frozen=True)
class Workload:
    name: str
    grid: list[str]  # ablate's swept overrides
    fixed: list[str]  # and its others
    peers: list[str]
    folder: Path  # keeps the data and the start policy from one benchmark to the next
    write_data: Callable[[Path], None] | None = None
    candidates: Sequence[str] = ("basic", "submitit_local")  # for the peer
    variant_of: str | None = None
    vllm_python: Path = VLLM_PYTHON

    @property
    def config(self) -> str:
        """The name of the peer's config, which is that of the main workload."""
        return self.variant_of or self.name

    @property
    def template(self) -> Path:
        return self.folder / "root"

    def seed_of(self, trial: int) -> list[str]:
        """Return both sides' overrides for a trial. One run is a small sample, so each has a new seed."""
        return [] if self.grid else [f"seed={42 + trial}"]

    def prepare(self) -> None:
        """Leave a root with the evaluated start policy, and no run."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.write_data:
            self.write_data(self.folder)
        first_arm = [word.partition(",")[0] for word in self.grid]
        least = ["train.max_steps=1", "train.prompts_per_step=1", "train.num_generations=2"]
        measure(_ablate(*first_arm, *self.fixed, *least, f"root={self.template}"), self.folder)
        study = Study.open(self.template / "bench")
        for job in graph_of(study).values():
            if job.stage == "train":
                shutil.rmtree(job.folder.path)
                shutil.rmtree(study.store.evals / job.run.id)

    def ablate(self, *more: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            root = Path(scratch, "root")
            shutil.copytree(self.template / ".store", root / ".store")
            figures = measure(_ablate(*self.grid, *self.fixed, *more, f"root={root}"), Path(scratch))
            table = json.loads((root / "bench/ablation_summary.json").read_text())
            scores = {arm["name"]: arm["metrics"][table["metric"]]["values"] for arm in table["arms"]}
            study = Study.open(root / "bench")
            steps = [
                step for run in study.plan.runs if run.steps for step in study.run_folder(run).read_metrics()
            ]
            return figures | learning(steps, "reward_mean") | _slot_time(study) | {"scores": scores}

    def peer(self, kind: str, *more: str) -> dict[str, Any]:
        """Time one of `PEERS`.

        Hydra's basic launcher takes the runs in turn on all cores, and so does `vllm`, with TRL's colocated
        engine. submitit's starts them all at once.
        """
        study = Study.open(self.template / "bench")
        start = study.store.start(study.plan.runs[0].start or "").final
        model = start if start.exists() else _folder_of(study.plan.config_of(study.plan.runs[0]).model.name)
        python, words = Path(sys.executable), [_path("model", model), *self.peers, *more]
        if kind == "submitit_local":
            words += [
                "hydra/launcher=submitit_local",
                "hydra.launcher.timeout_min=600",
                f"hydra.launcher.gpus_per_node={len(visible_gpus()[:1])}",
            ]
        else:
            words.append(f"threads={cpu_cores()}")
        if kind == "vllm":
            python, words = self.vllm_python, [*words, "+vllm=true"]
            if not python.exists():
                raise CommandFailed(f"{python} does not exist; `make bench` builds it, or give --vllm-python")
        command = [str(python), str(HERE / "peer/train.py"), "-m", f"--config-name={self.config}"]
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            figures = measure([*command, *last_of_each(words)], Path(scratch))
            scores, steps = defaultdict(dict), []
            for path in sorted(Path(scratch).rglob("score.json")):
                run = json.loads(path.read_text())
                scores[run["arm"]][str(run["seed"])] = run["score"]
                steps += run["steps"]
            return figures | learning(steps, "reward") | {"scores": dict(scores)}


def workloads(folder: Path, gsm8k: Path = GSM8K, vllm_python: Path = VLLM_PYTHON) -> dict[str, Workload]:
    """Return all workloads by name. They keep their files below `folder`."""
    headline, essays, problems = (
        ["reward=baseline,uniform,outcome_only", "seed=42,43,44"],
        folder / "lora",
        folder / "reasoning",
    )
    lora = Workload(
        "lora",
        ["reward.weights.variety=0,1"],
        [
            *_smollm_on(essays, "essays.py"),
            *("eval.metric=on_topic", "task.max_completion_length=32"),
            *("train.num_generations=8", "train.prompts_per_step=1", "train.max_steps=5"),
        ],
        ["variety=0,1", _path("data", essays)],
        essays,
        write_essay_prompts,
    )
    reasoning = Workload(
        "reasoning",
        [],
        [
            *_smollm_on(problems, "word_problems.py"),
            *("eval.metric=correct", "task.max_completion_length=192"),
            *("reward.weights.formatted=0.5", "reward.weights.variety=0"),
            *("train.num_generations=8", "train.prompts_per_step=2", "train.max_steps=3"),
            "train.trl.shuffle_dataset=false",  # so that both sides meet the same questions
        ],
        [_path("data", problems)],
        problems,
        partial(write_word_problems, gsm8k),
        candidates=("basic", "vllm"),  # submitit would leave its single run one thread
        vllm_python=vllm_python,
    )

    def variant(name: str, ours: list[str], theirs: list[str]) -> Workload:
        fixed = [*reasoning.fixed, "train.max_steps=2", *ours]
        peers = [*reasoning.peers, "grpo.max_steps=2", *theirs]
        return replace(reasoning, name=name, fixed=fixed, peers=peers, variant_of=reasoning.name)

    every = [
        Workload("tiny", headline, [], headline, folder / "tiny"),
        lora,
        reasoning,
        variant(
            "groups_of_4", ["train.num_generations=4", "train.prompts_per_step=4"], ["grpo.num_generations=4"]
        ),
        variant("no_flat_group", ["reward.weights.variety=0.1"], ["variety=0.1"]),
    ]
    return {workload.name: workload for workload in every}


def _smollm_on(data: Path, rewards: str) -> list[str]:
    files = [_path("task.data", data / "train.jsonl"), _path("task.eval_data", data / "test.jsonl")]
    return ["task=prompts", "model=smollm2_135m", _path("task.rewards", HERE / rewards), *files]


def _path(key: str, path: Path) -> str:
    return f"{key}={quoted(str(path))}"


def _folder_of(model: str) -> Path:
    """Return a model's folder, so that the peer asks the hub nothing either."""
    return Path(model) if Path(model).is_dir() else Path(hf_hub_download(model, "config.json")).parent


def _ablate(*overrides: str) -> list[str]:
    return [sys.executable, "-m", "ablate", "-m", *last_of_each(overrides), "name=bench"]


def last_of_each(overrides: Sequence[str]) -> list[str]:
    """Let a later override take the place of an earlier one, so that `--ours` can also shrink a sweep."""
    return list({override.partition("=")[0]: override for override in overrides}.values())


def _slot_time(study: Study) -> dict[str, float]:
    """Between the first job's start and the last one's end, the share of the slots' time that is no job's.

    `idle_at_end` is the part of that after a slot's last job, when nothing was left for it to take.
    """
    records = [
        job.folder.record()
        for job in graph_of(study).values()
        if job.run.steps and (job.step or job.stage == "train")
    ]
    spans = sorted(((r.ended or 0) - r.seconds, r.ended or 0) for r in records)
    slots = len(slots_for(study, study.plan.config_of(study.plan.runs[0]).launcher))
    free_at = [spans[0][0]] * min(slots, len(study.plan.runs))
    for began, ended in spans:
        free_at.remove(max((time for time in free_at if time <= began), default=min(free_at)))
        free_at.append(ended)
    whole = (max(free_at) - spans[0][0]) * len(free_at)
    return {
        "outside_jobs": 1 - sum(r.seconds for r in records) / whole,
        "idle_at_end": sum(max(free_at) - time for time in free_at) / whole,
    }
