"""YAML in `conf/`, sweep files and launcher profiles, and reward JSON."""

import pytest

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change
from ablate.planning.launchers import compose_launcher
from ablate.planning.sweep import Request, expand
from ablate.spec.errors import UserError
from ablate.spec.reader import read_yaml

CONF = """# @package _global_
reward:
  normalize: true
  weights: {format: 0.5}
train:
  learning_rate: 0.00001
"""


def put(folder, name, text, encoding="utf-8"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def arms(folder, *overrides, **flags):
    composer = Composer(folder)
    design = expand(Request(list(overrides), project=folder, **flags), composer)
    return {variant.name: composer.config(variant.changes) for variant in design.variants}


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("mine.yaml", CONF, "utf-8-sig"),
        ("mine.YML", CONF.replace("\n", "\r\n"), "utf-16"),
        ("mine.yaml", f"---\n# My reward\n\n{CONF}", "utf-8"),
        ("mine.yaml", CONF.replace("0.00001", "1e-5").replace("true", "yes").replace("0.5", ".5"), "utf-8"),
    ],
    ids=["a mark", "windows", "lines above the package", "spellings"],
)
def test_hydra_loads_conf_as_people_save_it(tmp_path, name, text, encoding):
    put(tmp_path, f"conf/reward/{name}", text, encoding)
    config = arms(tmp_path, "reward=mine")["mine"]
    assert (config.reward.normalize, config.reward.weights) == (True, {"format": 0.5})
    assert config.train.learning_rate == 1e-5


def test_a_bare_no_is_a_switch_or_a_name_as_the_setting_has_it(tmp_path):
    text = "baseline: no\nprobe: no\narms:\n  no: {reward.normalize: no}\n  0.10: {reward: {normalize: on}}\n"
    put(tmp_path, "sweeps/mine.yaml", text)
    found = arms(tmp_path, "sweep=mine")
    assert {name: config.reward.normalize for name, config in found.items()} == {"no": False, "0.10": True}
    assert found["no"].baseline == "no"


def test_a_bare_no_that_could_be_either_is_refused_with_its_line(tmp_path):
    put(tmp_path, "conf/advantage/mine.yaml", "function: f.py:f\nargs:\n  language: no\n")
    with pytest.raises(
        UserError, match=r'mine\.yaml:3: a bare no could be a Boolean or text; write false, or "no"'
    ):
        arms(tmp_path, "advantage=mine")


def test_a_profile_keeps_what_yaml_1_1_would_turn_into_other_numbers(tmp_path):
    text = "extends: slurm\naccount: 0123\npartition: 1.10\ntimeout_min: 010\nsbatch: {begin: 16:30:00}\n"
    put(tmp_path, "launchers/mine.yaml", text)
    launcher = compose_launcher([Change("launcher", "mine")], tmp_path)
    assert (launcher.account, launcher.partition, launcher.timeout_min) == ("0123", "1.10", 10)
    assert launcher.sbatch == {"begin": "16:30:00"}


def test_reward_json_from_windows(tmp_path):
    path = put(tmp_path, "mine.json", '{"format": "1",\r\n "outcome": 5E-1}', "utf-16")
    weights = arms(tmp_path, reward_config=path)["mine"].reward.weights
    assert (weights["format"], weights["outcome"]) == (1, 0.5)


def test_anchors_and_merges(tmp_path):
    path = put(tmp_path, "a.yaml", "a: &base {x: 1, y: [2]}\nb:\n  y: ~\n  <<: *base\n")
    assert read_yaml(path) == {"a": {"x": 1, "y": [2]}, "b": {"x": 1, "y": None}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", ":3: the key a appears twice"),
        ("a:\n\tb: 2\n", ":2: invalid YAML: a tab in the indentation"),
        ("a:\xa01\n", ":1: a no-break space"),
        ("x: 1\na:\xa01\nb: 2\n", ":2: invalid YAML: a no-break space"),
        ("a: “gpu”\n", ":1: typographic quotes"),
        ("a: 1\n---\na: 2\n", ":2: a second document"),
        ("a: &a [*a]\n", ":1: *a names no anchor"),
        ("a: [1\n", "invalid YAML"),
        ("- a\n", "expected `key: value` lines"),
    ],
)
def test_a_slip_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError) as error:
        read_yaml(put(tmp_path, "a.yaml", text))
    assert message in str(error.value)


def test_an_empty_sweep_or_profile_does_not_run_the_default_in_its_name(tmp_path):
    put(tmp_path, "sweeps/mine.yaml", "")
    put(tmp_path, "launchers/site.yaml", "# to do\n")
    with pytest.raises(UserError, match=r"mine\.yaml holds no settings"):
        arms(tmp_path, "sweep=mine")
    with pytest.raises(UserError, match=r"site\.yaml holds no settings"):
        compose_launcher([Change("launcher", "site")], tmp_path)
