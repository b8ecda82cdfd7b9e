"""Runs what the README and docs/ show."""

import os
import re
from itertools import chain
from pathlib import Path

import pytest

from ablate.arguments import request_of
from ablate.cli.commands import COMMANDS
from ablate.cli.main import parser_of
from ablate.planning.hydra.compose import Composer
from ablate.planning.launchers import compose_launcher
from ablate.planning.sweep import expand
from ablate.spec.version import EXTRAS
from tests.jobs import execute
from tests.product.manual import PAGES, REFERENCE, TUTORIAL, Page
from tests.product.samples import write_models, write_samples
from tests.project import CHECKOUT, Project

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The finished studies that pages look at, fork or add to. Each is really trained, as briefly as it can be.
STUDIES = {
    "reward_weights": ("reward=baseline,uniform", "train.max_steps=16"),
    "prices": ("task=verify", "reward.weights.per_explore=0.05", "train.max_steps=16"),
    "search_shapes": ("task=search_qa", "train.max_steps=1"),
}
BRIEF = ("warm_start.steps=1", "train.prompts_per_step=1", "train.num_generations=2", "eval.limit=2")
BRIEF += ("task.max_turn_length=2", "train.keep_trajectories=true")
# These would need the hub, a GPU or a port, so their configs are only composed.
OUT_OF_REACH = re.compile("search_qa_wiki|use_vllm|encoder=|sweep=sentiment")
HUB_PRESET = re.compile("model=(qwen|smollm)")


def split(words):
    return (words[1], words[2:]) if words[1] in COMMANDS else (None, words[1:])


def is_synopsis(words):
    return any(word.startswith("[") for word in words)


def compose(words, project):
    arguments = parser_of(split(words)[0]).parse(split(words)[1])
    composer = Composer(project)
    design = expand(request_of(arguments, dry_run=True), composer)
    compose_launcher(design.launcher, project)
    for variant in design.variants:
        composer.as_written(composer.settings(variant.changes))


@each_page
def test_commands_name_only_what_exists(page):
    targets = re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    for words in chain(*page.sections(), page.mentions()):
        if words[0] == "make":
            assert words[1] in targets
        elif words[0] == "pip":
            assert not words[-1].startswith("ablate"), "that name is not ours on PyPI"
            assert set(re.findall(r"(?<=[\[,])\w+", words[-1])) <= EXTRAS.keys()
        elif words[0] == "ablate":
            command, rest = split(words)
            assert command or not rest[0].isalpha(), words
            known = parser_of(command)._option_string_actions
            assert set(re.findall(r"(?<![^ \[])--?[a-z_]+", " ".join(rest))) <= known.keys(), words


@each_page
def test_links_lead_somewhere(page):
    for link in (link for link in page.links() if "://" not in link):
        file, _, anchor = link.partition("#")
        target = (page.path.parent / file).resolve() if file else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors(), link


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {page.name for page in others} <= set(readme.links())


@pytest.mark.slow
def test_the_code_blocks_run(tmp_path, ablate, monkeypatch, subtests):
    models = write_models(tmp_path)
    trained = Project(tmp_path / "trained")
    for name, overrides in STUDIES.items():
        study = trained.plan(f"name={name}", *BRIEF, *overrides)
        execute(study, stages=("warm_start", "train", "evaluate"))
        study.save()

    def filled(text):
        for placeholder, value in (models | {"STUDY": "reward_weights"}).items():
            text = text.replace(placeholder, value)
        return text

    def run(words):
        command, rest = split(words)
        out_of_reach = OUT_OF_REACH.search(" ".join(rest))
        if command == "check" or (not command and out_of_reach):  # a check has no dry run
            compose(words, Path.cwd())
        elif out_of_reach or command == "doctor":  # tests/launch/test_doctor.py runs it
            parser_of(command).parse(rest)
        elif command in (None, "eval", "fork"):
            stand_in = ["--base_model", models["OWNER/NAME"]] if HUB_PRESET.search(" ".join(rest)) else []
            assert "Nothing was started" in ablate(*words[1:], *stand_in, "--dry_run")
        else:
            ablate(*words[1:], *["--no_plots"] * (command == "report"))

    for page in PAGES:
        if page.name == TUTORIAL:  # its steps build on each other, so test_tutorial.py follows it
            continue
        project = Project(tmp_path / page.path.stem)
        project.root.symlink_to(trained.root)
        write_samples(project)
        files = page.files()
        for name, content in files.items():
            project.write(name, filled(content))
        choices = [f"{Path(f).parent.name.removesuffix('s')}={Path(f).stem}" for f in files if "/" in f]
        choices = [f"+{choice}" if choice.startswith("experiment=") else choice for choice in choices]
        shown = set(chain(*chain(*page.sections())))
        for section in [[["ablate", choice] for choice in choices if choice not in shown], *page.sections()]:
            monkeypatch.chdir(project.path)
            for words in section:
                with subtests.test(f"{page.name}: {' '.join(words)}"):
                    if words[0] == "cd":
                        os.chdir(words[1])
                    elif words[0] == "ablate" and not is_synopsis(words):
                        run([filled(word) for word in words])
        monkeypatch.chdir(project.path)
        for block in page.python():  # test_examples.py runs them all, but on a study of other names
            if block.startswith("import ablate") and page.name != REFERENCE and not page.trains():
                with subtests.test(f"{page.name}: {block.splitlines()[-1]}"):
                    exec(block, {})
