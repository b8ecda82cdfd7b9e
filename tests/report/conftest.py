import json

import pytest

from ablate.cli.main import main
from tests.report.studies import Builder


@pytest.fixture
def build(tmp_path):
    return Builder(tmp_path / "root")


@pytest.fixture
def command(capsys):
    """Runs `ablate` in this process, checks its exit status, and returns what it printed."""

    def run(*words, status=0):
        found = main([str(word) for word in words])
        output = capsys.readouterr()
        assert found == status, output.err
        if status:
            assert len(output.err.splitlines()) == 1
        return output.err if status else output.out

    return run


@pytest.fixture
def imported(command, tmp_path):
    """Imports a source, and returns the summary of its report under the options given."""

    def run(source, *options, importing=()):
        command("import", source, "--out", tmp_path / "study", *importing)
        return json.loads(command("report", tmp_path / "study", "--json", "--no_plots", *options))

    return run


@pytest.fixture
def source(tmp_path):
    def write(files):
        for name, content in files.items():
            path = tmp_path / "source" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "source"

    return write
