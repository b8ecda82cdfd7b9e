"""Benchmarks of lm-eval: the real harness, on local files."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from copy import deepcopy

import pytest

import ablate
from ablate.cli.main import main
from ablate.evaluate.harness.model import Answers, HarnessModel
from ablate.evaluate.harness.tasks import Benchmark, Catalogue
from ablate.launch.execution import Execution
from ablate.planning.amend import plan_evaluation
from ablate.planning.identity import ids
from ablate.planning.planner import save
from ablate.planning.preflight import client, process
from ablate.report.build import Report
from ablate.report.render.markdown import markdown
from ablate.report.selection import View
from ablate.rollout.codec import Codec
from ablate.scheduling.graph import graph_of
from ablate.scores.metrics import Metric, choosing_metric
from ablate.spec.config import EvalConfig, ModelConfig
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.trainers.base import Interrupted
from tests.evaluate.harness_tasks import CHOICE, PROMPTS, SUMS, given, write_tasks
from tests.jobs import execute, execute_needed
from tests.project import TOY, Project
from tests.tiny_models import build_model, byte_codec

ARMS = ("train.learning_rate=1e-3,3e-2", "seed=1,2", "train.max_steps=2", "warm_start.steps=100")
ALL = (*TOY, *ARMS, *given("sums", "choice", "text"))
OTHER = "train.learning_rate=0.03"


@pytest.fixture(scope="module", autouse=True)
def task_preflight_in_process():
    """As `preflight_in_process`, for the whole module. lm-eval's own preflight stays a subprocess."""

    def ask(questions, present):
        inputs = present.planned.inputs
        with chdir(present.project):
            found = {key: process.examine(client.Question(**q), inputs) for key, q in questions.items()}
        return {key: facts.model_dump(mode="json") for key, facts in found.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_ask", ask)
        yield


@pytest.fixture
def project(project):
    write_tasks(project)
    return project


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("harness") / "my project")
    write_tasks(project)
    execute_needed(save(project.planned(*ALL)))
    return project


def cell_ids(study):
    return {cell.dataset: cell.id for cell in study.plan.runs[0].cells}


def last_cell(study, name):
    run = study.plan.runs[0]
    return study.cell_folder(run, next(cell for cell in reversed(run.cells) if cell.dataset == name))


def test_the_table_shows_each_metric_beside_the_verdict(finished):
    report = Report.of(finished.study(), View())
    summary, text = report.summary, markdown(report)
    assert (summary["metric"], summary["benchmarks"]) == ("correct", ["test"])
    own = {"sums_exact_match (whole)", "sums_exact_match (first-digit)", "choice_acc", "text_bits_per_byte"}
    assert own <= summary["start"].keys()
    assert not any(name.startswith("avg_") for name in summary["start"])
    changes = summary["arms"][1]["secondary"]["metrics"]
    assert changes["choice_acc"]["covers"] == ["seeds", "questions"]
    assert changes["text_bits_per_byte"]["covers"] == ["seeds"]
    bits = [arm["metrics"]["text_bits_per_byte"] for arm in summary["arms"]]
    assert [found["best"] for found in sorted(bits, key=lambda found: found["mean"])] == [True, False]
    assert "choice (lm-eval, 9 questions)" in text
    assert "seeds only" in text


def test_the_frames_have_its_scores_and_traces(finished):
    results = ablate.load(finished.root / "study")
    traces = results.traces(dataset="choice", arm=OTHER, seed=1)
    scores = results.scores.query("dataset == 'choice' and arm == @OTHER and seed == 1")
    assert list(scores["step"]) == [0, 2]
    assert len(traces) == 9
    assert traces["metrics.acc"].mean() == pytest.approx(scores["value"].iloc[-1])


