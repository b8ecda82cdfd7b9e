import signal
from contextlib import chdir

import pytest

from ablate.cli.main import main
from tests.project import Project


@pytest.fixture
def ablate(capsys, preflight_in_process):
    """Runs a command in this process, and returns what it printed."""

    def run(*words, status=0):
        ended = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert ended == status, out + err
        return out + err

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def starter(tmp_path, capsys):
    """What `ablate init` writes, as the working directory."""
    created = Project(tmp_path / "Zoë's project, λ=1 实验", toy=False)
    main(["init", str(created.path)])
    capsys.readouterr()
    with chdir(created.path):
        yield created
    created.kill_leftovers()
