import shutil

import pytest

from ablate.cli.main import main
from ablate.retrieval.factory import index_of
from ablate.spec.schema import Role
from ablate.store.inputs import Inputs
from tests.report.studies import Builder


@pytest.fixture
def study(tmp_path, corpus):
    """One that searches `corpus`, with a hub encoder."""
    study = Builder(tmp_path / "artifacts").arm("a", [0.5]).study
    study.plan.arms[0].setup.eval_inputs = {
        f"data:{corpus}": Inputs(study.store, tmp_path).fingerprint(Role.DATA, str(corpus)),
        "model:owner/encoder": "owner/encoder@c0ffee",
    }
    study.save()
    return study


def kept_after_gc(store, *flags):
    assert main(["gc", f"root={store.root}", "--delete", *flags]) == 0
    return set(store.indexes.glob("*"))


def test_an_index_goes_with_the_last_study_of_its_corpus(study, opened, corpus, reports):
    store = study.store
    opened(), opened(corpus=None)
    used, built_in = index_of(corpus, store).path, index_of(None, store).path
    corpus.write_text('{"contents": "An edit that no study was planned with."}\n')
    opened()
    assert len(set(store.indexes.glob("*"))) == 3
    assert kept_after_gc(store) == {used, built_in}
    shutil.rmtree(study.path)
    assert kept_after_gc(store) == set()
    assert opened().search(["edit"], 1)[0][0].id == "0"  # it is built again


def test_of_a_corpus_in_use_only_the_encoders_of_no_study_go(study, corpus):
    index = index_of(corpus, study.store)
    used, unused = index.dense("f1", "/cache/snapshots/c0ffee"), index.dense("f2", "/models/old")
    kept_after_gc(study.store)
    assert (used.exists(), unused.exists()) == (True, False)


def test_what_the_retriever_command_built_goes_only_when_asked_and_not_while_served(study, corpus):
    shutil.rmtree(study.path)
    assert main(["retriever", f"corpus={corpus}", "--index_only", f"root={study.store.root}"]) == 0
    index = index_of(corpus, study.store)
    assert kept_after_gc(study.store) == {index.path}
    claim = index.serve()
    assert kept_after_gc(study.store, "--indexes") == {index.path}
    claim.release()
    assert kept_after_gc(study.store, "--indexes") == set()
