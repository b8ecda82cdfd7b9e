import pytest

from ablate.study import facts, preflight


@pytest.fixture(autouse=True)
def preflight_in_process(monkeypatch):
    """These tests have TRL imported already; a subprocess would spend eight seconds doing so again."""

    def ask(questions, store, project):
        inputs = preflight.Inputs(store, project)
        return {
            key: preflight.examine(facts.Question(**q), inputs).model_dump() for key, q in questions.items()
        }

    monkeypatch.setattr(facts, "_ask", ask)
