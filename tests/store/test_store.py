import multiprocessing
import os
import time

import pytest

from ablate.spec.errors import UserError
from ablate.spec.plan import escape
from ablate.store import claims
from ablate.store.cells import CellFolder
from ablate.store.claims import Claims
from ablate.store.files import replacing, write_json
from ablate.store.root import Store
from ablate.store.runs import RunFolder


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as scratch:
        scratch.write_text("half")
        raise OSError("full")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("a.txt", "old")]


def contend(folder, together, results):
    together.wait()
    results.put(Claims(folder).take() is not None)
    together.wait()  # stay alive until everyone has tried


def test_one_of_many_takes_a_claim_and_a_dead_one_is_taken_over(tmp_path):
    context = multiprocessing.get_context("fork")
    for _ in range(3):  # each round's winner dies without letting go
        together, results = context.Barrier(6), context.SimpleQueue()
        takers = [context.Process(target=contend, args=(tmp_path, together, results)) for _ in range(6)]
        for taker in takers:
            taker.start()
        for taker in takers:
            taker.join()
        assert sum(results.get() for _ in takers) == 1


def test_a_claim_from_another_machine_holds_until_it_is_silent(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(claims.socket, "gethostname", lambda: "node7")
        theirs = Claims(tmp_path).take(slurm_job="12_3")
    assert Claims(tmp_path).take() is None
    long_ago = time.time() - claims.SILENCE_SECONDS - 1
    os.utime(theirs.path, (long_ago, long_ago))
    assert Claims(tmp_path).take().renew()
    assert not theirs.renew()


def test_a_requeued_job_takes_over_from_itself_and_a_released_claim_is_free(tmp_path):
    Claims(tmp_path).take(slurm_job="12_3")
    assert Claims(tmp_path).take(slurm_job="12_4") is None
    Claims(tmp_path).take(slurm_job="12_3").release()
    assert Claims(tmp_path).holder() is None


def test_a_checkpoint_knows_its_damage(tmp_path):
    folder = RunFolder(tmp_path)
    folder.staging.mkdir()
    for name in ("model.safetensors", "optimizer.pt"):
        (folder.staging / name).write_text("12345")
    checkpoint = folder.checkpoint(4)
    checkpoint.seal(folder.staging, resumable=True)
    assert (checkpoint.damage(), checkpoint.resumable) == (None, True)
    (checkpoint.path / "optimizer.pt").write_text("12346")
    assert (checkpoint.damage(), checkpoint.damage(weights_only=True)) == ("optimizer.pt", None)
    checkpoint.drop_training_state()
    assert (checkpoint.damage(), checkpoint.resumable) == (None, False)


def test_an_interrupted_evaluation_keeps_whole_batches(tmp_path):
    cell = CellFolder(tmp_path)
    cell.append([{"n": n} for n in range(5)])
    assert cell.resume(multiple_of=2) == 4
    cell.append([{"n": "new"}])
    cell.close_traces(compress=True)
    assert [trace["n"] for trace in cell.traces()] == [0, 1, 2, 3, "new"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    write_json(tmp_path / ".store" / "format.json", {"format": 2})
    with pytest.raises(UserError, match=r"format\.json has format 2"):
        Store(tmp_path)


def test_names_become_distinct_parts_of_a_path():
    names = ["..", "a/b", "a%2Fb", "a b", ".store", "x" * 300, "x" * 301, "模型=1,b=2"]
    escaped = list(map(escape, names))
    assert len(set(escaped)) == len(names)
    assert not any("/" in name or name.startswith(".") or len(name.encode()) > 255 for name in escaped)
    assert escaped[-1] == names[-1]