def test_it_can_give_the_verdict(finished):
    study = finished.plan(*ALL, "eval.metric=text")
    summary = Report.of(study, View(rescore=True)).summary
    assert (summary["metric"], summary["direction"]) == ("text_bits_per_byte", "lower")
    assert not {"not_held_out", "not_rescored"} & {warning["code"] for warning in summary["warnings"]}
    view = View(metric="sums_exact_match_first_digit", lower_is_better=("sums_exact_match_first_digit",))
    summary = Report.of(study, view).summary
    assert (summary["metric"], summary["direction"]) == ("sums_exact_match (first-digit)", "lower")


def test_tuning_keeps_it_and_chooses_on_the_tasks_own_metric(finished):
    tuned = ("tune=[train.learning_rate]", "eval.benchmarks.dev=bench/shots.jsonl", "eval.metric=text")
    (block,) = finished.plan(*ALL, *tuned).plan.blocks
    assert (block.metric, block.datasets) == ("text_bits_per_byte", ["test", "dev"])
    assert choosing_metric(block) == Metric("correct", "correct", ("dev",), "higher")


def test_only_what_the_harness_uses_evaluates_it_again(finished, monkeypatch):
    study, without = finished.study(), finished.plan(*TOY, *ARMS)
    before = cell_ids(study)
    assert [run.id for run in without.plan.runs] == [run.id for run in study.plan.runs]
    assert cell_ids(without) == {"test": before["test"]}
    assert all(job.done() for job in graph_of(finished.plan(*ALL)).values())

    def changed(*overrides):
        now = cell_ids(finished.plan(*ALL, *overrides))
        return {name for name in before if now[name] != before[name]}

    assert changed("eval.temperature=1", "eval.batch_size=2", "eval.lm_eval.sums.batch_size=4") == {"test"}
    assert changed("eval.lm_eval.choice.limit=3", "eval.lm_eval.sums.limit=99") == {"choice"}
    assert changed("eval.limit=10") == {"sums"}
    of_harness = ids.Dependencies.of_harness

    def of_next_version(self, name):
        self.facts.harness[name].version = "9"
        return of_harness(self, name)

    monkeypatch.setattr(ids.Dependencies, "of_harness", of_next_version)
    assert changed() == {"sums", "choice", "text"}


