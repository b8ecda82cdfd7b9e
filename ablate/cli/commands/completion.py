"""`ablate completion SHELL`"""

import argcomplete

from ablate.cli.arguments import Parser


def build_parser() -> Parser:
    parser = Parser("completion", epilog='Put this line in ~/.bashrc: eval "$(ablate completion bash)"')
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    return parser


def main(words: list[str]) -> int:
    print(argcomplete.shellcode(["ablate"], shell=build_parser().parse(words).shell))
    return 0
