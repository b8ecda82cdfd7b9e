"""Sweeps, composed by ablate and by plain Hydra."""

import json
import random
import shutil
from datetime import datetime

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from ablate.planning import folders
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.interpolation import resolved
from ablate.planning.hydra.overrides import Change, parse
from ablate.planning.sweep import Request, expand
from ablate.spec.errors import UserError
from ablate.spec.schema import flatten
from tests.project import TOY

SECTIONS = {"reward": ["uniform", "a", "b"], "curriculum": ["none", "a"], "train": ["default", "a", "b"]}
TASKS = ["tool_use", "prompts", "mine"]
VALUES = [
    "reward.weights.format=7",
    "reward.weights.format=0.5,2",
    "reward.weights.format=range(1,3)",
    "reward.weights.format=range(0.1,0.3,0.1)",
    "reward.weights.format=sort(3,1)",
    "reward.weights.format=sort(range(2,0,-1))",
    "reward.weights.format=float(choice(1,2))",
    "reward.weights={format:9}",
    "++reward.weights.outcome=tag(x,choice(1,4))",
    "~reward.weights.format",
    "++train.trl.beta=1e-2",
    "++train.trl={epsilon:0.3}",
    "++train.learning_rate=${own.rate}",
    "own.rate=0.25",
    "own.items=[1,[2,a]],[]",
    "own.items.0=x",
    "own.text='a,b'",
    "own.text=str(true_1),int('2'),null",
    "own.text=a\\,b",
    "own.text=${own.rate}/${.rate}",
    "own.text=${oc.select:own.absent,fallback}",
    "own={rate:3}",
    "+own.new.deep=true",
    "+own.rate=1",
    "++own.text.part=1",
    "own.absent=1",
    "~own.text",
    "~own.text=other",
]


