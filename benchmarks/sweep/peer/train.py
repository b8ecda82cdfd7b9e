"""The peer: Hydra multirun around a stock `GRPOTrainer`, as a user would write it without ablate.

It borrows ablate's tool-use environment and scores, so that both sides do the same task.
"""

import json
from pathlib import Path

import hydra
import torch
from datasets import Dataset
from omegaconf import DictConfig
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

from benchmarks.sweep.peer.engine import use_vllm
from benchmarks.sweep.peer.workloads import Essays, Tools, WordProblems

WORKLOADS = {"tools": Tools, "essays": Essays, "word_problems": WordProblems}


@hydra.main(config_path="conf", version_base=None)
def main(config: DictConfig) -> None:
    torch.set_num_threads(config.threads)
    set_seed(config.seed)
    out = Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir)
    tokenizer = AutoTokenizer.from_pretrained(config.model, padding_side="left")
    workload = WORKLOADS[config.workload](config, tokenizer)
    arguments = GRPOConfig(
        output_dir=str(out),
        seed=config.seed,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        lr_scheduler_type="constant",
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        **config.grpo,
        **(use_vllm(torch.cuda.is_available()) if config.get("vllm") else {}),
    )
    halved = config.lora and torch.cuda.is_available()  # as ablate holds a frozen base
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.bfloat16 if halved else torch.float32),
        args=arguments,
        train_dataset=Dataset.from_list(workload.prompts),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", **config.lora) if config.lora else None,
        **workload.trainer_options,
    )
    trainer.train()
    trainer.save_model(str(out / "final"))
    score = workload.evaluate(trainer.model.eval())
    steps = [step for step in trainer.state.log_history if "reward" in step]
    result = {"arm": config.reward.name, "seed": config.seed, "score": score, "steps": steps}
    (out / "score.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
