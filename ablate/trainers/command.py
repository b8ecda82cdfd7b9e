"""The trainer for `train.command`: it runs the user's own script, and takes over what that saves."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ablate.dependencies import watcher
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import unseal
from ablate.spec.reader import read_rows
from ablate.store.files import try_json, write_json
from ablate.store.logs import flush_output
from ablate.store.runs import RunFolder
from ablate.trainers.base import Capabilities, Killed, Trainer, Training, add_checkpoint

_MODEL_CONFIGS = ("config.json", "adapter_config.json")


class CommandTrainer:
    can = Capabilities()

    def validate(self, config: Config) -> None:
        """Accept every setting, since the script may read any of them."""

    def train(self, run: Training) -> None:
        """Run the command to its end, and take over the models that it saved."""
        with _unsealed(run.folder.config) as settings:
            _run(run.config, run.folder, run.start.adapter or run.start.base, settings)


TRAINER: Trainer = CommandTrainer()


@contextmanager
def _unsealed(path: Path) -> Iterator[Path]:
    """Yield the run's config file, or a private copy with the values that came from the environment."""
    stored = try_json(path)
    if unseal(stored) == stored:
        yield path
        return
    with tempfile.TemporaryDirectory() as private:
        copy = Path(private, path.name)
        write_json(copy, unseal(stored))
        yield copy


def _run(config: Config, folder: RunFolder, model: Path, settings: Path) -> None:
    assert config.train.command
    output = folder.script_output
    output.mkdir(exist_ok=True)
    saved = _saved_checkpoints(output)
    resume = saved[max(saved)] if saved else ""
    values = {"config": settings, "seed": config.seed, "output": output, "resume": resume, "model": model}
    words = [
        re.sub(rf"\{{({'|'.join(values)})\}}", lambda match: str(values[match[1]]), word)
        for word in shlex.split(config.train.command)
    ]
    environment = os.environ | {f"ABLATE_{name.upper()}": str(value) for name, value in values.items()}
    watcher.note_command(words)
    print("$", shlex.join(words), flush=True)
    try:
        status = subprocess.run(words, env=environment, stdin=subprocess.DEVNULL, check=False).returncode
    except OSError as error:
        raise UserError(f"train.command: cannot run {words[0]}: {error.strerror}") from None
    if status < 0 or status > 128:  # a shell adds 128 to the signal that killed its child
        raise Killed(f"train.command was killed by signal {abs(status) % 128}")
    if status:
        flush_output()
        last_line = folder.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"train.command ended with status {status}: {last_line[:300]}")
    _adopt(folder, config.train.max_steps)


def _saved_checkpoints(output: Path) -> dict[int, Path]:
    """Return the `checkpoint-N` folders by step. One from `Trainer` is complete once it has its state."""
    paths = (path for path in output.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name))
    found = {int(path.name.removeprefix("checkpoint-")): path for path in paths}
    by_trainer = any((path / "training_args.bin").exists() for path in found.values())
    return {s: p for s, p in found.items() if not by_trainer or try_json(p / "trainer_state.json")}


def _adopt(folder: RunFolder, last_step: int) -> None:
    """Make the script's log and models the metrics and checkpoints of the run."""
    output = folder.script_output
    saved = {step: path for step, path in _saved_checkpoints(output).items() if step <= last_step}
    candidates = (output / "final", output, saved.get(last_step))
    final = next((path for path in candidates if path and _is_model(path)), None)
    if final is None:
        raise UserError(f"train.command saved no model; call save_pretrained on {output}, its {{output}}")
    folder.write_metrics(_metrics(output, [saved[step] for step in sorted(saved)]))
    for step, path in (saved | {last_step: final}).items():
        if _is_model(path):
            add_checkpoint(folder, step, path)


def _is_model(path: Path) -> bool:
    weights = any(path.glob("*model*.safetensors")) or any(path.glob("*model*.bin"))
    return weights and any((path / name).exists() for name in _MODEL_CONFIGS)


def _metrics(output: Path, checkpoints: list[Path]) -> list[dict[str, Any]]:
    """Return the last record of each step, from the script's `metrics.jsonl` or else its trainer's log."""
    if (output / "metrics.jsonl").exists():
        records = [row for _, row in read_rows(output / "metrics.jsonl")]
    else:
        states = (try_json(path / "trainer_state.json") for path in (output, *reversed(checkpoints)))
        history: list[Any] = next((state.get("log_history", []) for state in states if state), [])
        records = [{"reward_mean": record.get("reward"), **record} for record in history if "loss" in record]
    by_step = {record["step"]: record for record in records if "step" in record}
    return [by_step[step] for step in sorted(by_step)]
