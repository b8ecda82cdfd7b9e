"""TRL's real vLLM integration around a stand-in engine, since vLLM itself needs a GPU."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from types import SimpleNamespace as Bag

import pytest
import torch
from transformers import AutoModelForCausalLM
from trl.generation import vllm_generation

from ablate.spec.errors import UserError
from tests.jobs import execute
from tests.project import weights
from tests.tiny_models import save_model

TWO_TURNS = """
from ablate.tasks import Reply, Task

class Twice(Task):
    components = ("length",)

    def prompt(self, row):
        return [{"role": "user", "content": row["question"]}]

    def step(self, episode):
        return Reply("again") if len(episode.turns) == 1 else Reply(ending="done")

    def score(self, episode):
        return {"length": len(episode.completion)}
"""
TASK = "{_target_: twice.py:Twice, data: train.jsonl, eval_data: test.jsonl, max_completion_length: 24}"
RUN = ("task=twice", "model=./model", "train.max_steps=3", "train.prompts_per_step=2", "train.threads=1")
RUN += ("eval.higher_is_better=[length]",)
RUN += ("train.learning_rate=1e-2", "train.trl.use_vllm=true")


class Engine:
    """Samples from its own copy of the weights, which only TRL's `sync_weights` updates."""

    seeds = []

    def __init__(self, model, **_):
        self.model, self.awake = AutoModelForCausalLM.from_pretrained(model), {"weights", "kv_cache"}
        worker = Bag(model_runner=Bag(model=self))
        self.llm_engine = Bag(model_executor=Bag(driver_worker=worker))

    def load_weights(self, named):
        self.model.load_state_dict(dict(named), strict=False)

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        self.awake.clear()

    def wake_up(self, tags):
        self.awake |= set(tags)

    @torch.no_grad()
    def generate(self, prompts, sampling_params, use_tqdm):
        assert len(self.awake) == 2
        return [self._sample(p["prompt_token_ids"], s) for p, s in zip(prompts, sampling_params, strict=True)]

    def _sample(self, prompt, settings):
        self.seeds.append(settings.seed)
        generator, ids, logprobs = torch.Generator().manual_seed(settings.seed), [], []
        for last in (False, False, True)[: settings.max_tokens]:
            chances = self.model(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1)
            drawn = torch.multinomial(chances.exp(), 1, generator=generator).item()
            ids.append(settings.stop_token_ids[0] if last else drawn)
            logprobs.append({ids[-1]: Bag(logprob=chances[ids[-1]].item())})
        return Bag(outputs=[Bag(token_ids=ids, logprobs=logprobs)])


@pytest.fixture
def project(project, monkeypatch):
    module = ModuleType("vllm")
    module.SamplingParams, module.__spec__ = Bag, ModuleSpec("vllm", None, origin="a stand-in")
    monkeypatch.setitem(sys.modules, "vllm", module)
    monkeypatch.setattr(vllm_generation, "LLM", Engine, raising=False)
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda **_: True)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TRL sets RANK and MASTER_PORT for the engine
    monkeypatch.setattr(Engine, "seeds", [])
    project.write("twice.py", TWO_TURNS)
    project.write("conf/task/twice.yaml", TASK)
    save_model(project.path / "model")
    return project


@pytest.mark.parametrize("more", [(), ("model.lora.rank=2", "train.trl.vllm_enable_sleep_mode=true")])
def test_rollouts_come_from_the_current_weights_and_their_chances_line_up(project, more):
    (folder,) = execute(project.plan(*RUN, *more))
    records = folder.read_metrics()
    assert len(Engine.seeds) == 3 * 8 * 2 and all(record["grad_norm"] > 0 for record in records)
    assert max(record["sampling/sampling_logp_difference/max"] for record in records) < 1e-4
    assert folder.provenance()["numerics"]["backend"] == "vllm"


def test_the_runs_seed_reaches_the_engine(project):
    first, other = execute(project.plan(*RUN, "seed=42,43", "train.max_steps=1"))
    assert len(set(Engine.seeds)) == len(Engine.seeds) == 32
    (again,) = execute(project.plan(*RUN, "seed=42", "train.max_steps=1", "root=elsewhere"))
    assert Engine.seeds[32:] == Engine.seeds[:16]
    assert weights(first) == weights(again) != weights(other)


@pytest.mark.parametrize(
    ("override", "message"),
    [("train.trl.vllm_mode=server", "runs colocated"), ("train.trl.top_p=0.9", "would bias")],
)
def test_what_vllm_cannot_do_here_is_refused(project, override, message):
    with pytest.raises(UserError, match=message):
        project.plan(*RUN, override)


def test_a_missing_vllm_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(UserError, match="needs the extra vllm; run `pip install 'vllm~="):
        project.plan(*RUN)
