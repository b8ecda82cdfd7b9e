from tests.report.conftest import build, command

__all__ = ["build", "command"]
