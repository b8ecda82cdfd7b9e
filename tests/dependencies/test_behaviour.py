"""Which edits of source files can change what they do."""

import textwrap

import pytest

from ablate.dependencies.behaviour import Use, behaviour

USE = Use(names=frozenset({"score"}), unweighted=frozenset({("r.py", "extra")}))


def differs(source, old, new, helper="", use=USE):
    """Whether replacing `old` in either file matters."""
    files = {"r.py": textwrap.dedent(source), "helper.py": textwrap.dedent(helper)}
    assert any(old in text for text in files.values())
    versions = ({n: t.replace(old, text).encode() for n, t in files.items()} for text in (old, new))
    return behaviour(next(versions), use) != behaviour(next(versions), use)


SCORE = "def score(completions):\n    return {}\n"
TOOL = 'def add(a, b):\n    """OLD"""\n    return a + b\n'


@pytest.mark.parametrize(
    "source",
    [
        TOOL + SCORE.format("add.__doc__"),
        TOOL + "import inspect\n" + SCORE.format("inspect.getdoc(add)"),
        TOOL + "from transformers.utils import get_json_schema\nTOOLS = [get_json_schema(add)]\n",
        TOOL + "class Task:\n    tools = [add]\n",
        TOOL + "from agents import Agent\nJUDGE = Agent('m', [add])\n",
        "from langchain.tools import tool\n@tool\n" + TOOL,
        '"""OLD"""\n' + SCORE.format("__doc__"),
        'class Task:\n    """OLD"""\n    def prompt(self):\n        return self.__doc__\n',
        'import pydantic\nclass Verdict(pydantic.BaseModel):\n    """OLD"""\n',
        "import inspect\ndef add(a):\n    return a  # OLD\n" + SCORE.format("inspect.getsource(add)"),
    ],
)
def test_text_that_a_model_may_be_shown_counts(source):
    assert differs(source, "OLD", "NEW")


@pytest.mark.parametrize(
    "source",
    [
        TOOL + SCORE.format("add(1, 2)"),
        TOOL + "class Task:\n    tools = []\n" + SCORE.format("add(1, 2)"),
        'from ablate.tasks import Task\nclass Mine(Task):\n    """OLD"""\n',
        "import functools\n@functools.cache\n" + TOOL + SCORE.format("add(1, 2)"),
        '"""OLD"""\n' + SCORE.format(1) + 'if __name__ == "__main__":\n    print(__doc__)\n',
    ],
)
def test_other_docstrings_do_not(source):
    assert not differs(source, "OLD", "NEW")


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        (SCORE.format(1) + "def extra(completions):\n    return OLD\n", False),
        (SCORE.format(1) + "import numpy\nLIMIT = numpy.log(OLD)\nextra = make(LIMIT)\n", False),
        ("def score(completions):\n    extra = 1\n    return extra\ndef extra():\n    return OLD\n", False),
        (SCORE.format("eval('1', {})") + "def extra():\n    return OLD\n", False),
        (SCORE.format("extra()") + "def extra():\n    return OLD\n", True),
        (SCORE.format("globals()[kind]()") + "def extra():\n    return OLD\n", True),
        ("N = OLD\n" + SCORE.format("N") + "def extra():\n    return N\n", True),
        ("SEEN = []\n" + SCORE.format("len(SEEN)") + "def extra():\n    SEEN.append(OLD)\n", True),
        ("n = 0\n" + SCORE.format("n") + "def extra():\n    global n\n    n = OLD\n", True),
        (
            "ALL = {}\ndef register(f):\n    ALL[f] = 1\n"
            + SCORE.format("ALL")
            + "@register\ndef extra():\n    return OLD\n",
            True,
        ),
        (SCORE.format(1) + "import OLD\n", True),  # importing may patch something
    ],
)
def test_a_component_without_weight_counts_only_where_it_can_reach_the_others(source, counts):
    assert differs(source, "OLD", "NEW") == counts


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        ("import helper\n" + SCORE.format("helper.other()"), False),
        ("import helper\n" + SCORE.format("helper.grade()"), True),
        ("from helper import grade as g\n" + SCORE.format("g()"), True),
        ("from helper import *\n" + SCORE.format("grade()"), True),
        ("import helper\n" + SCORE.format("getattr(helper, 'grade')()"), True),
        ("import helper\n" + SCORE.format("getattr(helper, completions[0])()"), True),
    ],
)
def test_a_function_of_a_helper_counts_if_anything_may_call_it(source, counts):
    assert (
        differs(source, "OLD", "NEW", "def grade():\n    return OLD\ndef other():\n    return 1\n") == counts
    )


@pytest.mark.parametrize(("old", "new"), [("1", "1.0"), ("1", "True"), ("'a'", "b'a'"), ("1", "1 +")])
def test_equal_values_of_other_types_and_broken_code_differ(old, new):
    assert differs(SCORE.format(old), old, new)


def test_the_main_block_of_a_script_counts():
    source = "def main():\n    return OLD\nif __name__ == '__main__':\n    main()\n"
    assert not differs(source, "OLD", "NEW")
    assert differs(source, "OLD", "NEW", use=Use(scripts=frozenset({"r.py"})))


NORMALIZER = "class Mean:\n    def see(self, x):\n        self.total += x\nSTATE = Mean()\n"
CLOSURE = "def counter(n=0):\n    def see(x):\n        nonlocal n\n    return see\nSTATE = counter()\n"


@pytest.mark.parametrize(
    ("state", "use", "counts"),
    [
        (NORMALIZER, "STATE.see(OLD)", True),
        (CLOSURE, "STATE(OLD)", True),
        ("import random\nSTATE = random.Random(0)\n", "STATE.sample(range(9), OLD)", True),
        ("import numpy as np\nSTATE = np.random.default_rng(0)\n", "STATE.normal(size=OLD)", True),
        ("import heapq\nSTATE = []\n", "heapq.heappush(STATE, OLD)", True),
        ("import re\nSTATE = re.compile('a')\n", "STATE.findall(OLD)", False),
        ("STATE = set(open('words.txt'))\n", "OLD in STATE", False),
        ("STATE = {'a': 1}\n", "STATE.get(OLD)", False),
        (NORMALIZER.replace("see", "__init__"), "STATE.total + OLD", False),
    ],
)
def test_a_component_without_weight_counts_if_it_shares_state(state, use, counts):
    source = state + SCORE.format("STATE") + f"def extra(completions):\n    return {use}\n"
    assert differs(source, "OLD", "NEW") == counts


@pytest.mark.parametrize(
    "source",
    [
        "import helper, hydra\n" + SCORE.format("hydra.utils.instantiate(settings)"),
        "import helper, joblib\n" + SCORE.format("joblib.load('model.bin').predict(completions)"),
        "import helper\n" + SCORE.format("run(['python', '-c', 'import helper; print(helper.grade())'])"),
    ],
)
def test_a_function_that_a_library_finds_by_name_counts(source):
    assert differs(source, "OLD", "NEW", "def grade():\n    return OLD\n")
    assert not differs(source + "def extra():\n    return OLD\n", "OLD", "NEW")
