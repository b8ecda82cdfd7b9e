import json

import pytest
import safetensors.torch
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from ablate.report.health import training_flags
from ablate.scheduling.scheduler import run_state
from ablate.spec.errors import ComponentError, UserError
from ablate.trainers.base import Diverged
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import TOY, weights
from tests.report.studies import run_flags
from tests.tiny_models import ARCHITECTURES, save_model

WITNESS = """
import json

def witness(prompts, completions, answer, trainer_state, **kwargs):
    with open("seen.jsonl", "a") as seen:
        print(json.dumps(list(zip(prompts, answer))), file=seen)
    return [None] * len(completions)
"""
SHORT = (
    "task=toy",
    "train.max_steps=2",
    "train.prompts_per_step=2",
    "train.learning_rate=1e-2",
    "train.threads=1",
)
ALL_STAGES = ("warm_start", "train", "evaluate")


def seen(project):
    return [json.loads(line) for line in (project.path / "seen.jsonl").read_text().splitlines()]


def test_each_rollout_is_scored_against_its_own_answer(project):
    project.add_rewards(WITNESS)
    (folder,) = execute(project.plan(*TOY, "train.num_generations=2", "train.max_steps=1"))
    (batch,) = seen(project)
    assert len(batch) == 4
    assert batch[0] == batch[1] != batch[2] == batch[3]
    assert all(sum(map(int, prompt[:-1].split("+"))) == answer for prompt, answer in batch)
    (record,) = folder.read_metrics()
    assert (record["rewards/witness/not_applicable"], record["rewards/witness/mean"]) == (4, None)


def test_arms_see_the_same_prompts_in_the_same_order(project):
    project.add_rewards(WITNESS)
    execute(project.plan(*TOY, "train.num_generations=2,4", "train.max_steps=6"))
    batches = seen(project)
    assert [batch[::2] for batch in batches[:6]] == [batch[::4] for batch in batches[6:]]


def test_constant_components_log_their_weighted_sum_and_no_signal(project):
    project.write("rewards.py", "def one(completions): return [1] * 8\ndef zero(completions): return [0] * 8")
    (folder,) = execute(project.plan(*TOY, "reward.weights.zero=0.3", "reward.weights.one=0.7"))
    records = folder.read_metrics()
    assert [(r["reward_mean"], r["reward_std"], r["frac_reward_zero_std"]) for r in records] == [
        (0.7, 0, 1)
    ] * 4
    assert [flag.code for flag in training_flags(records)] == ["no_signal"]


def test_the_log_has_the_weights_in_force_and_a_constant_rate(project):
    curriculum = ("curriculum.components=[brevity]", "curriculum.steps=2", "curriculum.factor=0.5")
    (folder,) = execute(project.plan(*TOY, *curriculum))
    records = folder.read_metrics()
    assert [(r["step"], r["weights/brevity"], r["learning_rate"]) for r in records] == [
        (step, weight, 1e-3) for step, weight in enumerate([0.5, 0.5, 1, 1], 1)
    ]
    for r in records:
        assert r["reward_mean"] == pytest.approx(
            r["rewards/correct/mean"] + r["weights/brevity"] * r["rewards/brevity/mean"]
        )


def test_data_smaller_than_a_batch_still_trains(project):
    (folder,) = execute(project.plan(*TOY, "train.prompts_per_step=12", "train.max_steps=2"))
    assert len(folder.read_metrics()) == 2


@pytest.mark.parametrize(
    ("architecture", "lora"), [*((name, False) for name in ARCHITECTURES), ("qwen3_5", True)]
)
def test_final_loads_plainly_as_the_trained_model(project, monkeypatch, architecture, lora):
    base = save_model(project.path / "model", architecture)
    study = project.plan(*SHORT, f"model={base}", f"model.lora={lora}", "train.trl.beta=0.1")
    trainers, run = [], EpisodeTrainer.run
    monkeypatch.setattr(EpisodeTrainer, "run", lambda self, *args: (trainers.append(self), run(self, *args)))
    (folder,) = execute(study, ALL_STAGES)

    ids = AutoTokenizer.from_pretrained(folder.final)("1+2=3", return_tensors="pt").input_ids
    loaded = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(folder.final)
    models = (loaded, trainers[0].model, AutoModelForCausalLM.from_pretrained(base))
    final, trained, start = (model.eval()(ids).logits.log_softmax(-1) for model in models)
    torch.testing.assert_close(final, trained)
    assert not torch.allclose(final, start, atol=1e-3)
    assert run_state(study, study.plan.runs[0]) == ("done", None)


@pytest.mark.parametrize("lora", [False, True])
def test_under_bf16_the_trained_weights_stay_in_fp32(project, lora):
    study = project.plan(
        *SHORT, f"model={save_model(project.path / 'model')}", f"model.lora={lora}", "train.precision=bf16"
    )
    (folder,) = execute(study, ALL_STAGES)
    assert {tensor.dtype for tensor in safetensors.torch.load(weights(folder)).values()} == {torch.float32}
    assert folder.provenance()["numerics"]["precision"] == "bf16"