def write_yaml(path, content, package=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text((f"# @package {package}\n" if package else "") + yaml.safe_dump(content, sort_keys=False))


def generate_conf(conf, rng):
    """Write options that set the same few keys, so that the order of their merging shows."""

    def number():
        return rng.randint(1, 99)

    for option in ("uniform", "baseline", "a", "b"):
        write_yaml(conf / f"reward/{option}.yaml", {"weights": {"format": number(), option: number()}})
    write_yaml(conf / "curriculum/a.yaml", {"steps": number()})
    write_yaml(conf / "train/a.yaml", {"trl": {"beta": number()}})
    recipe = {"defaults": [{"override /reward": "b"}], "train": {"threads": number()}}
    write_yaml(conf / "train/b.yaml", recipe, "_global_")
    presets = {"reward": rng.choice("ab"), "curriculum": "a"}
    write_yaml(conf / "task/mine.yaml", {"defaults": ["prompts", "_self_"], "presets": presets})
    own = {"rate": 0.5, "text": "plain", "items": [1, 2]}
    model = {"name": "some/model", "follows_instructions": False}
    write_yaml(conf / "model/tiny.yaml", {"own": own, "model": model}, "_global_")
    for option in "ab":
        write_yaml(conf / f"extra/{option}.yaml", {"rate": number(), option: 1}, rng.choice(["own", None]))
        write_yaml(conf / f"extra/inner/{option}.yaml", {"rate": number()}, "own")
    for option in ("a", "b", "paper/c"):
        groups = SECTIONS | {"task": TASKS}
        chosen = rng.sample(sorted(groups), rng.randint(1, 3))
        defaults = [{f"override /{group}": rng.choice(groups[group])} for group in chosen]
        if rng.random() < 0.4:
            defaults = [*rng.sample([{"/extra@own": "b"}, "_self_"], 2), *defaults]
        content = {"defaults": defaults, "own": {"rate": number()}, "reward": {"weights": {"own": number()}}}
        write_yaml(conf / f"experiment/{option}.yaml", content, "_global_")


def generate_overrides(rng):
    choices = [
        [f"+experiment={option}" for option in ("a", "b", "paper/c", "a,b", "glob(*)", "[a,b]")],
        [f"task={option}" for option in (*TASKS, "prompts,mine")],
        ["reward=a", "reward=b,uniform", "reward=[a,b]", "reward=glob([a,b],exclude=a)", "+reward@own.r=a"],
        ["curriculum=a", "~curriculum"],
        ["train=a", "train=b"],
        ["+extra=a", "+extra@own=b", "+extra=[b,a]"],
        ["+extra/inner=a", "+extra/inner=b"],
    ]
    chances = [0.7, *[0.3] * 6]
    picked = [
        rng.choice(some) for some, chance in zip(choices, chances, strict=True) if rng.random() < chance
    ]
    values = {text.partition("=")[0].lstrip("+~"): text for text in rng.sample(VALUES, rng.randint(0, 2))}
    return rng.sample([*picked, *values.values()], len(picked) + len(values))


def by_hydra(conf, overrides):
    """Return each job's config. A task's presets stand for the options in the root's defaults list."""
    root = yaml.safe_load((folders.shipped("conf") / "ablate.yaml").read_text())
    with initialize_config_dir(str(conf), version_base=None):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        (jobs,) = BasicSweeper.split_arguments(parser.parse_overrides(overrides), None)
        configs = []
        for job in jobs:
            groups = [text for text in job if "." not in text.partition("=")[0].partition("@")[0]]
            groups = [text for text in groups if not text.startswith("own")]
            presets = compose("ablate", groups).task.get("presets", {})
            defaults = [
                entry if entry == "_self_" else {g: presets.get(g, option) for g, option in entry.items()}
                for entry in root["defaults"]
            ]
            write_yaml(conf / "preset.yaml", {"defaults": defaults})
            configs.append(OmegaConf.to_container(compose("preset", job), resolve=True))
        return configs


def by_ablate(composer, overrides):
    design = expand(Request(overrides, multirun=True, project=composer.project), composer)
    settings = [composer.settings(variant.changes) for variant in design.variants]
    return [resolved(tree, composer.project, datetime.now().astimezone()) for tree in settings]


def without_schema_defaults(ours, theirs):
    """ablate adds the schema's other keys. Below these keys it adds none, so nothing may be left over."""
    closed = ("own.", "extra.", "reward.weights.", "train.trl.")
    return {key: value for key, value in flatten(ours).items() if key in theirs or key.startswith(closed)}


@pytest.mark.parametrize("seed", range(3))
def test_generated_sweeps_compose_as_in_hydra(tmp_path, seed):
    rng = random.Random(seed)
    generate_conf(tmp_path / "project/conf", rng)
    shutil.copytree(folders.shipped("conf"), tmp_path / "plain")
    shutil.copytree(tmp_path / "project/conf", tmp_path / "plain", dirs_exist_ok=True)
    composer, compared = Composer(tmp_path / "project"), 0
    for _ in range(10):
        overrides = generate_overrides(rng)
        try:
            expected = [flatten(config) for config in by_hydra(tmp_path / "plain", overrides)]
        except HydraException:
            with pytest.raises(UserError):
                by_ablate(composer, overrides)
            continue
        found = by_ablate(composer, overrides)
        assert len(found) == len(expected), overrides
        for ours, theirs in zip(found, expected, strict=True):
            # As JSON, in which 1, 1.0 and true differ.
            assert json.dumps(without_schema_defaults(ours, theirs), sort_keys=True, indent=0) == json.dumps(
                theirs, sort_keys=True, indent=0
            ), overrides
            compared += 1
    assert compared >= 6


def values(text):
    return [change.value for change in parse(f"key={text}", {}).choices]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sort(range(1.3,0,-0.5))", [0.3, 0.8, 1.3]),
        ("sort(range(0,1.3,0.5),reverse=true)", [1.0, 0.5, 0.0]),
        ("sort(sweep=range(10,0,-3))", [1, 4, 7, 10]),
        ("int(sort(range(10,0,-4)))", [2, 6, 10]),
        ("sort(range(1e-5,0,-3e-6))", [1e-6, 4e-6, 7e-6, 1e-5]),
        ("shuffle(range(0,20))", list(range(20))),
    ],
)
def test_a_sorted_or_shuffled_range_keeps_its_values(text, expected):
    assert values(text) == expected


def test_sorting_any_range_only_orders_it():
    rng = random.Random(0)
    for _ in range(100):
        start, span, step = rng.randint(-20, 20) / 10, rng.randint(1, 30) / 10, rng.randint(1, 9) / 10
        sign, reverse = rng.choice([1, -1]), rng.choice([True, False])
        inner = f"range({start},{start + sign * span:.1f},{sign * step})"
        expected = sorted(values(inner), reverse=reverse)
        assert values(f"sort({inner},reverse={reverse})") == pytest.approx(expected), inner


def test_a_shuffled_list_is_the_same_in_every_command():
    first, second = (values("shuffle([1,2,3,4,5,6,7,8,9])")[0] for _ in range(2))
    assert first == second != sorted(first) == list(range(1, 10))


def experiment(project, text, name="e"):
    project.write(f"conf/experiment/{name}.yaml", f"# @package _global_\n{text}")


