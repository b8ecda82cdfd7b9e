"""`import`, `export` and `report` replace what they wrote, and no file of the user's."""

import tarfile

import pytest

from tests.project import CHECKOUT
from tests.report.studies import answers, log

NOTES = [
    *("notes.md", "a/notes.md", "a/seed42/notes.md", "a/seed42/step_100/test/notes.md"),
    *("b/seed42/notes.md", "start_policy/notes.md", "csv/mine.csv", "plots/mine.png"),
]
TWO_ARMS = "arm,seed,step,dataset,em\na,42,0,test,0.1\na,42,100,test,0.5\nb,42,100,test,0.6\n"


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def mine(folder):
    return {name for name, content in files(folder).items() if content == b"mine"}


def test_importing_again_keeps_the_users_files_at_any_depth(command, source, tmp_path):
    out, notes = tmp_path / "study", [*NOTES, "a/seed42/config.json", "a/seed42/step_100/test/scores.json"]
    notes.append("a/seed42/metrics.jsonl")  # where an import of a log would have written
    command("import", source({"t.csv": TWO_ARMS}), "--out", out)
    put(out, notes)
    command("import", source({"t.csv": TWO_ARMS.replace("b,42", "c,42")}), "--out", out)
    assert mine(out) == set(notes)
    assert list(files(out / "b")) == ["seed42/notes.md"]


@pytest.mark.parametrize("name", ["c", "c/seed42/state.json"])
def test_an_import_that_needs_the_place_of_a_users_file_changes_nothing(command, source, tmp_path, name):
    out = tmp_path / "study"
    command("import", source({"t.csv": TWO_ARMS}), "--out", out)
    put(out, [name])
    before, again = files(out), source({"t.csv": TWO_ARMS.replace("b,42", "c,42")})
    assert f"did not write {name}," in command("import", again, "--out", out, status=2)
    assert files(out) == before


def test_an_import_follows_no_link_out_of_its_folder(command, source, tmp_path):
    out, folder = tmp_path / "study", source({"t.csv": TWO_ARMS})
    command("import", folder, "--out", out)
    (out / "b").symlink_to((out / "b").rename(tmp_path / "kept"))
    before = files(tmp_path / "kept")
    assert "did not write b," in command("import", folder, "--out", out, status=2)
    assert files(tmp_path / "kept") == before


def test_exporting_again_replaces_all_of_its_own_files_and_no_other(build, command, tmp_path):
    for arm in "ab":
        build.run(arm, 42, {100: answers(0.5, 1)}, start=answers(0.3, 0), training=log([0.5]))
    export = ["export", build.study.path, "--no_plots", "--out"]
    command(*export, tmp_path / "copy")
    put(tmp_path / "copy", NOTES)
    for name in ("copy", "fresh"):
        command(*export, tmp_path / name, "--traces", "none")
    assert mine(tmp_path / "copy") == set(NOTES)
    assert files(tmp_path / "copy").keys() == {*NOTES, *files(tmp_path / "fresh")}


@pytest.mark.parametrize(
    "name", ["report.html", "ablation_table.tex", "ablation_summary.json", "csv/a_s42.csv"]
)
def test_a_report_never_writes_over_a_users_file(build, command, tmp_path, name):
    build.arm("a", [0.5])
    put(tmp_path / "paper", [name])
    refusal = command("report", build.study.path, "--no_plots", "--out", tmp_path / "paper", status=2)
    assert "did not write" in refusal
    assert files(tmp_path / "paper") == {name: b"mine"}


def test_a_later_report_keeps_a_users_file_that_has_the_name_of_a_plot(build, command, tmp_path):
    report = ["report", build.arm("a", [0.5]).study.path, "--out", tmp_path / "paper"]
    command(*report, "--no_plots")
    put(tmp_path / "paper", ["plots/differences.png"])
    assert "did not write" in command(*report, status=2)
    command(*report, "--no_plots", "--horizon", "100")
    assert mine(tmp_path / "paper") == {"plots/differences.png"}


def test_an_export_of_the_first_release_is_replaced_around_the_users_files(command, tmp_path):
    with tarfile.open(CHECKOUT / "tests/formats/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    out, arm = tmp_path / "project/exported", "reward.weights.brevity=0"
    notes = [f"{arm}/notes.md", f"{arm}/seed1/step_4/test/notes.md", "start_policy/notes.md"]
    put(out, notes)
    command("export", tmp_path / "project/artifacts/study", "--out", out, "--no_plots", "--traces", "none")
    assert mine(out) == set(notes)
    assert not list(out.rglob("traces*"))
