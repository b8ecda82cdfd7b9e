"""Times a training step on a GPU with each fast path switched off, on a random model of 0.5B with LoRA.

    python -m benchmarks.gpu_speed

A step has the default batches, with prompts of 512 tokens and completions of 64, and no vLLM.
"""

import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import median

from ablate.planning.planner import plan_study, save
from ablate.planning.sweep import Request
from benchmarks.memory_gpu import LORA, QWEN2_5_0_5B, Case, prepare
from tests.jobs import execute

CASE = Case(QWEN2_5_0_5B, 512, 64, (LORA, "train.max_steps=4"))


def main(case: Case = CASE, device: str = "cuda") -> None:
    with tempfile.TemporaryDirectory() as project, chdir(project):
        prepare(Path(project), case, device)
        for off in (
            (),
            ("lean_forward",),
            ("prefix_cache",),
            ("shared_prompt",),
            ("prefix_cache", "shared_prompt"),
        ):
            words = [*case.words, *(f"train.fast.{name}=false" for name in off), f"root=off_{'_'.join(off)}"]
            (folder,) = execute(save(plan_study(Request(words, project=Path(project)))))
            _, *seconds = (step["step_time"] for step in folder.read_metrics())  # the first one warms up
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(
                f"Off: {', '.join(off) or 'nothing'}; {median(seconds):.2f} s a step ({spread})", flush=True
            )


if __name__ == "__main__":
    main()
