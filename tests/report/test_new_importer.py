"""An importer is one file, which the core finds by itself."""

import sys

import pytest

from ablate.report import importers
from tests.product.manual import example
from tests.report.studies import arm_of, warnings_of


@pytest.fixture
def add_importer(tmp_path, monkeypatch):
    """Adds the manual's example as `zeta.py`, whose name sorts after those of the built-in importers."""

    def add(suffix):
        code = example("docs/importing.md", "Adding a format")
        (tmp_path / "more").mkdir()
        (tmp_path / "more/zeta.py").write_text(code.replace(".score", suffix))
        monkeypatch.setattr(importers, "__path__", [*importers.__path__, str(tmp_path / "more")])

    yield add
    sys.modules.pop(f"{importers.__name__}.zeta", None)
    vars(importers).pop("zeta", None)


@pytest.mark.parametrize("suffix", [".score", ".csv"])
def test_one_file_adds_a_format_and_comes_before_plain_tables(add_importer, imported, source, suffix):
    add_importer(suffix)
    scores = {"a_s1": "0.25", "a_s2": "0.5", "b_s1": "0.75", "b_s2": "lost"}
    summary = imported(source({f"{run}/step_50{suffix}": f"em {em}\n" for run, em in scores.items()}))
    assert (summary["metric"], summary["horizon"]) == ("em", 50)
    assert arm_of(summary, "a")["metrics"]["em"]["values"] == {"1": 0.25, "2": 0.5}
    assert arm_of(summary, "b")["metrics"]["em"]["values"] == {"1": 0.75}
    assert any(f"b_s2/step_50{suffix}" in warning["message"] for warning in summary["warnings"])
    assert "unreadable" in warnings_of(summary)
