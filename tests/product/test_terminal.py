"""Completion in a real bash, and what reaches a terminal or a pipe."""

import os
import pty
import re
import select
import shlex
import shutil
import subprocess
import sys

import pytest

from ablate.cli.commands import COMMANDS
from tests.project import CHECKOUT, assert_plain

ENV = {"PYTHONPATH": str(CHECKOUT), "TERM": "xterm-256color", "LANG": "C.UTF-8", "INPUTRC": os.devnull}
COLOUR = re.compile(r"\x1b\[(\d+;)*([349][0-8]|10[0-7])[;m]")


class Terminal:
    def __init__(self, command, **env):
        self._keys, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(command, env=ENV | env, start_new_session=True, **streams)
        os.close(theirs)

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def read_until(self, pattern):
        seen = b""
        while not (found := re.search(pattern, seen.decode(errors="replace"), re.DOTALL)):
            assert select.select([self._keys], [], [], 120)[0], seen
            seen += os.read(self._keys, 4096)
        return found

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)


@pytest.fixture
def bash(starter, tmp_path, require):
    """Types keys into bash, and returns the line as it then stands and all that was shown."""
    require(shutil.which("bash"), "bash is not installed")
    command = tmp_path / "ablate"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m ablate "$@"\n')
    command.chmod(0o755)
    shell = Terminal(["bash", "--norc", "-i"], PATH=f"{tmp_path}:{os.environ['PATH']}", HISTFILE=os.devnull)
    shell.type('eval "$(ablate completion bash)"\n')
    shell.type("""bind -x '"\\C-t": printf "<%s%s>" line: "$READLINE_LINE"'; PS1='rea''dy '\n""")
    shell.read_until("ready")  # as a prompt: before one, the terminal itself would act on Ctrl-U

    def press(keys):
        shell.type(f"{keys}\x14\x15")  # Ctrl-T shows the line, and Ctrl-U clears it
        found = shell.read_until("(.*)<line:(.*?)>")
        return found[2].rstrip(), found[1]

    yield press
    shell.close()


@pytest.mark.slow
def test_tab_completes_commands_groups_options_keys_and_studies(bash, ablate):
    ablate("sweep=mine", "--dry_run")
    expected = {
        "ablate sta\t": "ablate status",
        "ablate swe\t": "ablate sweep=",
        "ablate task=mi\t": "ablate task=mine",
        "ablate launcher=cl\t": "ablate launcher=cluster",
        "ablate -m reward=baseline,un\t": "ablate -m reward=baseline,uniform",
        "ablate design=lea\t": "ablate design=leave_one_out",
        "ablate design=add_one design.cor\t": "ablate design=add_one design.core=",
        "ablate design=factorial --experiments fu\t": "ablate design=factorial --experiments full",
        "ablate controls=random,s\t": "ablate controls=random,shuffled",
        "ablate --quick\t": "ablate --quick_test",
        "ablate check train.max_s\t": "ablate check train.max_steps=",
        "ablate sweep=mine task.hold\t": "ablate sweep=mine task.hold_out=",
        "ablate task=mine task.data=dat\t": "ablate task=mine task.data=data.csv",
        "ablate sweep=mine --experiments par\t": "ablate sweep=mine --experiments partial_credit",
        "ablate report m\t--select b\t": "ablate report mine --select best",
        "ablate report mine --baseline cop\t": "ablate report mine --baseline copied_only",
        "ablate logs m\tpar\t2\t": "ablate logs mine/partial_credit/seed42",
        "ablate task=none train.ma\t": "ablate task=none train.ma",  # a mistake gives no traceback
    }
    assert {keys: bash(keys)[0] for keys in expected} == expected
    _, shown = bash("ablate \t\t")
    assert {*COMMANDS, "reward=", "sweep=", "train."} <= set(shown.split())


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color_is_honoured_on_a_terminal(starter, ablate, env, coloured):
    one_seed = ("task=mine", "--dry_run")  # which draws a warning
    ablate(*one_seed)
    terminal = Terminal([sys.executable, "-m", "ablate", *one_seed], **env)
    shown = terminal.read_until(".*warning.*Nothing was started")[0]
    terminal.close()
    assert bool(COLOUR.search(shown)) == coloured


def test_a_pipe_gets_whole_plain_lines_whatever_the_terminal_was(starter, ablate, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("TERM", "xterm-256color")
    starter.write("results.csv", "arm,seed,em\na,1,0.5\na,2,0.6\nb,1,0.7\nb,2,0.9\n")
    starter.write_rows("said.jsonl", [{"question": "1?", "answer": 1, "completion": "1"}])
    commands = [
        ("sweep=mine", "--dry_run"),
        ("status", "--watch"),
        ("score", "said.jsonl", "--task", "mine"),
        ("import", "results.csv", "--out", "study"),
        ("report", "study", "--no_plots"),
    ]
    said = [ablate(*words) for words in commands]
    assert_plain(*said)
    assert not [line for text in said for line in text.splitlines() if line != line.rstrip()]
    assert re.search(r"copied_only +0/3 +reward.weights.correct=0 reward.weights.copied=1\n", said[0])
    assert re.search(r"\nb +2 +0.800 ± 0.141 .* inconclusive", said[-1])


def test_a_log_is_printed_without_the_colours_and_redraws_of_libraries(starter, ablate):
    ablate("task=mine", "name=study", "--dry_run")
    (folder,) = starter.folders().values()
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.log.write_bytes(b"\x1b[1mLOAD REPORT\x1b[0m\r\n10%\r100%\n")
    assert ablate("logs", "study") == "LOAD REPORT\n10%\n100%\n"
