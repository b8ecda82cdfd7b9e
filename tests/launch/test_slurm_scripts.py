"""What is asked of SLURM, which a dry run shows on a machine without it."""

from pathlib import Path

import pytest

from ablate.launch.backends.slurm.commands import Refusal, says_full, seconds_in
from ablate.launch.backends.slurm.reasons import explain
from ablate.launch.backends.slurm.scripts import options_of, overruled_gpus, script
from ablate.launch.backends.slurm.site import Share, Site
from ablate.planning.launchers import compose_launcher
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from tests.project import TOY


def test_a_dry_run_writes_the_scripts(project):
    profile = """
        extends: slurm
        partition: gpu
        account: lab
        qos: long
        constraint: a100
        timeout_min: 360
        mem_gb: 64
        gpus_per_run: 2
        nodes: 2
        slots: 6
        max_array_size: 5
        setup: [module load cuda]
        sbatch: {mail-type: FAIL, exclusive: true}
        cpu_sbatch: {partition: cpu}
    """
    project.write("launchers/site.yaml", profile)
    project.run("-m", *TOY, "launcher=site", "train.prompts_per_step=4", "seed=range(7)", "--dry_run")
    scripts = {path.stem: path.read_text() for path in (project.root / "study" / "sbatch").iterdir()}
    assert sorted(scripts) == ["1_warm_start", "2_train", "3_train", "4_evaluate", "5_evaluate", "6_collect"]
    options = [
        "partition=gpu",
        "account=lab",
        "qos=long",
        "constraint=a100",
        "time=360",
        "mem=65536M",
        "nodes=2",
    ]
    options += [
        "gpus-per-node=2",
        "array=0-4%5",
        "mail-type=FAIL",
        "exclusive",
        "dependency=afterany:1_warm_start",
    ]
    assert {f"#SBATCH --{option}" for option in options} <= set(scripts["2_train"].splitlines())
    assert "\nmodule load cuda\n" in scripts["2_train"]
    assert "--gpus-per-node=1" in scripts["4_evaluate"] and "--nodes=2" not in scripts["4_evaluate"]
    assert (
        "--partition=cpu" in scripts["6_collect"]
        and "gpu" not in scripts["6_collect"].partition("# setup")[0]
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"partition": "gpu\necho hello"},
        {"sbatch": {"comment": "a\rb"}},
        {"cpu_sbatch": {"comment\necho": "b"}},
    ],
    ids=str,
)
def test_no_value_becomes_a_line_of_the_script(tmp_path, setting):
    with pytest.raises(UserError, match=f"launcher.{next(iter(setting))}") as refusal:
        compose_launcher([], tmp_path, {"kind": "slurm"} | setting)
    assert len(str(refusal.value).splitlines()) == 1


def test_a_warning_signal_that_cannot_be_caught_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "KILL")
    with pytest.raises(UserError, match="SUBMITIT_PREEMPT_SIGNAL=KILL"):
        compose_launcher([], tmp_path, {"kind": "slurm"})


def asked(stage, site=None, **profile):
    options = options_of(LauncherConfig(kind="slurm", **profile), site or Site(), stage)
    return {
        name: value for name, value in options.items() if name not in ("time", "nodes", "ntasks-per-node")
    }


@pytest.mark.parametrize(
    ("given", "for_training", "for_evaluating"),
    [
        ({"gres": "gpu:a100:8"}, {"gres": "gpu:a100:4"}, {"gres": "gpu:a100:1"}),
        ({"gres": "gpu"}, {"gres": "gpu:4"}, {"gres": "gpu:1"}),
        ({"gres": "lscratch:50,gpu:1g.10gb:1"}, {"gres": "gpu:1g.10gb:4,lscratch:50"}, None),
        ({"gres": "lscratch:50"}, {"gres": "lscratch:50", "gpus-per-node": "4"}, None),
        ({"gpus": "h100:1"}, {"gpus": "h100:8"}, {"gpus": "h100:1"}),
        ({"gpus_per_task": 1}, {"gpus-per-task": "4"}, {"gpus-per-task": "1"}),
        ({"gres": "shard:2"}, {"gres": "shard:2"}, {"gres": "shard:2"}),
    ],
    ids=str,
)
def test_the_profile_names_the_kind_of_gpu_and_each_stage_gets_its_own_number(
    given, for_training, for_evaluating
):
    profile = {"gpus_per_run": 4, "nodes": 2, "sbatch": given}
    assert asked("train", **profile) == for_training
    assert for_evaluating in (None, asked("evaluate", **profile))
    assert asked("collect", **profile) == {"mem": "4G", "cpus-per-task": 1}


