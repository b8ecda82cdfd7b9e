from tests.report.conftest import build, command, imported

__all__ = ["build", "command", "imported"]