def test_other_commands_take_such_a_study(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(finished.path)
    for words in (
        ["report", "study", "--no_plots", "--rescore"],
        ["export", "study", "--no_plots", "--out", str(tmp_path / "copy")],
        ["gc"],
    ):
        assert not main(words), capsys.readouterr().err
    assert "choice_acc_mean" in (finished.root / "study" / "ablation_table.csv").read_text()
    assert ablate.load(tmp_path / "copy").summary["arms"] == ablate.load("study").summary["arms"]


def test_an_interrupted_cell_goes_on_from_its_answers(finished, monkeypatch):
    unbroken = last_cell(finished.study(), "sums")
    study = finished.plan(*ALL, "eval.lm_eval.sums.limit=6")
    job = next(job for job in graph_of(study).values() if job.stage == "evaluate" and job.step)
    generate, calls = HarnessModel._model_generate, []

    def counted(self, *arguments, **options):
        calls.append(None)
        if len(calls) == 2:
            job.folder.stop_request.touch()
        return generate(self, *arguments, **options)

    monkeypatch.setattr(HarnessModel, "_model_generate", counted)
    monkeypatch.chdir(finished.path)
    with pytest.raises(Interrupted):
        Execution(job, LauncherConfig()).whole()
    job.folder.stop_request.unlink()
    Execution(job, LauncherConfig()).whole()
    assert len(calls) == 6
    assert list(last_cell(study, "sums").traces()) == list(unbroken.traces())[:6]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.benchmarks.x=lm_eval:bench/sum.yaml", "bench/sum.yaml does not exist; did you mean sums.yaml"),
        ("eval.lm_eval.x.limit=3", "eval.lm_eval.x: name one task for it"),
        ("eval.benchmarks.x=lm_eval:a eval.lm_eval.x.num_fewshots=1", "did you mean num_fewshot"),
        (
            "eval.benchmarks.test=lm_eval:gsm8k",
            "eval.benchmarks.test: the task's own scores already have that name",
        ),
        ("eval.benchmarks.x=lm_eval:a eval.server.url=http://127.0.0.1:9", "eval.server.url is refused"),
    ],
)
def test_wrong_settings_are_named(project, overrides, message):
    with pytest.raises(UserError, match=message):
        project.plan(*TOY, *overrides.split())


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setattr("ablate.spec.version.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"eval.benchmarks.sums needs the extra lm-eval.*pip install"):
        project.plan(*TOY, *given("sums"))


def test_a_config_without_it_is_stored_as_before():
    assert "lm_eval" not in EvalConfig(benchmarks={"hard": "hard.jsonl"}).model_dump()
    config = EvalConfig(benchmarks={"hard": "hard.jsonl", "maths": "lm_eval:gsm8k"})
    assert (config.benchmarks, config.lm_eval["maths"].task) == ({"hard": "hard.jsonl"}, "gsm8k")
    assert EvalConfig.model_validate(config.model_dump()) == config


def test_each_option_reaches_the_harness(project, monkeypatch):
    monkeypatch.chdir(project.path)
    model, codec = build_model(max_position_embeddings=256), Codec(deepcopy(byte_codec().tokenizer))
    config = ModelConfig(name="given")

    def played(**options):
        settings = EvalConfig.Harness(file=str(project.path / "bench/sums.yaml"), **options)
        benchmark = Benchmark(Catalogue(settings), project.path / "cache")
        wrapped = HarnessModel(model, codec, config, settings, Answers(None, lambda share: None))
        rows = benchmark.run(wrapped, limit=4)["samples"]["sums"]
        return [(row["arguments"][0][0], row["resps"][0][0]) for row in rows]

    plain = played()
    prompt, answer = next(pair for pair in plain if pair[1][:1].isascii() and pair[1][:1].strip())
    assert played(batch_size=3) == plain
    assert dict(played(think_end_token=answer[0]))[prompt] == answer.split(answer[0])[-1].lstrip()
    assert played(system_instruction="Add.")[0][0] == "Add.1+0="
    turns = played(num_fewshot=1, apply_chat_template=True)[0][0]
    one_turn = played(num_fewshot=1, apply_chat_template=True, fewshot_as_multiturn=False)[0][0]
    assert (turns.count("assistant"), one_turn.count("assistant")) == (2, 1)
    codec.tokenizer.chat_template = "{{ strftime_now('%Y') }}"
    codec = Codec(codec.tokenizer, date="2020-01-02")
    assert played(apply_chat_template=True)[0][0] == "2020"
    project.write("bench/sums.yaml", SUMS + "unsafe_code: true\n")
    assert played(confirm_run_unsafe_code=True) == plain


def harness_command(project, checkpoint, *words):
    """Returns what the real command gives: its results, and its answers to `sums`."""
    out = project.path / "by_harness"
    command = [sys.executable, "-m", "lm_eval", "run", "--model", "hf", "--device", "cpu", "--log_samples"]
    command += ["--model_args", checkpoint, "--output_path", str(out), *words]
    local = {"HF_DATASETS_CACHE": str(project.path / "cache"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, cwd=project.path, env=os.environ | local, check=True, capture_output=True)
    (results,), (samples,) = out.glob("*/results_*.json"), out.glob("*/samples_sums_*.jsonl")
    rows = [json.loads(line) for line in samples.read_text().splitlines()]
    asked = [(row["arguments"]["gen_args_0"]["arg_0"], row["resps"][0][0]) for row in rows]
    return json.loads(results.read_text())["results"], asked[: len(asked) // 2]  # once for each filter


@pytest.mark.slow
def test_the_scores_equal_those_of_the_harness_command(tmp_path):
    project, names = Project(tmp_path / "plain"), ("sums", "choice", "text")
    write_tasks(project)
    project.write("bench/sums.yaml", SUMS + "num_fewshot: 2\n")
    study = project.plan(*TOY, "warm_start.steps=100", "model.lora.rank=2", *given(*names))
    execute_needed(study)
    run = study.plan.runs[0]
    checkpoint = f"pretrained={study.store.start(run.start).final},peft={study.run_folder(run).final}"
    results, asked = harness_command(project, checkpoint, "--tasks", *(f"bench/{n}.yaml" for n in names))
    assert [(t["prompt"], t["turns"][0]["text"]) for t in last_cell(study, "sums").traces()] == asked
    assert any(answer for _, answer in asked)
    assert {name: last_cell(study, name).summary().metrics for name in names} == {
        "sums": {f"exact_match ({f})": results["sums"][f"exact_match,{f}"] for f in ("whole", "first-digit")},
        "choice": {"acc": results["choice"]["acc,none"]},
        "text": {"bits_per_byte": pytest.approx(results["text"]["bits_per_byte,none"], rel=1e-6)},
    }


@pytest.mark.slow
def test_an_edit_to_its_files_evaluates_it_again(project):
    processed = "def rows(data):\n    return data.map(lambda row: {'answer': row['answer'] + ending()})\n"
    project.write("bench/prompts.py", PROMPTS + processed + "def ending():\n    return 'a'\n")
    project.write("bench/sums.yaml", SUMS + "process_docs: !function prompts.rows\n")
    words = (*TOY, "train.max_steps=1", *given("sums"))
    first = save(project.planned(*words))
    execute_needed(first)
    seen = [cell_ids(first)]
    for name, old, new in (
        ("sums.yaml", "max_gen_toks: 4", "max_gen_toks: 3"),
        ("sums.jsonl", "1+0=", "0+1="),
        ("prompts.py", "'a'", "'b'"),
    ):
        path = project.path / "bench" / name
        path.write_text(path.read_text().replace(old, new))
        planned = project.planned(*words)
        assert f"bench/{name} changed" in " ".join(planned.notes)
        seen.append(cell_ids(planned.study))
    assert [len({found[name] for found in seen}) for name in ("test", "sums")] == [1, 4]
    execute_needed(planned.study)
    assert next(last_cell(planned.study, "sums").traces())["target"] == "1b"

    queued = project.plan(*words, "eval.lm_eval.sums.limit=2")
    project.write("bench/sums.yaml", SUMS)
    with pytest.raises(UserError, match=r"a file of .*sums changed after this run was planned"):
        execute(queued, stages=["evaluate"])


@pytest.mark.slow
def test_groups_and_options_on_a_finished_study(project, monkeypatch):
    project.write("bench/again.yaml", CHOICE.replace("task: choice", "task: again"))
    mean = "aggregate_metric_list: [{metric: acc}]"
    project.write("bench/both.yaml", f"group: both\ntask: [choice, again]\n{mean}\n")
    project.write("bench/suite.yaml", "group: suite\ntask: [both, sums]\n")
    execute_needed(save(project.planned(*TOY, "train.max_steps=4")))
    options = ["limit=3", "num_fewshot=1", "apply_chat_template=true", "gen_kwargs.max_gen_toks=2"]
    added = [*given("suite"), *(f"eval.lm_eval.suite.{option}" for option in options), "eval.every=2"]
    monkeypatch.chdir(project.path)
    study = save(plan_evaluation(project.study(), added, dry_run=False))
    assert not [job for job in graph_of(study).values() if job.stage != "evaluate" and not job.done()]
    execute_needed(study)
    scores = ablate.load("study").scores.query("dataset == 'suite'")
    assert set(scores["step"]) == {0, 2, 4}
    assert set(scores["metric"]) == {"both_acc", "sums_exact_match (whole)", "sums_exact_match (first-digit)"}
    cell = last_cell(study, "suite")
    assert cell.scores().ids == [f"{task}/{n}" for task in ("choice", "again", "sums") for n in range(3)]
    assert [value is None for value in cell.scores().metrics["both_acc"]] == [False] * 6 + [True] * 3
    prompt = list(cell.traces())[-1]["prompt"]
    assert (prompt.count("="), prompt.count("assistant")) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "option", "message"),
    [
        (SUMS.replace("sums.jsonl", "gone.jsonl"), "limit=1", "its data cannot be loaded.*gone.jsonl"),
        (SUMS + "unsafe_code: true\n", "limit=1", "set eval.lm_eval.own.confirm_run_unsafe_code=true"),
        (CHOICE, "gen_kwargs.top_k=2", "generates no text, so eval.lm_eval.own.gen_kwargs has no effect"),
        (SUMS, "gen_kwargs.max_gen_toks=128", "leave no room in the model's context of 128"),
        pytest.param(SUMS, "gen_kwargs.temperature=1", "gen_kwargs.do_sample=true", marks=pytest.mark.soak),
        pytest.param(SUMS, "gen_kwargs.max_new_tokens=9", "gen_kwargs.max_gen_toks", marks=pytest.mark.soak),
        pytest.param(SUMS, "gen_kwargs.top_kk=2", "did you mean top_k", marks=pytest.mark.soak),
    ],
    ids=["data", "unsafe", "unused option", "context", "greedy", "length twice", "unknown option"],
)
def test_a_task_that_cannot_run_is_refused_in_planning(project, task, option, message):
    project.write("bench/own.yaml", task)
    with pytest.raises(UserError, match=f"^eval.benchmarks.own: .*{message}") as raised:
        project.plan(*TOY, *given("own"), f"eval.lm_eval.own.{option}")
    assert "\n" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "message"),
    [("gsm8kk", "no task or group gsm8kk; did you mean gsm8k"), ("gsm8k", "its data cannot be loaded")],
)
def test_a_built_in_task_is_looked_up_and_fetched_in_planning(project, monkeypatch, name, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(project.path / "empty"))
    with pytest.raises(UserError, match=message):
        project.plan(*TOY, f"eval.benchmarks.maths=lm_eval:{name}")


