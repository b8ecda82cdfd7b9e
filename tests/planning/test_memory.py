"""Planning tells from a model's config alone whether an arm fits its GPU, and what would make it fit."""

import json

import pytest

from ablate.check import checkup
from ablate.check.gathering import CheckFailed
from ablate.planning.memory import estimate
from ablate.rollout.engine_memory import GB
from tests.large_models import CONFIGS, save_config
from tests.launch import nvidia
from tests.project import TOY
from tests.tiny_models import byte_codec

pytestmark = pytest.mark.usefixtures("preflight_in_process")

PROMPT = 4  # the toy task's longest, in bytes
WHOLE_MICRO_BATCHES = "train.micro_batch_tokens=1000000"
TWO_GPUS = ("launcher=slurm", "launcher.gpus_per_run=2")
WITH_A_REFERENCE = ("qwen2_5_1_5b", 1024, "train.trl.beta=0.04", *TWO_GPUS, "launcher.accelerate=ddp")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each preset's model without its weights."""
    root, tokenizer = tmp_path_factory.mktemp("configs"), byte_codec().tokenizer
    for name, settings in CONFIGS.items():
        tokenizer.save_pretrained(save_config(root / name, settings))
    return {name: root / name for name in CONFIGS} | {"qwen3_5_9b_rank64": root / "qwen3_5_9b"}


