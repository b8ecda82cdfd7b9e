"""Fetches models and data sets from the hub, and checks that a model's weights are whole.

Planning pins and fetches them, so jobs need no network. Left alone, transformers would fill missing tensors
with random numbers.
"""

import errno
import glob
import os
import re
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError, one_line
from ablate.spec.ids import digest
from ablate.store.files import replacing, try_json
from ablate.store.root import Store

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_HUB_DATASET = re.compile(r"\w[\w.-]*/[\w.-]+")
_SEPARATOR = re.compile(r":(?![^\[]*\])")  # not the colon of a slice, as in `train[:100]`
_DATASET_FORM = "OWNER/NAME[:CONFIG]:SPLIT"
# The hub's downloader for large files is in Rust, and `datasets` looks ahead: both give only a text.
_NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "Not enough disk space")
# Tensors that cannot change what the loaded model computes: constants that older releases of transformers
# saved, and separate parts such as a vision tower, a value head or a pooler that the classifier does not use.
_HARMLESS = re.compile(
    r"(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq|position_ids)$"
    r"|(^|\.)(pooler|v_head|mtp|visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\."
)


class Hub:
    def __init__(self, store: Store) -> None:
        self._store = store

    def pin(self, name: str, revision: str | None = None) -> str:
        """Return the commit that `name` stood for when it was first used under this root."""
        key = digest([name, revision])
        if not (pinned := self._store.recall("revisions", key)):
            pinned = {"name": name, "commit": _download(name, revision).name}
            self._store.remember("revisions", key, pinned)
        return str(pinned["commit"])

    def model(self, name: str, commit: str, weights: bool = False) -> Path:
        """Return the cached folder of a commit, and fetch what it lacks. Weights only if `weights`."""
        from huggingface_hub import constants

        folder = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots" / commit
        if not folder.is_dir():
            _download(name, commit)
        for suffix in ("safetensors", "bin") if weights else ():
            if not has_weights(folder):
                _download(name, commit, f"*model*.{suffix}")
            listed = [file for files in _listed_weights(folder) for file in files if file.endswith(suffix)]
            if listed and not has_weights(folder):
                _snapshot(name, commit, allow_patterns=[glob.escape(file) for file in listed])
        if weights and not has_weights(folder):
            raise UserError(
                f"{name} has no weights in the Hugging Face cache; fetch it where the hub is reachable"
            )
        return folder

    def dataset_path(self, reference: str) -> Path:
        """Return where a hub data set lies once it is fetched."""
        return self._store.datasets / f"{digest(reference)}.parquet"

    def dataset(self, reference: str) -> Path:
        """Return `NAME[:CONFIG]:SPLIT` as a parquet file. It is fetched once, which pins it."""
        path = self.dataset_path(reference)
        if not path.exists():
            import datasets

            datasets.disable_progress_bars()
            name, *config, split = _SEPARATOR.split(reference)
            try:
                rows = datasets.load_dataset(name, *config, split=split)
            except Exception as error:
                said = one_line(error)[:200]
                if isinstance(error, ValueError):  # it was found, and lacks this config, split or slice
                    otherwise = f"{reference} cannot be loaded ({said}); write {_DATASET_FORM}"
                else:
                    otherwise = (
                        f"{name} is not a local file, nor a hub data set that can be reached ({said}); "
                        f"check the path, or write {_DATASET_FORM}"
                    )
                raise UserError(_why_not_fetched(name, error) or otherwise) from error
            with replacing(path) as scratch:
                rows.to_parquet(str(scratch))
        return path


def is_hub_dataset(reference: str) -> bool:
    """Return whether `reference` has the form `OWNER/NAME[:CONFIG][:SPLIT]`. The split may have slices."""
    name, *rest = _SEPARATOR.split(reference)
    return bool(_HUB_DATASET.fullmatch(name)) and len(rest) <= 2 and all(p and "/" not in p for p in rest)


def has_weights(folder: Path) -> bool:
    if any(all((folder / file).exists() for file in files) for files in _listed_weights(folder)):
        return True
    whole = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
    return any((folder / name).exists() for name in whole)


def _listed_weights(folder: Path) -> Iterator[list[str]]:
    """Yield each set of files that an index or the config names as the weights. They may have any name."""
    indexes = sorted(folder.glob("*model*.index.json"))  # transformers reads no others by itself
    named = _entry(folder / "config.json", "transformers_weights")
    if isinstance(named, str) and named.endswith(".index.json"):
        indexes = [folder / named]
    elif isinstance(named, str):
        yield [named]
    for index in indexes:
        shards = _entry(index, "weight_map")
        if shards and isinstance(shards, dict):
            yield sorted(set(map(str, shards.values())))


