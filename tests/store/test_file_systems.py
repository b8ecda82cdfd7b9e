"""File systems that lack a kind of link, and those that sometimes give no answer."""

import errno
import multiprocessing
import os
import time
from pathlib import Path

import pytest

from ablate.cli.main import main
from ablate.dependencies.records import Records
from ablate.store import claims, files
from ablate.store.claims import Claims
from ablate.store.root import Store
from ablate.store.runs import RunFolder
from tests.project import TOY
from tests.store.test_store import contend


def refuse(*_, **__):
    raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))


@pytest.fixture
def no_hard_links(monkeypatch):
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "chmod", refuse)


@pytest.fixture
def stale(monkeypatch):
    """Return a function that makes the next calls of `owner.name` fail as they do on NFS."""
    monkeypatch.setattr(files, "PAUSES_SECONDS", (0, 0))

    def arm(owner, name, times):
        real, left = getattr(owner, name), list(range(times))

        def failing(*arguments, **options):
            if left:
                left.pop()
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, failing)

    return arm


def test_without_hard_links_one_of_many_takes_a_claim(tmp_path, no_hard_links):
    context = multiprocessing.get_context("fork")
    for _ in range(3):  # each round's winner dies without letting go
        together, results = context.Barrier(6), context.SimpleQueue()
        takers = [context.Process(target=contend, args=(tmp_path, together, results)) for _ in range(6)]
        for taker in takers:
            taker.start()
        for taker in takers:
            taker.join()
        assert [taker.exitcode for taker in takers] == [0] * 6
        assert sum(results.get() for _ in takers) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "3"]


def test_without_hard_links_a_claim_is_renewed_taken_over_and_released(tmp_path, monkeypatch, no_hard_links):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(claims.socket, "gethostname", lambda: "node7")
        theirs = Claims(tmp_path).take()
    theirs.include(os.getppid())
    long_ago = (time.time() - claims.SILENCE_SECONDS - 1,) * 2
    os.utime(theirs.path, long_ago)
    assert theirs.renew() and Claims(tmp_path).take() is None
    assert Claims(tmp_path).live() == theirs
    os.utime(theirs.path, long_ago)
    ours = Claims(tmp_path).take()
    assert ours.renew() and not theirs.renew()
    ours.release()
    assert Claims(tmp_path).holder() is None


def test_machines_with_and_without_hard_links_exclude_each_other(tmp_path, monkeypatch):
    assert files.create_once(tmp_path / "linked", "first")
    with monkeypatch.context() as without:
        without.setattr(os, "link", refuse)
        assert files.create_once(tmp_path / "renamed", "first")
        assert not any(files.create_once(tmp_path / name, "second") for name in ("linked", "renamed"))
    assert not files.create_once(tmp_path / "renamed", "second")
    assert [files.content_file(path).read_text() for path in tmp_path.iterdir()] == ["first", "first"]


def test_without_hard_links_or_modes_the_rest_of_the_store_works(tmp_path, no_hard_links):
    folder = RunFolder(tmp_path / "run")
    (folder.staging / "ref").mkdir(parents=True)
    for name in ("model.safetensors", "ref/adapter.safetensors"):
        (folder.staging / name).write_text(name)
    folder.checkpoint(1).seal(folder.staging, resumable=True)
    folder.checkpoint(1).copy_to(folder.checkpoint(2))
    folder.checkpoint(2).export_weights(folder.final)
    assert folder.checkpoint(2).damage() is None
    assert (folder.final / "model.safetensors").read_text() == "model.safetensors"
    assert Records(Store(tmp_path)).salt == Records(Store(tmp_path)).salt != ""


def test_without_symbolic_links_a_study_is_refused_at_once_and_an_index_is_built(
    project, monkeypatch, capsys
):
    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.chdir(project.path)
    assert main(list(TOY)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "has no symbolic links" in line and "root=" in line
    assert not list(project.root.iterdir())
    corpus = project.write_rows("corpus.jsonl", [{"contents": "Some words."}])
    assert main(["retriever", f"corpus={corpus.name}", "--index_only"]) == 0


@pytest.mark.parametrize("operation", ["read_bytes", "iterdir"])
def test_a_claim_that_cannot_be_read_is_not_free(tmp_path, stale, operation):
    held = Claims(tmp_path).take()
    stale(Path, operation, times=2)
    assert Claims(tmp_path).holder() == held.holder
    stale(Path, operation, times=3)
    with pytest.raises(OSError, match=f"Stale.*{tmp_path.name}"):
        Claims(tmp_path).take()
    assert list(tmp_path.iterdir()) == [held.path]


def test_a_holder_outlasts_a_stale_handle(tmp_path, stale):
    held = Claims(tmp_path).take()
    stale(os, "utime", times=2)
    assert held.renew()
    stale(os, "truncate", times=2)
    held.release()
    assert Claims(tmp_path).holder() is None


def test_a_record_that_cannot_be_read_is_not_missing(tmp_path, stale):
    folder = RunFolder(tmp_path)
    folder.update(state="diverged")
    stale(Path, "read_bytes", times=2)
    assert folder.record().state == "diverged"
    stale(Path, "read_bytes", times=3)
    with pytest.raises(OSError, match=r"Stale.*state\.json"):
        folder.update(attempts=2)
    assert folder.record().state == "diverged"