@pytest.fixture
def plan(project, folders, monkeypatch):
    """Plans a preset with episodes of `length` tokens, where neither a GPU nor an extra is to be found."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(estimate, "has_delta_kernel", lambda: False)
    monkeypatch.setattr(estimate, "why_not_vllm", lambda *_: "it is not installed")

    def planned(preset, length, *overrides, dry_run=True):
        model = [f"model={preset}", f"model.name='{folders[preset]}'", "seed=1,2,3"]
        limit = f"task.max_completion_length={length - PROMPT}"
        return project.planned("task=toy", *model, limit, *overrides, dry_run=dry_run)

    return planned


def finding(planned):
    (found,) = (finding for finding in planned.findings if finding.code.startswith("gpu_"))
    return found


def parts(planned, phase="loss"):
    return planned.memory[0].memory.phases[phase]


# The sizes were found apart from the estimate, with fake tensors and transformers' own linear attention.
@pytest.mark.parametrize(
    ("arm", "fits"),
    [
        (("qwen2_5_3b", 4300, WHOLE_MICRO_BATCHES), 24),
        (("qwen3_5_0_8b", 4300, WHOLE_MICRO_BATCHES, "train.micro_batch=4"), 24),
        (("qwen3_5_0_8b", 4300, WHOLE_MICRO_BATCHES), 40),
        (("qwen3_5_9b_rank64", 8192), 40),
        (("qwen3_5_9b_rank64", 32768), 80),
        (("qwen3_5_9b_rank64", 65536), None),
        (WITH_A_REFERENCE, 80),
    ],
    ids=str,
)
def test_the_smallest_gpu_that_fits(plan, arm, fits):
    work = plan(*arm).memory[0].work
    fitting = (size for size in (24, 40, 80) if estimate.estimate(work, estimate.Device(size * GB)).fits)
    assert next(fitting, None) == fits


def test_the_3b_fits_24_gb_barely(plan):
    assert 0.9 * 24 < plan("qwen2_5_3b", 4300, WHOLE_MICRO_BATCHES).memory[0].memory.bytes / GB < 24


def test_zero2_helps_where_no_micro_batch_does(plan):
    assert not plan(*WITH_A_REFERENCE, "launcher.gpu_gb=40", "train.micro_batch=1").memory[0].memory.fits
    (needs,) = plan(*WITH_A_REFERENCE, "launcher.gpu_gb=40").memory
    assert [a.overrides for a in needs.advice if a.keeps_results] == [["launcher.accelerate=zero2"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arm", "gb", "first"),
    [
        (("qwen3_5_0_8b", 4300, WHOLE_MICRO_BATCHES), 24, "train.micro_batch_tokens=15625"),
        (("qwen2_5_3b", 4300, "launcher.runs_per_gpu=4"), 40, "launcher.runs_per_gpu=2"),
        (
            ("qwen2_5_3b", 4300, "train.trl.activation_checkpointing=false"),
            24,
            "activation_checkpointing=true",
        ),
        (("qwen2_5_3b", 8192, "train.trl.loss_type=bnpo"), 24, "train.micro_batch=4"),
        (("qwen2_5_3b", 1024, "model.lora=null"), 40, "launcher.gpus_per_run=4 launcher.accelerate=zero2"),
        (("qwen3_5_9b_rank64", 65536), 80, "launcher.accelerate=zero3"),
        (("qwen3_5_9b", 1024), 16, "model.load_in_4bit=true"),
        (WITH_A_REFERENCE, 24, "launcher.accelerate=zero2"),
    ],
    ids=str,
)
def test_an_arm_fits_once_any_of_its_advice_is_taken(plan, monkeypatch, arm, gb, first):
    monkeypatch.setattr("ablate.spec.version.why_not_extra", lambda extra: None)
    planned = plan(*arm, f"launcher.gpu_gb={gb}")
    warning, advice = finding(planned), planned.memory[0].advice
    assert (warning.code, warning.severity) == ("gpu_too_small", "warning")
    assert first in " ".join(advice[0].overrides)
    for one in advice:
        assert " ".join(one.overrides) in warning.message
        taken = plan(*arm, f"launcher.gpu_gb={gb}", *one.overrides)
        assert (finding(taken).code, taken.memory[0].memory.bytes) == ("gpu_memory", one.bytes)
        if one.keeps_results and "train.trl" not in one.overrides[0]:
            assert taken.study.plan.runs[0].id == planned.study.plan.runs[0].id


def test_a_full_warm_start_counts_though_the_run_has_lora(plan, project):
    project.write_rows("train.jsonl", [{"question": "1+1=", "answer": 2, "completion": "2"}] * 8)
    planned = plan("qwen2_5_3b", 1024, "warm_start.steps=10", "launcher.gpu_gb=24")
    assert "during the warm start" in finding(planned).message
    assert [advice.overrides for advice in planned.memory[0].advice] == [["warm_start.lora_rank=16"]]


def test_vllm_takes_a_second_copy_of_the_weights(plan, monkeypatch):
    without = plan("qwen3_5_9b", 2048, "launcher.gpu_gb=40", "train.micro_batch=2")
    monkeypatch.setattr(estimate, "why_not_vllm", lambda c, *_: "off" if c.train.fast.vllm is False else None)
    beside = plan("qwen3_5_9b", 2048, "launcher.gpu_gb=40", "train.micro_batch=2")
    assert without.memory[0].memory.fits and not beside.memory[0].memory.fits
    assert parts(beside, "rollouts")["vLLM"] > 2 * 8.95e9 and parts(beside)["vLLM"] < 3 * GB  # it sleeps
    assert "train.fast.vllm=false" in finding(beside).message


def test_rollouts_that_do_not_fit_at_once_are_no_warning(plan):
    found = finding(plan("qwen3_5_9b_rank64", 32768, "launcher.gpu_gb=80", "train.prompts_per_step=16"))
    assert found.severity == "info" and "if it generates 32 episodes at a time" in found.message


def test_the_kernel_for_linear_attention_needs_less(plan, monkeypatch):
    plain = parts(plan("qwen3_5_9b", 8192))["activations"]
    monkeypatch.setattr(estimate, "has_delta_kernel", lambda: True)
    assert 0.6 * plain < parts(plan("qwen3_5_9b", 8192))["activations"] < 0.8 * plain


def test_model_init_kwargs_count(plan):
    arm = ("qwen2_5_1_5b", 1024, "launcher.gpu_gb=80")
    usual = parts(plan(*arm))
    halved = parts(plan(*arm, "train.trl.model_init_kwargs={dtype:bfloat16}"))
    assert [2 * halved[name] for name in ("weights", "optimizer")] == [usual["weights"], usual["optimizer"]]
    thinner = parts(plan(*arm, "train.trl.model_init_kwargs={intermediate_size:8000}"))
    assert usual["weights"] - thinner["weights"] == 4 * 28 * 3 * 1536 * 960


def test_the_size_is_the_launchers_or_the_local_gpus_or_a_usual_one(plan, monkeypatch, tmp_path):
    arm = ("qwen3_5_9b", 8192)
    assert "fits a GPU of 40 GB; set launcher.gpu_gb" in finding(plan(*arm)).message
    assert not plan(*arm, dry_run=False).memory  # it will run on the CPU
    monkeypatch.setenv("PATH", nvidia.install(tmp_path, nvidia.T4))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    launched = plan(*arm, dry_run=False)
    assert "and its GPU has 15 GB; " in finding(launched).message
    assert parts(launched)["weights"] > 4 * 8.95e9  # it has no bf16
    assert "gpu_too_small" not in [warning.code for warning in launched.study.plan.warnings]
    assert "fits its GPU of 80 GB" in finding(plan(*arm, "launcher.gpu_gb=80")).message
    assert "fits a GPU of 40 GB" in finding(plan(*arm, "launcher=slurm")).message
    assert not plan(*arm, "train.device=cpu").memory


def test_arms_that_need_the_same_share_a_finding(plan):
    planned = plan("qwen2_5_3b", 1024, "reward.weights.brevity=0,1", "model.lora.rank=8,256")
    found = [finding for finding in planned.findings if finding.code == "gpu_memory"]
    assert [len(finding.arms) for finding in found] == [2, 2]


def test_a_probe_needs_only_its_evaluation(project, folders):
    words = ["task=toy", "model=qwen3_5_9b", f"model.name='{folders['qwen3_5_9b']}'", "model.lora=null"]
    (needs,) = project.planned(*words, "launcher.gpu_gb=24", dry_run=True, probe=True).memory
    assert list(needs.memory.phases) == ["evaluation"] and 2 * 8.95e9 < needs.memory.bytes < 24 * GB


def test_check_gives_every_figure_as_json(plan):
    planned = plan("qwen3_5_9b", 8192, "launcher.gpu_gb=24")
    shown = json.loads(json.dumps(checkup.document(checkup.Checkup(planned, {}, planned.findings, None))))
    (memory,) = shown["memory"].values()
    assert (memory["fits"], memory["available"], memory["episode_tokens"]) == (False, 24 * GB, 8192)
    assert memory["bytes"] == sum(memory["phases"]["loss"].values())
    assert "model.load_in_4bit=true" in memory["advice"][0]["overrides"]


def test_a_check_that_cannot_sample_still_gives_the_advice(plan, monkeypatch):
    def out_of_memory(*_):
        raise CheckFailed("CUDA out of memory")

    monkeypatch.setattr(checkup, "gather", out_of_memory)
    with pytest.raises(CheckFailed, match=r"out of memory\nwarning: a run needs .* model.load_in_4bit=true"):
        checkup.check(plan("qwen3_5_9b", 1024, "launcher.gpu_gb=16"), display=None)


def test_nothing_is_said_of_a_model_from_scratch(project):
    assert not project.planned(*TOY, "launcher.gpu_gb=0.1", dry_run=True).memory


@pytest.mark.slow
def test_a_dry_run_shows_it_and_imports_no_torch(project, folders):
    words = ["task=toy", "model=qwen3_5_9b", f"model.name='{folders['qwen3_5_9b']}'", "launcher.gpu_gb=16"]
    shown = project.run(*words, "--dry_run", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "warning: a run needs about" in shown.stdout
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "ablate.planning.memory.advice" in imported and not imported & {"torch", "numpy"}
