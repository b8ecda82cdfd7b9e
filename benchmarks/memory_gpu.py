"""Compares the estimate of memory with real training steps on a GPU, on random models of real sizes.

    python -m benchmarks.memory_gpu [CASE]

Each case is a new process that does a study's training job, with the default batches and without vLLM. A
random model never ends an episode early. Two steps give the peak of the tensors in each phase, since the
optimizer has its moments only in the second. A third step may use no more of the GPU than the estimate.
"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ablate.launch.environment import for_jobs
from ablate.launch.execution import Execution
from ablate.planning.memory.estimate import RESERVE, Memory
from ablate.planning.planner import plan_study, save
from ablate.planning.sweep import Request
from ablate.rollout.engine_memory import GB
from ablate.scheduling.graph import graph_of
from ablate.spec.launcher import LauncherConfig
from ablate.spec.nvidia import nvidia_smi
from ablate.store.study import Study
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.large_models import CONFIGS
from tests.tiny_models import byte_codec

FREE_STEPS = 2
REWARDS = """
def noise(completions, completion_ids, **kwargs):
    return [float(sum(ids) % 97) for ids in completion_ids]
"""
STUDY = [
    *["task=prompts", "task.data=rows.jsonl", "task.eval_data=rows.jsonl", "task.rewards=rewards.py"],
    *["task.chat=false", "model=model", "name=memory", "seed=1", "train.fast.vllm=false"],
]
LORA = "model.lora.rank=32"
_PLAIN = "train.fast.shared_prompt=false"  # the estimate does not count on what sharing saves
_SMALL = {"num_hidden_layers": 24, "hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14}
QWEN2_5_0_5B = CONFIGS["qwen2_5_1_5b"] | _SMALL


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]  # its `config.json`
    prompt: int  # tokens
    completion: int
    overrides: tuple[str, ...]

    @property
    def words(self) -> list[str]:
        return [*STUDY, f"task.max_completion_length={self.completion}", *self.overrides]


CASES = {
    "0.5b_lora_long_answers": Case(QWEN2_5_0_5B, 64, 448, (LORA,)),
    "0.5b_full": Case(QWEN2_5_0_5B, 960, 64, (_PLAIN,)),
    "1.5b_full_reference": Case(CONFIGS["qwen2_5_1_5b"], 960, 64, (_PLAIN, "train.trl.beta=0.04")),
    "3b_lora": Case(CONFIGS["qwen2_5_3b"], 4236, 64, (LORA, _PLAIN)),
    "3b_lora_shared_prompts": Case(CONFIGS["qwen2_5_3b"], 4236, 64, (LORA,)),
    "3b_qlora": Case(CONFIGS["qwen2_5_3b"], 960, 64, (LORA, _PLAIN, "model.load_in_4bit=true")),
    "qwen3.5_0.8b_full": Case(CONFIGS["qwen3_5_0_8b"], 960, 64, ()),
}


class _Measured(Exception):
    """Ends the job before it saves a checkpoint."""


def prepare(project: Path, case: Case, device: str = "cuda") -> tuple[Study, Memory]:
    """Write a random model and random prompts into `project`. Return the study, and its estimate."""
    with torch.device(device):
        config = AutoConfig.for_model(**case.model).get_text_config()
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(project / "model")
    byte_codec().tokenizer.save_pretrained(project / "model")
    letters = random.Random(0)
    prompts = ("".join(letters.choices(string.ascii_letters, k=case.prompt)) for _ in range(32))
    (project / "rows.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    (project / "rewards.py").write_text(REWARDS)
    planned = plan_study(Request(case.words, project=project, dry_run=True))
    return save(plan_study(Request(case.words, project=project))), planned.memory[0].memory


def measure(study: Study, limit: int) -> dict[str, Any]:
    """Train in this process. Return the peaks in bytes, and whether a step also fits into `limit`."""
    found: dict[str, Any] = {"loss": 0, "rollouts": 0, "fits": False}
    play_batch = EpisodeTrainer.play_batch

    def end_of(phase: str) -> None:
        found[phase] = max(found[phase], torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    def metered(trainer: EpisodeTrainer) -> Any:
        if trainer.state.global_step > FREE_STEPS:
            found["fits"] = True
            raise _Measured
        end_of("loss")
        if trainer.state.global_step == FREE_STEPS:
            found["outside_torch"] = _bytes_of_this_process() - torch.cuda.memory_reserved()
            torch.cuda.empty_cache()
            _, total = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction((limit - found["outside_torch"]) / total)
        episodes = play_batch(trainer)
        end_of("rollouts")
        return episodes

    (job,) = (job for job in graph_of(study).values() if job.stage == "train")
    job.folder.path.mkdir(parents=True, exist_ok=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with patch.object(EpisodeTrainer, "play_batch", metered), suppress(_Measured, torch.OutOfMemoryError):
        Execution(job, LauncherConfig()).whole()
    return found


def _bytes_of_this_process() -> int:
    """Return what the driver counts, which includes CUDA's context and libraries."""
    rows = nvidia_smi("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    mebibytes = dict(row.split(", ") for row in rows).get(str(os.getpid()))
    if mebibytes:
        return int(mebibytes) * 2**20
    free, total = torch.cuda.mem_get_info()  # a container numbers its processes in its own way
    return total - free


def compare(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        study, memory = prepare(Path(folder), CASES[name])
        found = measure(study, memory.bytes)
    for phase in ("loss", "rollouts"):
        tensors = sum(memory.phases[phase].values()) - memory.phases[phase][RESERVE]
        figures = f"estimated {tensors / GB:.2f} GB, measured {found[phase] / GB:.2f} GB"
        print(f"{name}, tensors of the {phase}: {figures}, {tensors / found[phase] - 1:+.0%}")
    verdict = "fits" if found["fits"] else "does not fit"
    outside = f"{found['outside_torch'] / GB:.2f} GB outside torch"
    print(f"{name}: a step {verdict} into the estimate of {memory.bytes / GB:.1f} GB, with {outside}")


if __name__ == "__main__":
    if sys.argv[1:]:
        compare(sys.argv[1])
    else:
        for name in CASES:
            subprocess.run([sys.executable, "-m", "benchmarks.memory_gpu", name], env=for_jobs(), check=True)
