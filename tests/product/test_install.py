"""What the package declares, and what it says where the environment differs. `.ci/wheel` installs it."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ablate.spec import version as versions
from tests.libraries import pretend_installed
from tests.project import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: tuple(listed) for name, listed in PROJECT["optional-dependencies"].items() if name != "dev"}
DECLARED = [Requirement(text) for listed in (PROJECT["dependencies"], *EXTRAS.values()) for text in listed]
NEED_A_GPU = ("vllm", "flash-linear-attention")


def test_each_range_holds_the_locked_version():
    pins = (line.split("==") for line in (CHECKOUT / "requirements.lock").read_text().split())
    locked = {canonicalize_name(name): Version(version) for name, version in pins}
    for wanted in DECLARED:
        assert wanted.name in NEED_A_GPU or locked[wanted.name] in wanted.specifier, wanted


def test_each_library_has_a_floor_and_only_a_few_have_a_cap():
    assert all(">=" in {clause.operator for clause in wanted.specifier} for wanted in DECLARED)
    capped = {wanted.name for wanted in DECLARED if "999" not in wanted.specifier}
    assert capped == {"httpx", "hydra-core", "omegaconf"}


def test_the_libraries_of_a_typical_cluster_are_in_range():
    site = {"torch": "2.11.0", "numpy": "2.2.0", "pandas": "2.3.0", "scipy": "1.15.0", "pyarrow": "22.0.0"}
    site |= {"matplotlib": "3.10.0", "rich": "14.0.0"}
    ranges = {wanted.name: wanted.specifier for wanted in DECLARED}
    assert [name for name, found in site.items() if found not in ranges[name]] == []


def test_all_that_the_source_imports_is_declared():
    modules = set()
    for path in (CHECKOUT / "ablate").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    providers = packages_distributions()
    declared = {wanted.name for wanted in DECLARED} | {"datasets"}  # pyproject.toml says why TRL brings it
    undeclared = [
        module
        for module in modules - sys.stdlib_module_names - {"ablate"}
        if not declared & set(map(canonicalize_name, providers.get(module, [module])))
    ]
    assert not undeclared


def test_the_install_hints_repeat_the_declared_ranges():
    assert {extra: (wanted,) for extra, wanted in versions.EXTRAS.items()} == EXTRAS
    assert set(versions.DRIVEN) <= set(PROJECT["dependencies"])


@pytest.mark.parametrize(
    ("name", "found"),
    [("trl", "1.16.0"), ("trl", None), ("transformers", "5.23.0"), ("transformers", "5.25.0")],
)
def test_an_old_library_gives_one_line_with_the_command(starter, ablate, monkeypatch, name, found):
    pretend_installed(monkeypatch, {name: found})
    (line,) = ablate("sweep=mine", status=2).splitlines()
    assert f"{name} {found or 'is not installed'}; run `pip install 'trl>=" in line


def test_an_old_extra_gives_one_such_line(starter, ablate, monkeypatch):
    pretend_installed(monkeypatch, {"deepspeed": "0.15.4"})
    (line,) = ablate("task=mine", "launcher=deepspeed", status=2).splitlines()
    assert "deepspeed 0.15.4 is too old; run `pip install 'deepspeed>=" in line


def test_an_extra_may_be_distributed_under_another_name(monkeypatch):
    pretend_installed(monkeypatch, {"faiss-cpu": None})
    assert versions.why_not_extra("dense") is None


@pytest.mark.parametrize(
    ("module", "words", "package"),
    [
        ("wandb", ["task=mine", "tracking=wandb"], "wandb"),
        ("deepspeed", ["task=mine", "launcher=deepspeed"], "deepspeed"),
        ("reasoning_gym", ["task=reasoning_gym"], "reasoning-gym"),
        ("faiss", ["task=search_qa", "task.retriever.encoder=intfloat/e5-small-v2"], "faiss-cpu"),
        ("faiss", ["retriever", "corpus=data.csv", "encoder=intfloat/e5-small-v2"], "faiss-cpu"),
    ],
)
def test_a_missing_extra_gives_one_such_line(starter, ablate, monkeypatch, module, words, package):
    monkeypatch.setitem(sys.modules, module, None)
    (line,) = ablate(*words, status=2).splitlines()
    assert f"run `pip install '{package}>=" in line
