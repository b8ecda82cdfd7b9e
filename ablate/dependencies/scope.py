"""Which files and variables can be inputs: not those of the machine, of libraries, or of the job itself."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache

from ablate.dependencies import contents
from ablate.dependencies.callers import LIBRARY, NOBODY, USER, is_installed

_NO_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/dev/null", "/run/secrets/", "/var/run/")
_OF_THE_SYSTEM = (
    "/etc/",
    "/usr/",
    "/lib/",
    "/lib64/",
    "/bin/",
    "/sbin/",
    "/dev/",
    "/var/lib/",
    "/var/cache/",
)
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "XDG_CACHE_HOME", "TORCH_HOME")
_OF_TOOLS = re.compile(r"/\.(git|hg|dvc|tox|hypothesis|wandb|triton|nv|\w*cache\w*)/")
KEY = "key"  # stands for the value of a key or token, which never counts

# A launcher sets them, or they describe the machine or the terminal. They differ between equal launches.
_OF_THE_MACHINE = re.compile(
    r"(SLURM|SLURMD|SRUN|SBATCH|SUBMITIT|PBS|LSB|OMPI|PMIX|TORCHELASTIC|CUDA|NVIDIA|NCCL|GLOO|ROCR|OMP|MKL"
    r"|OPENBLAS|XDG|SSH|SSL_CERT|DBUS|CONDA|TMUX|VSCODE|PYTEST)_.*|PYTHON[A-Z]*|.*_CA_BUNDLE|LC_(ALL|CTYPE)"
    r"|.*_proxy|(.*_)?(HTTPS?|FTP|SOCKS|ALL|NO)_PROXY|LD_(LIBRARY_PATH|PRELOAD)|PMI_(RANK|SIZE)|TERM_PROGRAM"
    r"|(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|HF_(HOME|.*_CACHE|.*_OFFLINE)|PATH|HOME"
    r"|PWD|OLDPWD|USER|LOGNAME|USERNAME|HOSTNAME|SHELL|SHLVL|_|TMPDIR|TMP|LANG|TERM|TMUX|STY"
    r"|COLORTERM|COLUMNS|LINES|NO_COLOR|FORCE_COLOR|DISPLAY|EDITOR|PAGER|VIRTUAL_ENV|NETRC"
    r"|TOKENIZERS_PARALLELISM|FORK_LAUNCHED"
)
# The libraries' own switches, which count only where the user's code asks for one itself.
_OF_LIBRARIES = re.compile(
    r"(HF|HUGGINGFACE|TRANSFORMERS|DATASETS|TOKENIZERS|ACCELERATE|DEEPSPEED|DS|TORCH[A-Z]*|PYTORCH|TRITON|TRL"
    r"|(PY)?ARROW|PANDAS|NUMPY|NPY|SCIPY|SYMPY|FSSPEC|KMP|NUMEXPR|RAYON|WANDB|SM_HP"
    r"|TQDM|JPY|COVERAGE|GIT|PIP|UV|PMI|LD|LC|SSL|TERM|PYTHON)_.*|.*_PROXY|MPL.*|CI|TZ|TEMP|LANGUAGE"
)


class Scope:
    def __init__(self, project: str, store: str, covered: list[str], began: float) -> None:
        """`covered` has the files and folders that are a part of the id already."""
        self.inside = os.path.join(project, "")  # how a path in the project begins
        self.temporaries: set[str] = set()  # what `tempfile` has made in this process
        self._is_home = project == os.path.expanduser("~")
        self._began = began
        self._temporary = os.path.join(os.environ.get("TMPDIR", "/tmp"), "")
        self._caches = tuple(os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name))
        left_out = (store, os.path.realpath(store), *covered)
        self._left_out = (*_NO_FILES, *(os.path.join(path, "") for path in left_out))

    def counts(self, path: str, asker: str) -> bool:
        """Return whether an absolute path is an input when `asker` reads it."""
        if asker == NOBODY or f"{path}/".startswith(self._left_out) or is_installed(f"{path}/"):
            return False
        if "__pycache__" in path or self.is_temporary(path):
            return False
        if asker == USER:
            return True
        # Libraries have caches and settings of their own, in hidden folders.
        inside = path.startswith(self.inside)
        below = path[len(self.inside) - 1 :] if inside else path
        is_data = inside and asker == LIBRARY and not self._is_home and not _OF_TOOLS.search(below)
        if "/." in os.path.dirname(below) and not is_data:
            return False
        if path.startswith(self._caches):
            return False
        hidden = os.path.basename(path).startswith(".") and not contents.is_dotenv(path)
        return inside or (asker == LIBRARY and not hidden and not path.startswith(_OF_THE_SYSTEM))

    def is_temporary(self, path: str) -> bool:
        """Return whether this job has made the file for a moment's use, in this process or in another."""
        parent = path
        while self.temporaries and parent != os.sep:
            if parent in self.temporaries:
                return True
            parent = os.path.dirname(parent)
        if not path.startswith(self._temporary) or f"{path}/".startswith(self.inside):
            return False
        if not path.startswith(f"{self._temporary}tmp"):  # as `tempfile` and `mktemp` name theirs
            return False
        stamp = contents.stamp(path)
        return stamp is not None and stamp[2] / 1e9 > self._began


@cache
def variable_counts(name: str, by_library: bool = False) -> bool:
    return not (_OF_THE_MACHINE.fullmatch(name) or (by_library and _OF_LIBRARIES.fullmatch(name)))


def hashed(value: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}\0{value}".encode(errors="surrogateescape")).hexdigest()[:16]


def value_of(name: str, hashes: Mapping[str, str]) -> str | None:
    """Return a variable's hash, or None if it is unset. `PREFIX*` stands for all variables that begin so."""
    if not name.endswith("*"):
        return hashes.get(name)
    found = sorted(item for item in hashes.items() if item[0].startswith(name[:-1]) and item[1] != KEY)
    return hashed(repr(found), "") if found else None