def test_an_adapter_goes_on_training_with_the_kl_anchored_to_it(project):
    base = save_model(project.path / "model")
    (first,) = execute(project.plan(*SHORT, f"model={base}", "model.lora.rank=2"))
    study = project.plan(*SHORT, "train.trl.beta=0.1", base_model=str(first.final))
    (second,) = execute(study, ALL_STAGES)
    start, moved = (record["kl"] for record in second.read_metrics())
    assert start == 0 < moved
    assert weights(second) != weights(first)
    assert json.loads((second.final / "adapter_config.json").read_text())["r"] == 2


def test_a_warm_start_of_a_given_model_is_shared_and_then_trained(project):
    base = save_model(project.path / "model")
    study = project.plan(*SHORT, f"model={base}", "warm_start.steps=3", "warm_start.lora_rank=2", "seed=1,2")
    assert all(folder.done for folder in execute(study))
    (start,) = project.root.glob(".store/starts/*")
    assert (start / "final" / "model.safetensors").read_bytes() != (base / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("limit", "steps"), [("max_epochs=3", 3), ("max_tokens=1", 1), ("max_epochs=99", 20)]
)
def test_a_warm_start_ends_at_its_first_limit(project, limit, steps):
    study = project.plan(*TOY, f"warm_start.{limit}")
    execute(study, ["warm_start"])
    assert len(study.store.start(study.plan.runs[0].start).read_metrics()) == steps


def test_one_arms_broken_reward_leaves_the_other_its_start_row(project):
    project.write("broken.py", "def correct(completions): return 1 / 0")
    study = project.plan(*TOY, "task.rewards=broken.py,rewards.py")
    with pytest.raises(ComponentError, match="ZeroDivisionError"):
        execute(study, ["warm_start", "evaluate"])
    assert [bool(study.cell_folder(run, run.start_cells[0]).summary()) for run in study.plan.runs] == [
        False,
        True,
    ]


def test_a_misspelled_lora_target_is_refused(project):
    with pytest.raises(UserError, match=r"no v_porj; did you mean v_proj"):
        project.plan(
            *SHORT, f"model={save_model(project.path / 'model')}", "model.lora.targets=[q_proj,v_porj]"
        )


def test_a_reward_model(project):
    judge = project.path / "judge"
    model = AutoModelForSequenceClassification.from_pretrained(save_model(judge), num_labels=1)
    model.save_pretrained(judge)
    study = project.plan(*TOY, "train.max_steps=1", "task.components.judge.model=judge")
    execute(study, ALL_STAGES)
    (run,), tokenizer = study.plan.runs, AutoTokenizer.from_pretrained(judge)
    for trace in study.cell_folder(run, run.cells[0]).traces():
        ids = tokenizer(trace["prompt"] + trace["turns"][0]["text"], return_tensors="pt")
        assert trace["components"]["judge"] == pytest.approx(model(**ids).logits.item(), abs=1e-4)


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(project):
    project.add_rewards("""
        def explosive(completions, trainer_state, **kwargs):
            return [(-1) ** n * 3e38 * (trainer_state.global_step == 2) for n in range(len(completions))]
    """)
    study = project.plan(*TOY, "train.trl.scale_rewards=none")
    with pytest.raises(Diverged, match=r"non-finite .* at step 3"):
        execute(study)
    folder = study.run_folder(study.plan.runs[0])
    assert [(c.step, c.damage()) for c in folder.checkpoints()] == [(2, None)]


def test_the_optimizer_is_kept_for_the_last_few_checkpoints_until_a_run_is_flagged(project):
    project.write("rewards.py", "def varied(completions): return [0, 1] * 4")
    base = save_model(project.path / "model")
    settings = (*SHORT, f"model={base}", "train.max_steps=4", "train.save_steps=1")
    settings += ("train.trl.generation_kwargs={sequence_bias:[[[0],20.0]]}",)  # or all would be cut off
    (healthy,) = execute(project.plan(*settings))
    assert [(c.path / "optimizer.pt").exists() for c in healthy.checkpoints()] == [False, False, True, True]
    project.write("flat.py", "def flat(completions): return [1] * 8")
    (flagged,) = execute(project.plan(*settings, "task.rewards=flat.py"))
    assert all(checkpoint.resumable for checkpoint in flagged.checkpoints())


def test_sibling_with_alpha_one_trains_exactly_as_group_does(project):
    settings = ([], ["advantage=sibling", "advantage.alpha=1"], ["advantage=sibling"])
    (group,), (same,), (blended,) = (execute(project.plan(*TOY, *extra)) for extra in settings)
    assert weights(group) == weights(same) != weights(blended)
    assert all(record["sibling_group_count"] > 0 for record in blended.read_metrics())


def test_a_finished_log_is_judged_once_and_again_if_it_changes(project, monkeypatch):
    project.write("rewards.py", "def flat(completions): return [1] * 8")
    study = project.plan(*TOY)
    (folder,), (run,) = execute(study), study.plan.runs
    records = folder.read_metrics()
    with monkeypatch.context() as patch:
        patch.delattr(type(folder), "read_metrics")
        assert "no_signal" in [flag.code for flag in run_flags(study, run)]
    folder.write_metrics([record | {"frac_reward_zero_std": 0.25, "reward_std": 1} for record in records])
    assert "no_signal" not in [flag.code for flag in run_flags(study, run)]
