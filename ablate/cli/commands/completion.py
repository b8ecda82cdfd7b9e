"""`ablate completion SHELL`"""

import argcomplete

from ablate.arguments import Parser
from ablate.cli.commands import command_parser


def build_parser() -> Parser:
    parser = command_parser(
        "completion", epilog='Put this line in ~/.bashrc: eval "$(ablate completion bash)"'
    )
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    return parser


def main(words: list[str]) -> int:
    print(argcomplete.shellcode(["ablate"], shell=build_parser().parse(words).shell))
    return 0
