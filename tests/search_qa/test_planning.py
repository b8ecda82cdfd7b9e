import pytest

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.spec.errors import UserError
from tests.tiny_models import save_model

pytestmark = pytest.mark.usefixtures("preflight_in_process")

OWN = (
    "task=search_qa",
    "task.data=qa.jsonl",
    "task.eval_data=qa.jsonl",
    "task.retriever.corpus=corpus.jsonl",
)
REMOTE = ("task=search_qa", "task.retriever.kind=remote")


@pytest.fixture
def project(project):
    project.write_rows("qa.jsonl", [{"question": "Who?", "golden_answers": ["Me"]}])
    project.write_rows("blind.jsonl", [{"question": "Who?"}])
    project.write_rows("corpus.jsonl", [{"contents": "Me\nIt is me."}])
    return project


def ids(project, *overrides):
    (run,) = project.plan(*overrides).plan.runs
    return {"start": run.start, "run": run.id, "start cell": run.start_cells[0].id, "cell": run.cells[0].id}


def changed(before, after):
    return [name for name in before if before[name] != after[name]]


def test_a_changed_corpus_or_top_k_gives_new_runs_and_evaluations(project):
    before = ids(project, *OWN)
    assert changed(before, ids(project, *OWN, "task.retriever.top_k=5")) == ["run", "start cell", "cell"]
    assert changed(before, ids(project, *OWN, "task.eval_retriever.top_k=5")) == ["start cell", "cell"]
    project.write_rows("corpus.jsonl", [{"contents": "Me\nIt is you."}])
    assert changed(before, ids(project, *OWN)) == ["run", "start cell", "cell"]


def test_an_address_is_no_part_of_an_id_and_a_label_is(project):
    small = (*REMOTE, "task.data=qa.jsonl")
    fixed = (*small, "task.retriever.url=http://127.0.0.1:1")
    before = ids(project, *fixed)
    moved = (*small, "task.retriever.url=service:wiki", "launcher.services.wiki.command='serve {port}'")
    assert ids(project, *moved, "task.retriever.api=batch_search", "task.retriever.timeout=1") == before
    probes = [project.plan(*where, probe=True).plan.runs[0].id for where in (fixed, moved)]
    assert probes[0] == probes[1]
    assert changed(before, ids(project, *moved, "task.retriever.label=wiki18")) == [
        "run",
        "start cell",
        "cell",
    ]


def test_an_encoder_or_a_url_implies_the_kind_and_a_swept_kind_wins(project):
    encoder = f"task.retriever.encoder={save_model(project.path / 'encoder')}"
    lexical, dense = project.plan(*OWN, encoder, "task.retriever.kind=bm25,dense").plan.runs
    assert (lexical.id, dense.id) == (ids(project, *OWN)["run"], ids(project, *OWN, encoder)["run"])
    assert (
        len({lexical.id, dense.id, ids(project, *OWN, "task.retriever.url=http://127.0.0.1:1")["run"]}) == 3
    )


def test_the_sweep_of_shapes(project, shared_data):
    qa = shared_data / "qa"
    real = (f"task.benchmark_folder={qa}", f"task.retriever.corpus={qa}/corpus.jsonl", "task.data=qa.jsonl")
    plan = project.plan("sweep=search_shapes", "train.max_steps=30", *real).plan
    assert (len({run.id for run in plan.runs}), plan.blocks[0].metric) == (9, "avg_em")
    assert {(cell.step, cell.dataset) for cell in plan.runs[0].cells} == {
        (step, file.stem)
        for step in (10, 20, 30)
        for file in qa.glob("*.jsonl")
        if "train" not in file.name and file.stem != "corpus"
    }


def test_a_benchmark_without_answers_is_pointed_out(project):
    warnings = project.plan(*OWN, "task.eval_data=blind.jsonl").plan.warnings
    (warning,) = (notice for notice in warnings if notice.code == "suspect_rows")
    assert warning.message.startswith("blind.jsonl: 1 of 1 questions have no golden_answers")


def test_presets_name_the_hubs_splits_or_a_folders_files(project):
    def benchmarks(*overrides):
        composer = Composer(project.path)
        return composer.config(single_changes(list(overrides), composer.groups)).eval.benchmarks

    wiki = ("task=search_qa_wiki", "task.retriever.url=http://127.0.0.1:1")
    assert len(benchmarks(*wiki)) == 7
    assert benchmarks(*wiki)["musique"] == "RUC-NLPIR/FlashRAG_datasets:musique:dev"
    files = [project.write(f"sets/{name}", "") for name in ("musique/dev.jsonl", "nq.parquet")]
    project.write("sets/musique/train.jsonl", "")
    local = (*wiki, f"task.benchmark_folder={project.path}/sets")
    assert list(benchmarks(*local, "task.benchmarks=[musique,nq]").values()) == list(map(str, files))
    with pytest.raises(UserError, match=r"has neither triviaqa/test\.jsonl nor triviaqa\.jsonl"):
        benchmarks(*local)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*OWN, "task.data=blind.jsonl"), "blind.jsonl: row 0 has no golden_answers"),
        (OWN[:3], "the built-in corpus of invented facts cannot answer"),
        ((OWN[0], *OWN[2:]), "the built-in questions are not about task.retriever.corpus; set task.data"),
        ((*OWN[:2], OWN[3]), "not about task.retriever.corpus; set task.eval_data"),
        ((*OWN, "task.retriever.corpus=qa.jsonl"), "qa.jsonl:1: a passage needs text under `contents`"),
        ((*OWN, "task.retriever.kind=dense"), "kind=dense needs an encoder"),
        ((*OWN, "task.eval_retriever.kind=dense"), "task.eval_retriever: kind=dense needs an encoder"),
        ((*OWN, "task.retriever.top_k=0"), "task.retriever.top_k=0"),
        ((*OWN, "task.benchmarks=[hotpot]"), "no preset hotpot; did you mean hotpotqa"),
        (REMOTE, "kind=remote needs a url"),
        ((*REMOTE, "task.retriever.url=127.0.0.1:1"), "expected http://HOST:PORT"),
        ((*REMOTE, "task.retriever.url=service:wiki"), "launcher.services has no wiki"),
    ],
)
def test_mistakes_are_named_while_planning(project, overrides, message):
    with pytest.raises(UserError, match=message):
        project.plan(*overrides)


@pytest.mark.parametrize(
    "override",
    [
        "task.retriever.url='http://me:s3cret@127.0.0.1:1'",
        "task.retriever.api_key_env=sk-s3cret",
        "launcher.services.wiki.command='serve {port} --api-key s3cret'",
    ],
)
def test_a_key_in_the_config_is_refused_and_not_repeated(project, override):
    with pytest.raises(UserError) as refusal:
        project.plan(*REMOTE, "task.retriever.url=http://127.0.0.1:1", override)
    assert "s3cret" not in str(refusal.value)
    assert not any("s3cret" in file.read_text() for file in project.root.rglob("*.json"))
