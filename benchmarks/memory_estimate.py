"""Compares the estimate of memory with the peak of real training runs of SmolLM2-135M, on a CPU.

    python -m benchmarks.memory_estimate

Each run is a new process that does a study's training job. Its peak is the highest resident size that Linux
reports, less the size once the libraries are imported. malloc is told to give freed tensors back at once.
A step has one group of two episodes. They are sampled so hot that they reach their limit.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from ablate.launch.environment import for_jobs
from ablate.planning.memory.estimate import Device, Workload, estimate
from ablate.planning.planner import plan_study, save
from ablate.planning.sweep import Request
from ablate.store.study import Study

SHORT = 16  # tokens
REWARDS = """
def noise(completions, completion_ids, **kwargs):
    return [float(sum(ids) % 97) for ids in completion_ids]
"""
STUDY = [
    *["task=prompts", "task.data=rows.jsonl", "task.eval_data=rows.jsonl", "task.rewards=rewards.py"],
    *[
        "task.chat=false",
        "model=smollm2_135m",
        "name=memory",
        "seed=1",
        "train.device=cpu",
        "train.threads=1",
    ],
    *["train.prompts_per_step=1", "train.num_generations=2", "train.trl.temperature=10"],
    "train.trl.activation_checkpointing=true",
    *["train.fast.packed_weights=false", "train.fast.lean_forward=false"],  # as on a GPU, which it is for
]
# Sharing a prompt saves memory that the estimate does not count on.
_PLAIN = "train.fast.shared_prompt=false"
# The optimizer has its moments only in the second step.
_IN_FULL = ["model.lora=null", "train.trl.beta=0.04", "train.max_steps=2"]
# Each gives a prompt's tokens, a completion's, and further overrides.
CASES: dict[str, Callable[[int], list[int | str]]] = {
    "LoRA, long answers": lambda tokens: [SHORT, tokens, "train.max_steps=1"],
    "LoRA, long prompts": lambda tokens: [tokens, SHORT, "train.max_steps=1", _PLAIN],
    "in full with a reference, long prompts": lambda tokens: [tokens, SHORT, *_IN_FULL, _PLAIN],
}
LENGTHS = dict(zip(CASES, [(128, 256, 512), (128, 512, 2048), (128, 256, 512)], strict=True))


def compare(project: Path, prompt: int, completion: int, *overrides: str) -> tuple[int, int, int]:
    """Train a run. Return the tokens of its longest completion, and its estimated and measured bytes."""
    (project / "rewards.py").write_text(REWARDS)
    (project / "rows.jsonl").write_text(json.dumps({"prompt": " one" * prompt}) + "\n")
    words = [*STUDY, f"task.max_completion_length={completion}", *overrides]
    planned = plan_study(Request(words, project=project))
    study, (arm,) = save(planned), planned.arms
    facts = arm.frozen.facts
    work = Workload(arm.config, facts.architecture, facts.longest_prompt)
    estimated = estimate(work, Device(psutil.virtual_memory().total, has_bf16=False, is_gpu=False)).bytes

    environment = for_jobs() | {
        "MALLOC_MMAP_THRESHOLD_": "65536",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-m", "benchmarks.memory_estimate", str(study.path)]
    ended = subprocess.run(command, cwd=project, env=environment, stdout=subprocess.PIPE, check=True)
    last_step = study.run_folder(study.plan.runs[0]).read_metrics()[-1]
    return int(last_step["completions/max_length"]), estimated, int(ended.stdout.split()[-1])


def peak_of_training(study: Study) -> int:
    """Do the study's training job in this process, and return the bytes by which it grew at its peak."""
    import ablate.trainers.trl.grpo  # noqa: F401
    from ablate.launch.execution import Execution
    from ablate.scheduling.graph import graph_of
    from ablate.spec.launcher import LauncherConfig

    (job,) = (job for job in graph_of(study).values() if job.stage == "train")
    job.folder.path.mkdir(parents=True, exist_ok=True)
    before = _status("VmRSS")
    Execution(job, LauncherConfig()).whole()
    return _status("VmHWM") - before


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def main() -> None:
    for name, case in CASES.items():
        for length in LENGTHS[name]:
            with tempfile.TemporaryDirectory() as folder:
                tokens, estimated, measured = compare(Path(folder), *case(length))
            figures = f"estimated {estimated / 2**20:,.0f} MiB, measured {measured / 2**20:,.0f} MiB"
            print(
                f"{name}, {length} ({tokens} generated): {figures}, {estimated / measured - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(peak_of_training(Study.open(Path(sys.argv[1]))))
    else:
        main()
