"""Which environment variables can be inputs of a result, and their values as hashes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

KEY = "key"  # stands for the value of a key or token, which never counts

# A launcher sets them, or they describe the machine or the terminal. They differ between equal launches.
_OF_THE_MACHINE = re.compile(
    r"(SLURM|SLURMD|SRUN|SBATCH|SUBMITIT|PBS|LSB|OMPI|PMIX|TORCHELASTIC|CUDA|NVIDIA|NCCL|GLOO|ROCR|OMP|MKL"
    r"|OPENBLAS|XDG|SSH|SSL_CERT|DBUS|CONDA|TMUX|VSCODE|PYTEST)_.*|PYTHON[A-Z]*|.*_CA_BUNDLE|LC_(ALL|CTYPE)"
    r"|.*_proxy|(.*_)?(HTTPS?|FTP|SOCKS|ALL|NO)_PROXY|LD_(LIBRARY_PATH|PRELOAD)|PMI_(RANK|SIZE)|TERM_PROGRAM"
    r"|(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|HF_(HOME|.*_CACHE|.*_OFFLINE)|PATH|HOME"
    r"|PWD|OLDPWD|USER|LOGNAME|USERNAME|HOSTNAME|SHELL|SHLVL|_|TMPDIR|TMP|LANG|TERM|TMUX|STY"
    r"|COLORTERM|COLUMNS|LINES|NO_COLOR|FORCE_COLOR|DISPLAY|EDITOR|PAGER|VIRTUAL_ENV|NETRC"
    r"|TOKENIZERS_PARALLELISM"
)
# The libraries' own switches, which count only where the user's code asks for one itself.
_OF_LIBRARIES = re.compile(
    r"(HF|HUGGINGFACE|TRANSFORMERS|DATASETS|TOKENIZERS|ACCELERATE|DEEPSPEED|DS|TORCH[A-Z]*|PYTORCH|TRITON|TRL"
    r"|(PY)?ARROW|PANDAS|NUMPY|NPY|SCIPY|SYMPY|FSSPEC|KMP|NUMEXPR|RAYON|WANDB"
    r"|TQDM|JPY|COVERAGE|GIT|PIP|UV|PMI|LD|LC|SSL|TERM|PYTHON)_.*|.*_PROXY|MPL.*|CI|TZ|TEMP|LANGUAGE"
)


def can_count(name: str, by_library: bool = False) -> bool:
    return not (_OF_THE_MACHINE.fullmatch(name) or (by_library and _OF_LIBRARIES.fullmatch(name)))


def hashed(value: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}\0{value}".encode(errors="surrogateescape")).hexdigest()[:16]


def value_of(name: str, hashes: Mapping[str, str]) -> str | None:
    """A variable's hash, or None if it is unset. `PREFIX*` stands for all variables that begin so."""
    if not name.endswith("*"):
        return hashes.get(name)
    found = sorted(item for item in hashes.items() if item[0].startswith(name[:-1]) and item[1] != KEY)
    return hashed(repr(found), "") if found else None
