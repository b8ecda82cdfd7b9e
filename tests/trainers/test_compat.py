"""`compat.py` alone uses the private parts of TRL's trainers, and lists them."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
from trl import GRPOTrainer, SFTTrainer

import ablate
from ablate.trainers.trl import compat

COMPAT = Path(compat.__file__)
OTHERS = [path for path in Path(ablate.__file__).parent.rglob("*.py") if path != COMPAT]
LISTED = {
    name for cell in re.findall(r"^\| (`.*?) \|", compat.__doc__, re.M) for name in cell.split("`")[1::2]
}


def names_in(source):
    """The attributes that the source names, and the functions that it defines."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


@pytest.fixture(scope="module")
def private():
    """The private methods and attributes of the two trainers and of their base classes."""
    classes = {*GRPOTrainer.__mro__, *SFTTrainer.__mro__} - {object}
    sources = [Path(inspect.getfile(kind)).read_text() for kind in classes]
    return {name for source in sources for name in re.findall(r"(?:self\.|    def )(_[a-z]\w*)", source)}


def test_no_other_module_names_a_private_part(private):
    # Only these hold a trainer. Elsewhere, a class may well have a `_step` of its own.
    near = [path for path in OTHERS if path.parent == COMPAT.parent]
    for path in near:
        assert not names_in(path.read_text()) & (private | LISTED), path
    for path in set(OTHERS) - set(near):
        assert not re.search(r"import .*\b(GRPOTrainer|SFTTrainer|EpisodeTrainer)\b", path.read_text()), path


def test_the_list_is_complete_and_each_name_still_exists(private):
    assert names_in(COMPAT.read_text()) & private <= LISTED
    elsewhere = {
        "_last_lr": "torch.optim.lr_scheduler",
        "_original_object_hash": "transformers.generation.configuration_utils",
        "_use_triton": "trl.trainer.utils",
        "create_model_from_path": "trl.trainer.grpo_trainer",
    }
    assert LISTED - private == elsewhere.keys()
    for name, module in elsewhere.items():
        assert name in inspect.getsource(import_module(module))
