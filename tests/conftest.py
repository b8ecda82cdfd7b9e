import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

from ablate.launch.environment import SETTINGS
from tests.project import Project

os.environ.update(SETTINGS)
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
# In a shell's background Ctrl-C is ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def examples_independent_of_imports():
    """Hypothesis also draws the literals of our imported modules, which differ with the tests run before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_random_variable():
    """xdist's id for a run looks like a key, so logs would hold back other last letters in each run."""
    os.environ.pop("PYTEST_XDIST_TESTRUNUID", None)


@pytest.fixture(scope="module", autouse=True)
def without_earlier_modules(tmp_path_factory):
    """Each trainer collects garbage and looks for packages. What earlier tests left would make both slow."""
    projects = str(tmp_path_factory.getbasetemp())
    sys.path[:] = [folder for folder in sys.path if not folder.startswith(projects)]
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def one_thread():
    """A job that runs in a test's own process sets the threads of the whole process."""
    yield
    os.environ["OMP_NUM_THREADS"] = "1"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def require():
    """Skip, with a reason, what this machine cannot run. CI must be able to run it all."""

    def check(condition, reason):
        if not condition:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data in ../shared/data is absent")
    return SHARED_DATA


@pytest.fixture
def project(tmp_path):
    """A user's working directory with a toy task in it. Its name makes every test one of odd paths."""
    created = Project(tmp_path / "my project, λ=1 实验")
    yield created
    created.kill_leftovers()


@pytest.fixture
def preflight_in_process(monkeypatch):
    """For tests that have TRL imported already: a subprocess would spend eight seconds doing so again."""
    from ablate.planning.preflight import client, process

    def ask(questions, present):
        asked = {key: client.Question(**question) for key, question in questions.items()}
        return process.examine_all(asked, present.planned.inputs)

    monkeypatch.setattr(client, "_ask", ask)