def test_another_number_of_gpus_is_named():
    def note(gres):
        return overruled_gpus(LauncherConfig(kind="slurm", gpus_per_run=2, sbatch={"gres": gres}), Site())

    assert note("gpu:a100:2") is None
    assert "launcher.gpus_per_run=2 how many" in note("gpu:a100:8")


def test_cores_and_memory_follow_the_gpus_unless_the_profile_names_them():
    site = Site(share=Share(cores=6, megabytes=1000))
    assert asked("train", site, gpus_per_run=8) == {"gpus-per-node": "8", "cpus-per-task": 48, "mem": "8000M"}
    assert asked("evaluate", site, gpus_per_run=8) == {
        "gpus-per-node": "1",
        "cpus-per-task": 6,
        "mem": "1000M",
    }
    own = {"cpus_per_gpu": 2, "mem_per_cpu": "2G"}
    assert asked("train", site, mem_gb=1, sbatch=own).keys() == {
        "gpus-per-node",
        "cpus-per-gpu",
        "mem-per-cpu",
    }
    assert asked("train", mem_gb=1, sbatch={"mem-bind": "local"})["mem"] == "1024M"


def test_the_profile_beats_the_sites_variables_which_fill_in_the_rest(monkeypatch):
    for name, value in {"PARTITION": "a", "ACCOUNT": "lab", "MEM_PER_CPU": "1G", "GRES": "gpu:t4:2"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    profile = {"partition": "b", "mem_gb": 2, "qos": "gpu", "cpu_sbatch": {"qos": None}}
    shared = {"partition": "b", "account": "lab"}
    assert asked("train", Site.unasked(), **profile) == shared | {
        "mem": "2048M",
        "gres": "gpu:t4:1",
        "qos": "gpu",
    }
    assert asked("collect", Site.unasked(), **profile) == shared | {"mem": "4G", "cpus-per-task": 1}


def test_no_wckey_is_sent_unless_the_profile_has_one():
    def text(**sbatch):
        return script(
            LauncherConfig(kind="slurm", sbatch=sbatch), Site(), "s", "train", [], [], Path("logs"), 1
        )

    assert "wckey" not in text() and "#SBATCH --wckey=mine" in text(wckey="mine")


def test_hydras_keys_for_a_container_work(project):
    keys = (
        "hydra.launcher.python=/opt/bin/python",
        "hydra.launcher.srun_args=['--container-image=a b.sqsh']",
    )
    project.run(*TOY, "hydra/launcher=submitit_slurm", *keys, "--dry_run")
    text = (project.root / "study/sbatch/2_train.sh").read_text()
    assert "ablate=('--container-image=a b.sqsh' /opt/bin/python)" in text


@pytest.mark.parametrize("option", ["wait", "test-only", "quiet"])
def test_an_option_that_hides_the_jobs_id_is_refused(tmp_path, option):
    with pytest.raises(UserError, match="printing the job's id"):
        compose_launcher([], tmp_path, {"kind": "slurm", "sbatch": {option: True}})


def test_slurms_durations():
    spelled = {
        "90": 5400,
        "4:57": 297,
        "3:20:00": 12000,
        "1-12": 129600,
        "2-00:00:30": 172830,
        "infinite": None,
    }
    assert {text: seconds_in(text) for text in spelled} == spelled


@pytest.mark.parametrize(
    ("cause", "is_full"), [("QOSMaxSubmitJobPerUserLimit ", True), ("", True), ("QOSMinGRES ", False)]
)
def test_a_refusal_under_a_policy_is_a_full_queue_unless_it_has_another_cause(cause, is_full):
    policy = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    assert says_full(Refusal(f"sbatch failed: {cause}Batch job submission failed: {policy}")) == is_full


@pytest.mark.parametrize(
    ("reason", "advice"),
    [
        ("QOSMaxWallDurationPerJobLimit", "a lower launcher.timeout_min"),
        ("QOSMaxGRESPerJob", "launcher.gpus_per_run"),
        ("QOSMaxGRESPerUser", "starts as other jobs end"),
        ("AssocGrpCPUMinutesLimit", "hours are used up"),
        ("launch failed requeued held", "scontrol release"),
        ("ReqNodeNotAvail, Reserved for maintenance", "down or reserved"),
        ("Licenses", "scontrol show job"),
    ],
)
def test_a_reason_comes_with_what_to_change(reason, advice):
    assert explain(reason).startswith(f"{reason}: ") and advice in explain(reason)
