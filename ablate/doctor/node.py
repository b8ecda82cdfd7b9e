"""The checks that run inside a job, and so see what a job sees: its GPU, its disks and its peers."""

import fcntl
import os
import shutil
import socket
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from huggingface_hub import constants as hub
from pydantic import BaseModel

from ablate.doctor.lines import Line, Verdict, line_of
from ablate.launch.devices import installed_gpus
from ablate.rollout.engine_memory import GB
from ablate.spec.nvidia import VISIBLE, driver_version, nvidia_smi
from ablate.store.files import create_once

LITTLE_SPACE = 20 * GB  # a few checkpoints of a small model
HUB_SECONDS = 5
BF16_ERROR = 0.02  # relative; bf16 keeps 8 bits, so rounding gives a tenth of this
_OTHER_ROOT = "give a root= on another file system"


class Expected(BaseModel):
    """What the command tells its jobs to expect."""

    on_gpu: bool
    wants_gpu: bool  # False if the user has asked for the CPU
    processes: int
    nodes: int
    cache: str  # the hub's, where the command fetches models
    cache_marker: Path | None  # a file that the command has put there


def survey(expected: Expected, root: Path) -> list[Line]:
    """Return the lines about the machine that this process is on."""
    checks = {
        "driver": partial(_driver, expected),
        "torch": partial(_torch, expected),
        "bf16": partial(_bf16, expected),
        "files": partial(files, root, expected.nodes),
        "hub": partial(_hub, expected),
    }
    return [line_of(name, check, socket.gethostname()) for name, check in checks.items()]


def _driver(expected: Expected) -> Verdict:
    if driver_version():
        kinds = Counter((gpu.name, gpu.bytes) for gpu in installed_gpus())
        sizes = {size: f" ({size / GB:.0f} GB)" if size else "" for _, size in kinds}
        gpus = ", ".join(f"{count} × {name}{sizes[size]}" for (name, size), count in kinds.items())
        return "ok", f"{driver_version()}, with {gpus}"
    if not expected.wants_gpu:
        return "skip", "no NVIDIA driver answers"
    if shutil.which("nvidia-smi"):
        said = next(iter(nvidia_smi("-L")), "nothing").strip()
        return "FAIL", f'nvidia-smi says "{said}"; restart the machine, or install the driver again'
    if expected.on_gpu:
        return "warn", "nvidia-smi is not on PATH, so the GPU's name and memory are unknown; add it to PATH"
    return "skip", f"nvidia-smi is not on PATH, so the jobs get no GPU; if there is one, name it in {VISIBLE}"


def _torch(expected: Expected) -> Verdict:
    import torch

    from ablate.rollout.cuda import build, take_gpu

    if not take_gpu("cuda" if expected.on_gpu else "cpu"):
        return "ok", f"{build()} computes on the CPU"
    free, total = torch.cuda.mem_get_info()
    memory = f"{free / GB:.0f} of {total / GB:.0f} GB free"
    return "ok", f"{build()} computes on {torch.cuda.get_device_name()}, {memory}"


def _bf16(expected: Expected) -> Verdict:
    import torch

    if not (expected.on_gpu and torch.cuda.is_available()):
        return "skip", "without a GPU, train.precision=auto is fp32"
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return "warn", "this GPU has no bf16, so train.precision=auto is fp32; train.precision=fp16 is faster"
    matrix = torch.rand(512, 512, generator=torch.Generator(device="cpu").manual_seed(0), device="cpu")
    exact, rounded = matrix @ matrix, matrix.to("cuda", torch.bfloat16)
    error = float(((rounded @ rounded).float().cpu() - exact).norm() / exact.norm())
    if not error < BF16_ERROR:
        return "FAIL", f"a product of matrices is off by {error:.0%}; set train.precision=fp32"
    return "ok", f"a product of matrices is within {error:.2%} of fp32"


def files(root: Path, nodes: int) -> Verdict:
    """Try in `root` each operation that the store relies on."""
    operation = "writing"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            folder = Path(scratch, "first")
            folder.mkdir()
            (folder / "file").write_text("content")
            operation = "creating a claim"
            if [create_once(folder / "claim", text) for text in ("first", "second")] != [True, False]:
                return "FAIL", f"two processes could claim one job in {root}; {_OTHER_ROOT}"
            has_hard_links = (folder / "claim").is_file()
            operation = "a symbolic link"
            (folder / "soft").symlink_to("file")
            operation = "renaming a folder"
            folder = folder.rename(Path(scratch, "second"))
            with (folder / "soft").open("r+") as file:
                if nodes > 1:  # the ranks meet through a locked file
                    operation = "flock, which on Lustre is a mount option,"
                    fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        return "FAIL", f"{operation} fails in {root}: {error.strerror}; {_OTHER_ROOT}"
    free = shutil.disk_usage(root).free
    found = f"links and renames work, {free / GB:,.0f} GB free"
    if free < LITTLE_SPACE:
        return (
            "warn",
            f"{found}; checkpoints of a large model need more, so free some space or give another root=",
        )
    if not has_hard_links:
        cost = "so final/ and forks are copied and take more space"
        return "warn", f"there are no hard links, {cost}; {free / GB:,.0f} GB are free"
    return "ok", found


def hub_cache() -> Path:
    """Return the hub's cache, or the nearest folder above it that exists."""
    cache = Path(hub.HF_HUB_CACHE).absolute()
    return next(folder for folder in (cache, *cache.parents) if folder.is_dir())


def _hub(expected: Expected) -> Verdict:
    if expected.cache != hub.HF_HUB_CACHE or (expected.cache_marker and not expected.cache_marker.exists()):
        return "FAIL", (
            f"the cache {hub.HF_HUB_CACHE} is not the one that the command fetches models into; "
            "set HF_HOME to a folder that all nodes share, before the command and not in launcher.setup"
        )
    access = "writable" if os.access(hub_cache(), os.W_OK) else "read-only"
    return "ok", f"the cache {hub.HF_HUB_CACHE} is {access}, and {_reach_hub()}"


def _reach_hub() -> str:
    if hub.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    host = urlsplit(hub.ENDPOINT).hostname
    try:
        httpx.head(hub.ENDPOINT, timeout=HUB_SECONDS)
    except httpx.HTTPError:
        return (
            f"{host} does not answer; jobs do not need it, but the ablate command does, to download a model"
        )
    return f"{host} answers"


def ranks(expected: Expected) -> Verdict:
    """Sum a tensor over all processes of the run. Each of them must call this."""
    import torch
    from torch import distributed

    count = distributed.get_world_size() if distributed.is_initialized() else 1
    if count != expected.processes:
        return "FAIL", f"{count} of {expected.processes} processes joined; check launcher.accelerate"
    if count == 1:
        return "skip", "a run has one process; add launcher.gpus_per_run=2 to try NCCL"
    device, library, size = ("cuda", "NCCL", 2**24) if expected.on_gpu else ("cpu", "gloo", 2**20)
    for _ in range(2):  # the first also opens the connections
        values = torch.full((size,), distributed.get_rank() + 1.0, device=device)
        began = time.monotonic()
        distributed.all_reduce(values)
        is_right = bool((values == count * (count + 1) / 2).all())
    if not is_right:
        return "FAIL", f"{library} gives wrong sums; set NCCL_P2P_DISABLE=1, and tell the machine's owner"
    speed = values.nbytes / GB / (time.monotonic() - began)
    return "ok", f"{library} sums over {count} processes at {speed:.1f} GB/s"
