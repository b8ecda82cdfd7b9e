import gzip

import pytest

from ablate.report.anonymize import Anonymizer
from ablate.spec.errors import UserError
from ablate.spec.secrets import require_no_keys
from ablate.study.compose import Composer
from ablate.study.overrides import Change
from tests.project import TOY

KEY = "made-up-0123456789"


def files_with_key(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [
        path
        for path in files
        if KEY.encode() in (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
    ]


@pytest.mark.parametrize(
    "words",
    [
        [f"task.components.correct.args.api_key={KEY}"],
        [f"task.components.correct.args={{api_key:{KEY}}}"],
        [f"train.trl.hub_token={KEY}", "train.trl.hub_token=null"],
        ["+note=${oc.env:JUDGE_TOKEN}"],
        [f"+note=https://me:{KEY}@judge.example"],
        [f"train.command=python train.py --token {KEY}"],
        ["launcher=theirs"],
    ],
    ids=lambda words: words[0].partition("=")[0],
)
def test_a_key_in_a_setting_is_refused_unseen(project, monkeypatch, command, words):
    if "oc.env" in words[0]:
        monkeypatch.setenv("JUDGE_TOKEN", KEY)
    monkeypatch.chdir(project.path)
    project.write("launchers/theirs.yaml", f"extends: slurm\nsetup: [export HF_TOKEN={KEY}]")
    error = command(*TOY, *words, "--dry_run", status=2)
    assert "configs are saved" in error
    assert KEY not in error
    assert not files_with_key(project.root)


def test_what_only_sounds_like_a_key_passes(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    require_no_keys(
        {
            "task": {"secret": "apple", "answer_token": "<answer>", "api_key": "EMPTY", "note": "not-needed"},
            "setup": ["export HF_TOKEN=$(cat ~/.token)", "export WANDB_API_KEY=$MINE"],
            "server": {"api_key_env": "JUDGE_API_KEY"},
            "command": "serve --max-tokens 12345678 --tokenizer models/mine-2 --eos-token END",
            "local": ["export OPENAI_API_KEY=not-needed", "serve --api-key EMPTY"],
            "prompt": "Call login(password=user_password) with api_key=YOUR_API_KEY.",
            "model": "org/sk-learn-qwen2-5-7b-instruct-finetuned-v2",
        }
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"setup": [f"export MY_TOKEN={KEY}"]},
        {"setup": ["export AWS_SECRET='correct/horse'"]},
        {"setup": ["export HF_TOKEN=${HF_TOKEN:-hf_" + "a" * 34 + "}"]},
        {"setup": ["export OPENAI_API_KEY=${OPENAI_API_KEY:-sk-" + "a" * 34 + "}"]},
        {"api_key": "hunter2"},
        {"client_secret": "correcthorse"},
        {"url": "https://judge.example/?api_key=correcthorsebatterystaple"},
        {"password": "correcthorse"},
        {"password": 12345678901},
    ],
    ids=str,
)
def test_a_key_need_not_look_random(settings):
    with pytest.raises(UserError, match="holds a key or a password"):
        require_no_keys(settings)


def test_an_export_hides_what_a_config_may_not_hold_and_nothing_else(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "correcthorse")
    harmless = {"secret": "apple", "answer_token": "<answer>"}
    assert Anonymizer([])(harmless) == harmless
    assert Anonymizer([])({"error": "no correcthorse"}) == {"error": "no (hidden)"}


def test_an_export_hides_a_key_of_the_environment_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", KEY)
    assert Anonymizer([])({"error": f"401 for {KEY}"}) == {"error": "401 for (hidden)"}


def test_no_shipped_model_trusts_remote_code(tmp_path):
    composer = Composer(tmp_path)
    for option in composer.groups["model"]:
        assert composer.settings([Change("model", option)])["model"]["trust_remote_code"] is False


@pytest.mark.slow
def test_a_key_that_a_reward_prints_and_raises_is_in_no_file(project):
    project.add_rewards(
        """
        import os

        def judge(completions, **kwargs):
            os.system("echo a child says $JUDGE_TOKEN")
            raise RuntimeError(f"401 for {os.environ['JUDGE_TOKEN']}")
        """
    )
    ended = project.run(*TOY, "seed=1", "launcher.slots=1", status=1, env={"JUDGE_TOKEN": KEY})
    assert "401 for" in ended.stdout + ended.stderr
    assert KEY not in ended.stdout + ended.stderr
    assert f"a child says {'*' * len(KEY)}" in project.run("logs", "study").stdout
    assert not files_with_key(project.root)