@pytest.mark.slow
@pytest.mark.soak
def test_a_built_in_task_runs_by_its_name(project, monkeypatch):
    """`datasets` takes a folder that is named like the hub's data set in its place."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(project.path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", project.path / "cache")
    rows = [{"question": f"{n}+1?", "answer": f"#### {n + 1}"} for n in range(3)]
    for split in ("train", "test"):
        project.write_rows(f"openai/gsm8k/{split}.jsonl", rows)
    files = "[{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]"
    project.write(
        "openai/gsm8k/README.md", f"---\nconfigs: [{{config_name: main, data_files: {files}}}]\n---\n"
    )
    options = ("eval.lm_eval.gsm8k.num_fewshot=1", "eval.lm_eval.gsm8k.gen_kwargs.max_gen_toks=4")
    words = (*TOY, "eval.benchmarks.gsm8k=lm_eval:gsm8k", *options, "eval.metric=gsm8k")
    queued = project.plan(*words)
    project.write_rows("openai/gsm8k/test.jsonl", rows[:2])
    shutil.rmtree(project.path / "cache")  # as when the hub has a new revision
    with pytest.raises(UserError, match=r"the data of eval\.benchmarks\.gsm8k changed"):
        execute_needed(queued)
    study = project.plan(*words)
    assert execute_needed(study)["metric"] == "gsm8k_exact_match (strict-match)"
    assert last_cell(study, "gsm8k").summary().n == 2


def test_a_dry_run_imports_neither_torch_nor_numpy(finished):
    words = ["-m", *ALL, "--dry_run"]
    code = f"import sys; from ablate.cli.main import main; main({words}); print(sorted(sys.modules))"
    ended = subprocess.run([sys.executable, "-c", code], cwd=finished.path, capture_output=True, text=True)
    assert "Nothing was started" in ended.stdout, ended.stderr
    assert not [name for name in ("'torch'", "'numpy'", "'lm_eval'") if name in ended.stdout]