def _entry(path: Path, key: str) -> Any:
    content = try_json(path)
    return content.get(key) if isinstance(content, dict) else None


def _download(name: str, revision: str | None, *weights: str) -> Path:
    """Fetch a model's small files, and those that match the patterns `weights`. Return its folder."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [*_SMALL_FILES, *weights]
    # Folders hold ONNX exports, original checkpoints and training logs, but also additional_chat_templates/.
    in_folders = [f"*/*{Path(pattern).suffix}" for pattern in patterns if pattern != "*.jinja"]
    with nullcontext() if weights else disable_progress_bars():
        return _snapshot(name, revision, allow_patterns=patterns, ignore_patterns=in_folders)


def _snapshot(name: str, revision: str | None, **patterns: Any) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, **patterns))
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        raise UserError(
            _why_not_fetched(name, error, revision)
            or f"{name} is not a local folder, and neither the hub nor its cache has it "
            f"({type(error).__name__}); check the name, the network and HF_TOKEN"
        ) from error


def _why_not_fetched(name: str, error: BaseException | None, revision: str | None = None) -> str | None:
    """Return the cause and the fix, if `name` exists and something else kept it from being fetched."""
    from huggingface_hub import constants, errors

    while error:  # the clients wrap the cause in errors of their own
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated; ask for access on its page on the hub, and then run `hf auth login` or "
                "set HF_TOKEN to a token that may read gated repositories"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {revision}; give one of its branches, tags or commits"
        if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"the hub answered {status} for {name}; run the command again later, with HF_TOKEN set"
        full = next((text for text in _NO_SPACE if text in str(error)), None)
        if full or (isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS)):
            return (
                f"{name} cannot be written to the hub's cache, {constants.HF_HUB_CACHE} "
                f"({full or one_line(error)}); set HF_HOME to a writable folder with room"
            )
        error = error.__cause__ or error.__context__
    return None


def load_whole(kind: Any, folder: Path | str, what: str, **options: Any) -> Any:
    """Return `kind.from_pretrained(folder, **options)`, or raise `UserError` if any tensor is left out.

    `what` names the model in that error, as in `model.name`.
    """
    from safetensors import SafetensorError

    checked = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # so that they can be named
    # On a GPU, transformers would fetch kernels from the hub, and a result would depend on the network.
    options = {"use_kernels": False} | options
    try:
        model, report = kind.from_pretrained(str(folder), **options | checked)
    except SafetensorError as error:
        raise UserError(
            f"{what}: the weights in {folder} are damaged ({one_line(error)}); save or fetch them again"
        ) from None
    unused = [name for name in report["unexpected_keys"] if not _HARMLESS.search(name)]
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    require_whole(what, folder, report["missing_keys"], unused, misshapen)
    return model


def require_whole(
    what: str,
    folder: Path | str,
    missing: Collection[str],
    unused: Collection[str],
    misshapen: Collection[str] = (),
) -> None:
    """Raise `UserError`, naming the tensors, unless there is none of any kind."""
    kinds = {"missing": missing, "unused": unused, "of another shape": misshapen}
    faults = [f"{len(names)} {kind} ({_some(names)})" for kind, names in kinds.items() if names]
    if not faults:
        return
    prefix = _prefix(missing, unused)
    fix = f"save them without the prefix `{prefix}`" if prefix else "give weights and a config that match"
    raise UserError(f"{what}: not every tensor of {folder} can be loaded: {', '.join(faults)}; {fix}")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")


def _prefix(missing: Collection[str], unused: Collection[str]) -> str | None:
    """Return what a wrapper, such as DDP or `torch.compile`, has put before the names of the tensors."""
    for wanted in sorted(missing)[:20]:
        wanted = wanted.replace(".default.", ".")  # PEFT saves an adapter without its name
        for name in sorted(unused):
            name = name.replace(".default.", ".")
            if name.endswith(f".{wanted}"):
                return name.removesuffix(wanted)
    return None


def damaged_file(folder: Path) -> Path | None:
    """Return a file of a saved model that is cut short or missing, if there is one."""
    for path in sorted(folder.glob("*.json")):
        if try_json(path) is None:
            return path
    weights = sorted(folder.glob("*.safetensors"))
    if not weights:
        return folder / "model.safetensors"
    return next((path for path in weights if not _holds_all_tensors(path)), None)


def _holds_all_tensors(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):  # compares the header with the file's size, and reads no more
            return True
    except SafetensorError:
        return False
