"""`ablate completion SHELL`"""

import argcomplete

from ablate.arguments import Arguments, Parser


def add_arguments(parser: Parser) -> None:
    parser.epilog = 'Put this line in ~/.bashrc: eval "$(ablate completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def main(arguments: Arguments) -> int:
    print(argcomplete.shellcode(["ablate"], shell=arguments.shell))
    return 0
