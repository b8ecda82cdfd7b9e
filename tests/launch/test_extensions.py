"""A process that dies while torch builds an extension holds up no later one."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from torch.utils import cpp_extension

from ablate.launch.extensions import BuildLock, guard_builds
from tests.project import CHECKOUT

DIES_WITH_THE_LOCK = """
import os, sys
from ablate.launch.extensions import BuildLock
BuildLock(sys.argv[1]).try_acquire()
os._exit(9)
"""


@pytest.mark.timeout(120)
def test_torch_builds_after_processes_died_with_either_lock(tmp_path, monkeypatch):
    died = subprocess.run([sys.executable, "-c", DIES_WITH_THE_LOCK, tmp_path / "lock"], cwd=CHECKOUT)
    assert died.returncode == 9
    (tmp_path / "lock").touch()
    os.utime(tmp_path / "lock", (0, 0))
    (tmp_path / "empty.cpp").write_text("int answer() { return 42; }")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for ninja
    monkeypatch.setattr(cpp_extension, "FileBaton", cpp_extension.FileBaton)
    guard_builds()
    cpp_extension.load(
        "empty", [tmp_path / "empty.cpp"], build_directory=str(tmp_path), is_python_module=False
    )
    assert (tmp_path / "empty.so").exists()


@pytest.mark.parametrize("kind", [BuildLock, cpp_extension.FileBaton])
def test_a_build_that_is_under_way_is_waited_for(tmp_path, kind):
    first = kind(str(tmp_path / "lock"))
    first.try_acquire()
    second = threading.Thread(target=BuildLock(str(tmp_path / "lock")).try_acquire, daemon=True)
    second.start()
    second.join(0.3)
    assert second.is_alive()
    first.release()
    second.join(60)
    assert not second.is_alive()
