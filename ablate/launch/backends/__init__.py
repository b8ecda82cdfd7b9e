"""The places where jobs run. `launcher.kind=NAME` chooses the module NAME here, which sets `BACKEND`."""
