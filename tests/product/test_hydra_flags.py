"""Each flag of Hydra's does what it does there, or names ablate's way."""

import pytest
import yaml
from hydra._internal.utils import get_args_parser

from ablate.cli.main import main
from tests.project import TOY

OWN = {"-h", "--help", "--version", "-m", "--multirun", "-c", "--cfg", "--resolve", "-p", "--package"}
OTHERS = sorted(set(get_args_parser()._option_string_actions) - OWN)


@pytest.fixture
def command(project, monkeypatch, capsys):
    monkeypatch.chdir(project.path)

    def run(*words, status=0):
        assert main(words) == status
        assert not project.root.exists()
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_cfg_prints_the_composed_config(command):
    words = (*TOY, "train.max_steps=7", "train.save_steps=${train.max_steps}", "seed=5", "--cfg", "job")
    config = yaml.safe_load(command(*words))
    assert (config["train"]["save_steps"], config["seeds"]) == ("${train.max_steps}", [5])
    assert yaml.safe_load(command(*words, "--resolve"))["train"]["save_steps"] == 7
    assert command(*words, "-p", "train.max_steps") == "7\n"
    assert "train" in command(*words, "-p", "trian", status=2)


def test_cfg_prints_each_arm_of_a_sweep(command):
    printed = command("-m", *TOY, "eval.limit=2,3", "-c", "job", "--package", "eval")
    assert [part["limit"] for part in yaml.safe_load_all(printed)] == [2, 3]
    assert "# eval.limit=3\n" in printed


def test_cfg_shows_no_key(command, monkeypatch):
    key = "sk-" + "a1B2c3D4" * 5
    monkeypatch.setenv("JUDGE_API_KEY", key)
    for words in ([f"+token={key}"], ["+token=${oc.env:JUDGE_API_KEY}", "--resolve"]):
        refusal = command(*TOY, *words, "--cfg", "job", status=2)
        assert "token holds" in refusal and key not in refusal


@pytest.mark.parametrize("flag", OTHERS)
def test_any_other_flag_gets_one_line_with_a_pointer(command, flag):
    for words in ([flag, "x", *TOY], ["check", *TOY, f"{flag}=x"]):
        (line,) = command(*words, status=2).splitlines()
        assert line.startswith(f"error: {flag} is a Hydra flag")


@pytest.mark.parametrize("words", [("--resolve",), ("--cfg", "hydra"), ("check", "--cfg", "job")])
def test_a_flag_that_lacks_its_use_starts_nothing(command, words):
    assert "--cfg job" in command(*words, *TOY, status=2)
