import gzip
import os
import re
import signal
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change
from ablate.report.export import Anonymizer
from ablate.spec.errors import UserError
from ablate.spec.secrets import parts_to_hide, require_no_keys
from ablate.store.logs import MaskedLog
from ablate.store.masker import Mask
from tests.project import TOY, wait_until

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
            "example": "Send {'api_key': 'your_key_goes_here'} as a Bearer authentication to /v1?key=name.",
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


RANDOM = "Zx81kQp04LmN7vB2cD9eF3gH"


@pytest.mark.parametrize(
    "form",
    [
        "{'api_key': '%s'}",
        '{"Authorization": "Bearer %s"}',
        "Authorization: Basic %s",
        "curl -H 'x-api-key: %s'",
        "api_key = '%s'",
        "403 for https://judge.example/v1?alt=json&key=%s",
        "https://%s@git.example/x",
        "redis://:%s@cache.example",
        "wandb login %s",
        "gsk_%s0123456789",
    ],
)
def test_a_key_in_a_header_or_url_is_masked_and_refused(form):
    text, mask = (form % RANDOM).encode(), Mask([])
    written = b"".join(mask.feed(text[at : at + 5]) for at in range(0, len(text), 5)) + mask.close()
    assert (RANDOM[:4].encode() in written, len(written)) == (False, len(text))
    with pytest.raises(UserError, match="holds a key or a password"):
        require_no_keys({"note": form % RANDOM})


@pytest.mark.parametrize("name", ["auth", "credentials", "api_keys", "passwd"])
def test_a_key_is_refused_under_other_common_names(name):
    with pytest.raises(UserError, match="holds a key or a password"):
        require_no_keys({"args": {name: RANDOM}})


def test_a_key_within_a_variable_is_hidden_when_it_stands_alone(monkeypatch):
    monkeypatch.setenv("JUDGE_URL", f"https://judge.example/v1?key={RANDOM}")
    monkeypatch.setenv("PGPASSWORD", "correcthorse")
    assert Anonymizer([])(f"bad {RANDOM} or correcthorse") == "bad (hidden) or (hidden)"


def test_an_export_hides_what_a_config_may_not_hold_and_nothing_else(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "correcthorse")
    harmless = {"secret": "apple", "answer_token": "<answer>"}
    assert Anonymizer([])(harmless) == harmless
    assert Anonymizer([])({"error": "no correcthorse"}) == {"error": "no (hidden)"}


def test_an_export_hides_a_key_of_the_environment_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", KEY)
    assert Anonymizer([])({"error": f"401 for {KEY}"}) == {"error": "401 for (hidden)"}


@given(st.lists(st.integers(0, 130), max_size=8))
@examples(derandomize=True, max_examples=200, deadline=None)
def test_a_key_is_masked_wherever_the_writes_divide_it(cuts):
    keys = [KEY, "two words\nand liñes"]
    secret = [KEY.encode(), keys[1].encode(), b"hf_" + b"a1" * 17, b"abc123"]
    form = b"\xff %s\r(%s) %s Authorization: Bearer %s made"
    text, mask = form % tuple(secret) + b".", Mask(keys)
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)])]
    written = b"".join(map(mask.feed, pieces)) + mask.close()
    assert written == form % tuple(b"*" * len(part) for part in secret) + b"."


def test_a_log_is_whole_once_it_is_flushed_and_only_a_team_shares_it(tmp_path, monkeypatch):
    for name, value in list(os.environ.items()):
        if parts_to_hide(name, value):  # a last letter that may begin one of the machine's keys is held back
            monkeypatch.delenv(name)
    monkeypatch.setenv("DATABASE", "postgres://me:correcthorse@db/x")
    for folder_mode, log_mode in [(0o755, 0o600), (0o775, 0o660)]:
        tmp_path.chmod(folder_mode)
        with MaskedLog.open(tmp_path / "a.log", append=False) as log:
            os.write(log.pipe, b"x" * 300_000 + b" correcthorse, no newline")
            log.flush()
            written = (tmp_path / "a.log").read_bytes()
            assert (written.count(b"x"), written.lstrip(b"x")) == (300_000, b" ************, no newline")
        assert (tmp_path / "a.log").stat().st_mode & 0o777 == log_mode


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


LOUD = """
import ctypes, os, subprocess, time

def loud(completions, **kwargs):
    key = os.environ["MY_LLM"]
    os.environ["LOADED_API_KEY"] = loaded = "from a " + "dotenv file"
    print("python", key, loaded)
    subprocess.run("echo child $MY_LLM >&2", shell=True)
    ctypes.CDLL(None).dprintf(1, b"c %s\\n", key.encode())
    os.write(1, b"last " + key[:12].encode())
    with open("pid", "w") as pid:
        print(os.getpid(), file=pid)
    time.sleep(600)
"""
LOUD_SERVICE = """
import http.server, os, sys
print("service", os.environ["MY_LLM"], flush=True)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler).serve_forever()
"""


@pytest.mark.slow
def test_no_log_holds_a_key_while_the_job_runs_or_after_a_kill(project):
    key, stars = "Zq81mXv0Tb47LcWn25Hd9", "*" * 21
    project.add_rewards(LOUD)
    project.write("serve.py", LOUD_SERVICE)
    service = "launcher.services.loud={command:'{python} serve.py {port}',health:/}"
    launched = project.start(*TOY, service, "launcher.slots=1", "launcher.retries=0", env={"MY_LLM": key})
    noted = project.path / "pid"
    wait_until(lambda: launched.poll() is not None or (noted.exists() and noted.read_text()))
    assert launched.poll() is None, launched.communicate()
    wait_until(lambda: "last " in "".join(project.logs()))
    expected = [f"python {stars} {'*' * 18}\n", *(f"{who} {stars}\n" for who in ("child", "c", "service"))]
    assert [line for line in expected if line not in "".join(project.logs())] == []

    launched.kill()
    os.kill(int(noted.read_text()), signal.SIGKILL)
    wait_until(lambda: not project.processes())
    # The supervisor may note the death before the masker has let go of the last word.
    assert re.search(r"last (Attempt 1 ended.*\n)?\*{12}", "".join(project.logs()))
    assert key[:12] not in "".join(project.logs())
    assert {log.stat().st_mode & 0o007 for log in project._log_files()} == {0}
