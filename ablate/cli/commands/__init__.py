"""One module a command, each with `main(words) -> exit status`."""