def config_of(project, *overrides):
    composer = Composer(project.path)
    return composer.config([parse(text, composer.groups).choices[0] for text in overrides])


def test_an_experiment_wins_over_the_tasks_presets_and_names_the_arm(project):
    experiment(project, "defaults: [{override /reward: outcome_only}]")
    design = expand(Request(["+experiment=e"]), Composer(project.path))
    assert (design.name, design.variants[0].name) == ("tool_use", "outcome_only")
    assert config_of(project, "+experiment=e").reward.weights["tool"] == 0
    assert config_of(project, "+experiment=e", "reward=tool_focus").reward.weights["tool"] == 5
    assert config_of(project, "task.presets.reward=tool_focus").reward.weights["tool"] == 5


def test_the_task_of_an_experiment_brings_its_own_presets_also_to_a_fork(project):
    experiment(project, "defaults: [{override /task: search_qa}]")
    assert config_of(project, "+experiment=e") == config_of(project, "task=search_qa")
    forked = Composer(project.path).amended({"train": {}}, [Change("reward", "em_only")], ["+experiment=e"])
    assert forked["reward"] == dict(config_of(project, "task=search_qa", "reward=em_only").reward)


def test_a_models_name_leaves_the_rest_of_the_experiments_model(project):
    experiment(project, "defaults: [{override /model: qwen2_5_3b}]")
    model = config_of(project, "+experiment=e", "model.name=other/model").model
    assert (model.name, model.lora.rank) == ("other/model", 32)


def test_an_experiments_seed_is_the_studys(project):
    experiment(project, "seed: 7")
    experiment(project, "seed: 8", name="other")
    assert config_of(project, "+experiment=e").seeds == [7]
    assert config_of(project, "+experiment=e", "seeds=three").seeds == [42, 43, 44]
    with pytest.raises(UserError, match="e and other give different seeds"):
        project.plan("+experiment=e,other")


def test_an_experiment_may_hold_its_sweep(project):
    params = "params: {reward: 'baseline,uniform', seed: 'range(1,3)'}"
    experiment(project, f"hydra: {{mode: MULTIRUN, sweeper: {{{params}}}}}")
    design = expand(Request(["+experiment=e"]), Composer(project.path))
    assert ([variant.name for variant in design.variants], design.seeds) == (["baseline", "uniform"], [1, 2])
    design = expand(Request(["+experiment=e", "reward=tool_focus"]), Composer(project.path))
    assert [variant.name for variant in design.variants] == ["tool_focus"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [{override /hydra/launcher: submitit_slurm}]", "add launcher=NAME"),
        ("launcher: {slots: 2}", "add launcher=NAME"),
        ("hydra: {job: {env_set: {SCALE: '2'}}}", "export those variables"),
        ("name: ${hydra:job.num}", r"^name: \$\{hydra:job.num\} has no value here"),
    ],
)
def test_what_only_hydras_runner_could_follow_is_refused(project, text, message):
    experiment(project, text)
    with pytest.raises(UserError, match=message):
        config_of(project, "+experiment=e")


@pytest.mark.parametrize(
    "text",
    ["defaults: [{override /hydra/job_logging: disabled}]", "hydra: {run: {dir: elsewhere}}", "hydra: {}"],
)
def test_a_file_with_a_say_in_hydras_own_section_gives_the_same_config(project, text):
    experiment(project, text)
    assert config_of(project, "+experiment=e") == config_of(project)


def test_the_choices_include_those_of_hydras_own_groups(project):
    assert config_of(project, "name=${hydra:runtime.choices.hydra/launcher}").name == "basic"


def test_hydras_resolvers(project, preflight_in_process):
    data = "task.data=${hydra:runtime.cwd}/train.jsonl"
    name = "name=${hydra:runtime.choices.task}-${now:%Y}"
    study = project.plan(*TOY, data, name)
    assert study.plan.name == f"toy-{datetime.now().astimezone().year}"
    assert (study.plan.runs[0].id, study.plan.warnings) == (project.plan(*TOY).plan.runs[0].id, [])


def test_the_clock_is_read_once_and_is_warned_of_where_it_decides_a_result(project, preflight_in_process):
    stamp = ("+stamp=at ${now:%H%M%S%f}", "task.system_prompt=${stamp}")
    plan = project.plan(*TOY, *stamp, "reward.weights.brevity=0,1").plan
    assert len({plan.config_of(run).task.system_prompt for run in plan.runs}) == 1
    assert [(notice.code, notice.message.split()[0]) for notice in plan.warnings] == [
        ("depends_on_clock", "task.system_prompt")
    ]
