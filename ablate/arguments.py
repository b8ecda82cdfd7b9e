"""Parses the words of a command line, for the commands and for `ablate.plan`. It imports nothing heavy."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ablate.spec.errors import UserError

if TYPE_CHECKING:
    from ablate.planning.sweep import Request
    from ablate.store.study import Study

Arguments = argparse.Namespace
_CONFIG_FOLDER = (
    "ablate reads your configs from conf/ in the working directory, so move or link your folder there"
)
_FOR_A_STUDY = "run `ablate --cfg job` with the same overrides"
# Hydra's flags, each with what to do where the command does not have it.
_HYDRA_FLAGS = {
    ("--cfg", "-c"): _FOR_A_STUDY,
    ("--resolve",): _FOR_A_STUDY,
    ("--package", "-p"): _FOR_A_STUDY,
    ("--config_name", "-cn"): (
        "save that config as conf/experiment/NAME.yaml, with `# @package _global_` as its first line, "
        "and add +experiment=NAME"
    ),
    ("--config_dir", "-cd", "--config_path", "-cp"): _CONFIG_FOLDER,
    ("--info", "-i"): "`ablate --help` lists the groups and their options, and `--cfg job` prints the config",
    ("--hydra_help",): "see `ablate --help`",
    ("--run", "-r"): "leave it out, since a command without -m is one run",
    ("--shell_completion", "-sc"): "see `ablate completion --help`",
    ("--experimental_rerun",): "run the same command again, and add --retrain to train finished runs again",
}


class Parser(argparse.ArgumentParser):
    """Mistakes give one line, and a flag may be spelled with `_` or `-`."""

    def __init__(self, prog: str = "ablate", **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")

    def parse(self, words: list[str]) -> Arguments:
        """Return the arguments, with the whole line as typed in `command_line`."""
        typed = Arguments(command_line=[*self.prog.split(), *words])
        if self.get_default("root"):  # `root=DIR` means the same to every command
            words = [f"--{word}" if word.startswith("root=") else word for word in words]
        if self.get_default("multirun") is not None:
            self._refuse_hydra_flags(words)
        return self.parse_intermixed_args([_with_underscores(word) for word in words], typed)

    def _refuse_hydra_flags(self, words: list[str]) -> None:
        """Look before argparse does, which would read `-cn` as `-c n`."""
        for word in words:
            flag = _with_underscores(word).partition("=")[0]
            for spellings, instead in _HYDRA_FLAGS.items():
                if flag in spellings and flag not in self._option_string_actions:
                    typed = word.partition("=")[0]
                    raise UserError(f"{typed} is a Hydra flag that ablate does not accept; {instead}")

    def add_root(self) -> None:
        self.add_argument("--root", type=Path, default=Path("artifacts"), help="the folder of studies")

    def add_study(self) -> None:
        self.add_argument("study", metavar="STUDY", help="a study's folder, or its name under the root")
        self.add_root()

    def add_launch_flags(self) -> None:
        self.add_argument(
            "--dry_run", action="store_true", help="check and write the configs, and start nothing"
        )
        self.add_argument(
            "--detach", action="store_true", help="run in the background, even after you log out"
        )

    def add_request(self) -> None:
        """Add the arguments that say which study is meant."""
        add = self.add_argument
        add("overrides", nargs="*", metavar="OVERRIDE", help="KEY=VALUE, in Hydra's grammar")
        add("-m", "--multirun", action="store_true", help="sweep the keys that have several values")
        add("--quick_test", action="store_true", help="train each run for only 10 steps, in a separate study")
        add("--experiments", nargs="+", default=[], metavar="ARM", help="only these arms")
        add("--base_model", metavar="MODEL", help="a hub name or a folder")
        add("--reward_config", type=Path, metavar="F.json", help="weights, and optionally curriculum_steps")
        add("--root", metavar="DIR", help="the folder of studies; the same as root=DIR")

    def add_reuse_flags(self) -> None:
        add = self.add_argument
        add("--reuse", action="store_true", help="keep finished runs whose settings have changed")
        add(
            "--retrain",
            nargs="*",
            metavar="ARM",
            help="train these arms (or all arms) again, even if they have results",
        )

    def add_config_flags(self) -> None:
        add = self.add_argument
        add(
            "-c", "--cfg", choices=["job", "hydra", "all"], metavar="job", help="only print each arm's config"
        )
        add("--resolve", action="store_true", help="with --cfg: check it, and fill in its interpolations")
        add("-p", "--package", metavar="KEY", help="with --cfg: print only this part, such as reward")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON document and nothing else")


def parse_request(overrides: Sequence[str]) -> "Request":
    """Return what a Python caller's words ask for. They may sweep without `-m`."""
    if not isinstance(overrides, list | tuple) or not all(isinstance(word, str) for word in overrides):
        raise UserError(
            f"expected a list of arguments, such as ['reward=a,b', 'seed=1,2'], not {overrides!r}"
        )
    parser = Parser(add_help=False)
    parser.add_request()
    parser.add_reuse_flags()
    for flag in ("--dry_run", "--detach", "--help", "-h", "--version"):
        if flag in map(_with_underscores, overrides):
            raise UserError(
                f"{flag} is for the command line; ablate.plan starts nothing, and ablate.run waits"
            )
    words = list(overrides) if {"-m", "--multirun"} & set(overrides) else ["-m", *overrides]
    return request_of(parser.parse(words), dry_run=False)


def request_of(arguments: Arguments, dry_run: bool) -> "Request":
    """Return what the arguments of `add_request` and `add_reuse_flags` ask for."""
    from ablate.planning import folders
    from ablate.planning.hydra.overrides import quoted
    from ablate.planning.sweep import Request

    for word in (word for word in arguments.overrides if "=" not in word):
        having = [key for key, options in folders.choices(Path.cwd()).items() if word in options]
        if having:
            key = "sweep" if "sweep" in having else having[0]
            raise UserError(f"{word} is not of the form KEY=VALUE; did you mean {key}={word}?")
    # `--experiments A B seed=1` ends in an override. Arms named `key=value` all have the same keys.
    names = arguments.experiments
    keys = [re.findall(r"([^,=]+)=", name) for name in names]
    cut = next((n for n, own in enumerate(keys) if own and own != keys[0]), len(names))
    root = [f"root={quoted(arguments.root)}"] if arguments.root else []
    return Request(
        [*arguments.overrides, *names[cut:], *root],
        multirun=arguments.multirun,
        dry_run=dry_run,
        quick_test=arguments.quick_test,
        reuse=getattr(arguments, "reuse", False),
        retrain=getattr(arguments, "retrain", None),
        experiments=names[:cut],
        base_model=arguments.base_model,
        reward_config=arguments.reward_config,
        command=arguments.command_line,
    )


def open_study(arguments: Arguments) -> "Study":
    from ablate.store.study import Study

    return Study.find(arguments.study, arguments.root)


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    flag, equals, value = word[2:].partition("=")
    return f"--{flag.replace('-', '_')}{equals}{value}"
