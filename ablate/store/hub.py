"""Hub models and data sets: pinned and fetched while planning, so that jobs need no network."""

from contextlib import nullcontext
from pathlib import Path

from ablate.spec.errors import UserError, one_line
from ablate.spec.ids import digest
from ablate.store.files import replacing, try_json
from ablate.store.root import Store

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_OTHER_FOLDERS = ["*/*"]  # ONNX exports, original checkpoints and training logs


class Hub:
    def __init__(self, store: Store) -> None:
        self._store = store

    def pin(self, name: str, revision: str | None = None) -> str:
        """Return the commit that `name` stood for when it was first used under this root."""
        key = digest([name, revision])
        if not (pinned := self._store.recall("revisions", key)):
            pinned = {"name": name, "commit": _download(name, revision, _SMALL_FILES).name}
            self._store.remember("revisions", key, pinned)
        return str(pinned["commit"])

    def model(self, name: str, commit: str, weights: bool = False) -> Path:
        """Return the cached folder of a commit, and fetch what it lacks. Weights only if `weights`."""
        from huggingface_hub import constants

        folder = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots" / commit
        if not folder.is_dir():
            _download(name, commit, _SMALL_FILES)
        for suffix in ("safetensors", "bin") if weights else ():
            if not has_weights(folder):
                _download(name, commit, [*_SMALL_FILES, f"*model*.{suffix}"])
        if weights and not has_weights(folder):
            raise UserError(
                f"{name} has no weights in the Hugging Face cache; fetch it where the hub is reachable"
            )
        return folder

    def dataset(self, reference: str) -> Path:
        """Return `NAME[:CONFIG]:SPLIT` as a parquet file. It is fetched once, which pins it."""
        path = self._store.datasets / f"{digest(reference)}.parquet"
        if not path.exists():
            import datasets

            datasets.disable_progress_bars()
            name, *config, split = reference.split(":")
            try:
                rows = datasets.load_dataset(name, *config, split=split)
            except Exception as error:
                raise UserError(
                    f"{name} is no file here, nor a hub data set in reach ({one_line(error)[:200]}); "
                    "check the path, or write OWNER/NAME[:CONFIG]:SPLIT"
                ) from error
            with replacing(path) as scratch:
                rows.to_parquet(str(scratch))
        return path


def has_weights(folder: Path) -> bool:
    for index in folder.glob("*.index.json"):
        if all((folder / shard).exists() for shard in try_json(index)["weight_map"].values()):
            return True
    whole = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
    return any((folder / name).exists() for name in whole)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if patterns == _SMALL_FILES else nullcontext():
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_FOLDERS
                )
            )
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        raise UserError(
            f"{name} is no folder here, and neither the hub nor its cache has it ({type(error).__name__}); "
            "check the name, the network and HF_TOKEN"
        ) from error
