"""`train.trl.model_init_kwargs`, in each stage."""

import json
from contextlib import chdir

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from ablate.launch.execution import Execution
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.scheduling.graph import graph_of
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.trainers.model_setup import load_trainable
from ablate.trainers.trl.reference import load_reference_model
from tests.jobs import execute
from tests.project import TOY, weights
from tests.tiny_models import checked, save_model, save_preset_model
from tests.trainers.short_runs import EVERY_STAGE, SHORT, WARM_START, assert_resumes_exactly, noisy_rewards

KEY = "train.trl.model_init_kwargs"
CPU = Machine("cpu", "fp32", frozenset())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def policy_with(folder, kwargs, **train):
    train |= {"trl": {"model_init_kwargs": kwargs}}
    return Policy.given(Config(task={"_target_": "none"}, model={"name": str(folder)}, train=train))


def in_each_role(policy):
    trained = load_trainable(policy.config, policy, CPU)
    return trained, load_reference_model(policy), policy.load_for_generation(CPU)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_run_with_weights_in_bf16(project, monkeypatch, llama, key):
    noisy_rewards(project)
    words = (*SHORT, f"model={llama}", f"{KEY}={{{key}:bfloat16}}", "train.trl.beta=0.1")
    study = assert_resumes_exactly(project, monkeypatch, *words)
    (folder,) = execute(study, EVERY_STAGE)
    assert {tensor.dtype for tensor in safetensors.torch.load(weights(folder)).values()} == {torch.bfloat16}
    assert folder.read_metrics()[0]["kl"] == 0


@pytest.mark.parametrize("kwargs", [{"dtype": "auto"}, {"torch_dtype": "bfloat16"}, '{"dtype": "bfloat16"}'])
def test_the_dtype_holds_in_each_role(tmp_path, kwargs):
    policy = policy_with(save_preset_model(tmp_path, "qwen3_5_0_8b"), kwargs)
    assert [model.dtype for model in in_each_role(policy)] == [torch.bfloat16] * 3


def test_generation_keeps_a_precision_of_16_bits(llama):
    policy = policy_with(llama, {"dtype": "float32"})
    assert policy.load_for_generation(Machine("cpu", "bf16", frozenset())).dtype == torch.bfloat16


@pytest.mark.parametrize("kwargs", [{"rms_norm_eps": 0.5}, {"text_config": {"rms_norm_eps": 0.5}}])
def test_a_field_of_the_config_holds_in_each_role_and_on_a_server(tmp_path, kwargs):
    folder, ids = save_preset_model(tmp_path / "model", "qwen3_5_9b"), torch.tensor([[5, 6, 7]])
    policy = policy_with(folder, kwargs)
    served = AutoModelForCausalLM.from_pretrained(policy.whole_model(tmp_path / "served"))
    plain, expected = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, text_config=fields)(ids).logits
        for fields in ({}, {"rms_norm_eps": 0.5})
    )
    assert not torch.allclose(plain, expected, atol=0.1)
    for model in (*in_each_role(policy), served):
        torch.testing.assert_close(model(ids).logits, expected)
    assert policy.variant(CPU) != policy_with(folder, {}).variant(CPU)


def test_the_context_follows(llama):
    assert policy_with(llama, {"max_position_embeddings": 999}).load_codec().context == 999


@pytest.mark.parametrize(("asked", "generating"), [("eager", "eager"), ("flex_attention", "sdpa")])
def test_only_eager_attention_applies_beyond_grpo(llama, asked, generating):
    models = in_each_role(policy_with(llama, {"attn_implementation": asked}))
    assert [model.config._attn_implementation for model in models] == [asked, asked, generating]


def test_no_kernels_are_fetched_unless_they_are_asked_for(llama):
    assert not any(model.use_kernels for model in in_each_role(policy_with(llama, {})))


@pytest.mark.parametrize("scratch", [False, True])
def test_arms_that_change_the_model_have_warm_starts_of_their_own(project, llama, scratch):
    model = TOY[1] if scratch else f"model={llama}"
    study = project.plan(*SHORT, model, *WARM_START, f"+{KEY}.rms_norm_eps=1e-6,0.5")
    execute(study, ["warm_start"])
    starts = [study.store.start(run.start) for run in study.plan.runs]
    assert [json.loads((s.final / "config.json").read_text())["rms_norm_eps"] for s in starts] == [1e-6, 0.5]
    assert weights(starts[0]) != weights(starts[1])


@pytest.mark.parametrize(
    ("kwargs", "shared"),
    [
        ("{rms_norm_eps:0.5}", False),
        ("{dtype:bfloat16}", False),
        ("{attn_implementation:eager}", False),
        ("{attn_implementation:flash_attention_2,use_cache:false,attention_dropout:0.1,dtype:float32}", True),
    ],
)
def test_the_start_policys_scores_are_shared_unless_it_is_another_model(project, llama, kwargs, shared):
    studies = (project.plan(*SHORT, f"model={llama}", *words) for words in ([], [f"{KEY}={kwargs}"]))
    plain, changed = (study.plan.runs[0].start_cells[0].id for study in studies)
    assert (plain == changed) == shared


def test_runs_that_ignored_torch_dtype_get_new_ids(llama):
    assert checked(llama, train={"trl": {"model_init_kwargs": {"torch_dtype": "float32"}}}) == ["torch_dtype"]
    assert checked(llama, train={"trl": {"model_init_kwargs": {"dtype": "float32"}}}) == []


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ("{dtype:bf16}", "dtype=bf16: choose from bfloat16"),
        ("{dtype:[a]}", "choose from bfloat16"),
        ("{dtype:float32,torch_dtype:bfloat16}", "contradicts torch_dtype"),
        ("{dtype:float16}", "cannot be trained in full"),
        ("{dtyp:float32}", "dtyp is not a field of this model's config; did you mean dtype"),
        ("{rms_norm_eps:small}", "rms_norm_eps=small: "),
        ("{hidden_act:absent}", r"\(hidden_act\): no model can be built"),
        ("{intermediate_size:8}", "of another shape"),
        ("{attn_implementation:sdap}", "did you mean sdpa"),
        ("{use_kernels:3}", "expected true or false"),
        ("{device_map:auto}", "ablate chooses the model's device"),
        ("{quantization_config:{load_in_4bit:true}}", "set model.load_in_4bit=true"),
        ("{revision:main}", "set model.revision"),
        ("bfloat16", KEY),
    ],
)
def test_a_mistake_is_refused_at_planning(project, llama, kwargs, message):
    with pytest.raises(UserError, match=message):
        project.plan(*SHORT, f"model={llama}", f"{KEY}={kwargs}")


def test_a_script_reads_the_setting_as_it_likes(llama):
    policy = policy_with(llama, {"device_map": "auto", "rms_norm_eps": 0.5}, command="python own.py")
    assert policy.load_for_generation(CPU).config.rms_norm_eps == 1e-6


def test_one_server_does_not_stand_for_two_start_policies(project, llama):
    study = project.plan(*TOY, f"model={llama}", "train.trl.model_init_kwargs.rms_norm_eps=0.1,0.5")
    (job,) = (job for job in graph_of(study).values() if job.stage == "evaluate" and not job.step)
    launcher = LauncherConfig(services={"policy": {"command": "serve {model} {port}"}})
    with chdir(project.path), pytest.raises(UserError, match="holds one start policy for all of them"):
        Execution(job, launcher).services({"policy": ""}).__enter__()
