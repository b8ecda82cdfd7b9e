"""A file of rows that is really a tar archive, as Search-R1's `wiki-18.jsonl.gz` is."""

import io
import json
import tarfile

import pytest

from ablate.retrieval.corpus import read_corpus
from ablate.spec.errors import UserError

TEXTS = [f'"Title {number}"\nSome text on {number**5}.' for number in range(3000)]
ROWS = "".join(json.dumps({"contents": text}) + "\n" for text in TEXTS).encode()


def archive(path, members, form=tarfile.GNU_FORMAT):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=form) as packed:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["wiki-18.jsonl.gz", "wiki-18.jsonl"])
@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_one_file_of_an_archive_is_read(tmp_path, name, form):
    path = archive(tmp_path / name, {"deep/._dump.jsonl": b"\0\5", "deep/" * 30 + "dump.jsonl": ROWS}, form)
    assert [passage.contents for passage in read_corpus(path)] == TEXTS


@pytest.mark.parametrize("first", [ROWS, ROWS.splitlines()[0]], ids=["long", "short"])
def test_no_second_file_is_dropped(tmp_path, first):
    path = archive(tmp_path / "wiki.jsonl.gz", {"a.jsonl": first, "b.jsonl": ROWS})
    with pytest.raises(UserError, match=r"several files \('a.jsonl', 'b.jsonl'\); unpack it"):
        list(read_corpus(path))


@pytest.mark.parametrize(("name", "lost"), [("w.jsonl.gz", 4), ("w.jsonl.gz", 9000), ("w.jsonl", 50_000)])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, name, lost):
    path = archive(tmp_path / name, {"dump.jsonl": ROWS})
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(UserError, match="cut short"):
        list(read_corpus(path))
