"""The files of other tools. `written_by_tools/README.md` says how the real ones were made."""

import json
import zipfile
from pathlib import Path

import pytest

import ablate
from ablate.store.study import Study
from tests.report.studies import arm_of, warnings_of

WRITTEN = Path(__file__).parent / "written_by_tools"
STRICT, FLEXIBLE = "exact_match (strict-match)", "exact_match (flexible-extract)"
EARLY, LATE = "2030-01-01T10-00-00", "2030-01-02T10-00-00"


def written(tool, folder, pattern="*"):
    return {f"{folder}{path.name}": path.read_bytes() for path in (WRITTEN / tool).glob(pattern)}


def changed(files, part, change):
    return {name: change(content) if part in name else content for name, content in files.items()}


@pytest.fixture
def read(command, source, tmp_path):
    """Imports files, and returns the scores by arm, seed, step, benchmark and metric, and the output."""

    def run(files, *options):
        printed = command("import", source(files), "--out", tmp_path / "study", *options)
        frame = ablate.load(tmp_path / "study").scores[["arm", "seed", "step", "dataset", "metric", "value"]]
        return {tuple(row[:-1]): row[-1] for row in frame.to_numpy().tolist()}, printed

    return run


@pytest.fixture
def refused(command, source, tmp_path):
    return lambda files, *more: command("import", source(files), "--out", tmp_path / "study", *more, status=2)


def first_cell(tmp_path, dataset):
    study = Study.open(tmp_path / "study")
    run = study.plan.runs[0]
    return study.cell_folder(run, next(cell for cell in run.cells if cell.dataset == dataset))


def damage(tmp_path):
    return " ".join(w.message for w in Study.open(tmp_path / "study").plan.warnings if w.code == "unreadable")


def results(score, size=4, model="m"):
    sizes = {"sums": {"effective": size}}
    return json.dumps({"results": {"sums": {"acc,none": score}}, "n-samples": sizes, "model_name": model})


def samples(scores):
    rows = ({"doc_id": i, "filter": "none", "metrics": ["acc"], "acc": acc} for i, acc in enumerate(scores))
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def test_lm_eval_gives_each_filter_and_each_question(read, tmp_path):
    scores, printed = read(written("lm_eval", "ckpt__plain_s1__checkpoint-50/"))
    expected = {("sums", STRICT): 0.5, ("sums", FLEXIBLE): 0.75, ("pick", "f1"): 0}
    expected |= {("pick", "acc"): 0.75, ("pick", "acc_norm"): 0.75}
    assert scores == {("ckpt/plain", 1, 50, *key): value for key, value in expected.items()}
    sums = first_cell(tmp_path, "sums")
    assert sums.scores().metrics == {STRICT: [1, 1, 0, 0], FLEXIBLE: [1, 1, 1, 0]}
    assert [(t["prompt"], t["turns"][0]["text"]) for t in sums.traces()][2] == ("3+3=", "It is 6")
    assert list(first_cell(tmp_path, "pick").scores().metrics) == ["acc", "acc_norm"]
    assert "on pick, the paired interval of f1" in printed


def test_samples_alone_give_the_scores_of_their_results(read):
    scores, _ = read(written("lm_eval", "plain/", "samples_sums*"))
    assert scores == {("plain", 0, 0, "sums", STRICT): 0.5, ("plain", 0, 0, "sums", FLEXIBLE): 0.75}


def test_samples_widen_the_interval_by_the_noise_of_the_questions(imported, source):
    answers = {"a": [[1, 1, 1, 0], [1, 1, 0, 0]], "b": [[0, 0, 0, 1], [0, 0, 1, 1]]}
    runs = {f"{arm}_s{seed}": each for arm in answers for seed, each in enumerate(answers[arm])}
    alone = imported(source({f"{run}/results_{EARLY}.json": results(sum(a) / 4) for run, a in runs.items()}))
    paired = imported(source({f"{run}/samples_sums_{EARLY}.jsonl": samples(a) for run, a in runs.items()}))
    narrow, wide = (arm_of(summary, "b")["vs_baseline"] for summary in (alone, paired))
    assert wide["delta"] == narrow["delta"] == -0.25
    assert wide["ci"][0] < narrow["ci"][0]


def test_a_groups_questions_are_those_of_its_tasks(read, tmp_path):
    content = {
        "results": {task: {"acc,none": acc} for task, acc in {"exams": 0.75, "art": 0, "law": 1}.items()},
        "group_subtasks": {"exams": ["inner"], "inner": ["art", "law"]},
    }
    files = {f"a/samples_art_{EARLY}.jsonl": samples([0]), f"a/samples_law_{EARLY}.jsonl": samples([1, 1, 1])}
    scores, _ = read(files | {f"a/results_{EARLY}.json": json.dumps(content)})
    assert scores == {("a", 0, 0, "exams", "acc"): 0.75}
    assert first_cell(tmp_path, "exams").scores().ids == ["art/0", "law/0", "law/1", "law/2"]


@pytest.mark.parametrize(("size", "kept"), [(4, 0.75), (2, 0.5)], ids=["a retry", "a smoke test"])
def test_of_retries_the_largest_and_then_the_latest_counts(read, size, kept):
    files = {f"a/results_{EARLY}.json": results(0.5), f"a/results_{LATE}.json": results(0.75, size)}
    scores, printed = read(files)
    assert (list(scores.values()), "a retry of sums" in printed) == ([kept], True)


def test_another_revision_of_a_model_is_no_retry(refused):
    files = {
        f"a/results_{time}.json": json.dumps(
            json.loads(results(acc)) | {"config": {"model_args": f"revision={acc}"}}
        )
        for time, acc in ((EARLY, 0.5), (LATE, 0.75))
    }
    assert "acc of a is 0.75, but 0.5 in" in refused(files)


def test_arms_that_lm_eval_prompted_in_other_ways_are_pointed_out(imported, source):
    files = written("lm_eval", "a/", "results*") | written("lm_eval", "b/", "results*")
    files = changed(files, "b/", lambda c: c.replace(b'"chat_template": null', b'"chat_template": "x"'))
    assert "apply_chat_template" in warnings_of(imported(source(files)))["different_evaluation"]


def test_another_model_is_no_retry(read, refused):
    files = {f"a/results_{EARLY}.json": results(0.5), f"a/results_{LATE}.json": results(0.75, model="n")}
    assert "tell them apart" in refused(files, "--pattern", "{arm}/results_*")
    assert {key[0]: value for key, value in read(files)[0].items()} == {"a/m": 0.5, "a/n": 0.75}


@pytest.mark.parametrize(
    "cut", [lambda content: content[:-100], lambda content: b"".join(content.splitlines(True)[:-1])]
)
def test_cut_samples_are_named_and_give_no_score_of_their_own(read, tmp_path, cut):
    files = written("lm_eval", "a/") | written("lm_eval", "b/", "samples_sums*")
    scores, _ = read(changed(files, "samples_sums", cut))
    assert scores["a", 0, 0, "sums", STRICT] == 0.5
    assert {key[0] for key in scores} == {"a"}
    assert first_cell(tmp_path, "sums").scores() is None
    assert "a/samples_sums" in damage(tmp_path)
    assert "b/samples_sums" in damage(tmp_path)


def test_lighteval_gives_its_tasks_and_each_question(read, tmp_path):
    files = {
        f"results/me/plain_s1/results_{EARLY}.json": "results.json",
        f"details/me/plain_s1/{EARLY}/details_sums|0_{EARLY}.parquet": "details.parquet",
    }
    files = {name: (WRITTEN / "lighteval" / stored).read_bytes() for name, stored in files.items()}
    scores, printed = read(
        changed(files, "results", lambda c: c.replace(b'better": true', b'better": false'))
    )
    assert scores == {("me/plain", 1, 0, "sums", "em"): 0.75}
    assert first_cell(tmp_path, "sums").scores().metrics == {"em": [1, 1, 1, 0]}
    assert "compared on em; lower is better" in printed


def test_inspects_json_is_named_for_its_model(read, tmp_path):
    assert read(written("inspect", "", "*.json"))[0] == {("mockllm/model", 0, 0, "sums", "accuracy"): 0.5}
    assert first_cell(tmp_path, "sums").scores().metrics == {"accuracy": [1, 1, 0, 0]}


def test_inspects_archive_gives_each_scorer_and_each_question_once(read, tmp_path):
    scores, _ = read(written("inspect", "plain_s3/", "*.eval"))
    expected = {"accuracy (match)": 0.5, "accuracy (includes)": 0.75}
    assert scores == {("plain", 3, 0, "sums", name): value for name, value in expected.items()}
    cell = first_cell(tmp_path, "sums")
    assert cell.scores().metrics["accuracy (includes)"] == [1, 1, 1, 0]
    assert [(t["prompt"], t["turns"][0]["text"]) for t in cell.traces()][2] == ("3+3", "6 or so")


def test_inspects_unfinished_and_damaged_logs_are_named(read, source, tmp_path):
    log = json.loads(*written("inspect", "", "*.json").values())
    with zipfile.ZipFile(source({"a/.keep": ""}) / f"a/{EARLY}_sums.eval", "w", zipfile.ZIP_DEFLATED) as old:
        old.writestr("header.json", json.dumps(log))
    with zipfile.ZipFile(source({"b/.keep": ""}) / f"b/{EARLY}_sums.eval", "w") as begun:
        begun.writestr("_journal/start.json", json.dumps({"eval": log["eval"]}))
    files = changed(written("inspect", "c/", "*.eval"), "c/", lambda content: content[:9000])
    files |= changed(written("inspect", "d/", "*.eval"), "d/", lambda c: c[:-1500] + b"x" * 50 + c[-1450:])
    files |= changed(written("inspect", "e/", "*.json"), "e/", lambda c: c.replace(b'"success"', b'"error"'))
    assert read(files)[0] == {("a", 0, 0, "sums", "accuracy"): 0.5}
    assert all(f"full: {arm}/" in damage(tmp_path) for arm in "bcde")


def test_tensorboards_tags_get_their_slashes_back(read, tmp_path):
    files = written("tensorboard", "")
    for tag in "val-core_openai_gsm8k_acc_mean@1", "train_rewards_format_mean", "critic_rewards_mean (1)":
        files[f"run-plain_s1-tag-{tag}.csv"] = "Wall time,Step,Value\n1.5,100,0.5\n"
    scores, _ = read(files)
    assert scores["plain", 1, 100, "eval", "accuracy"] == pytest.approx(0.6)
    assert scores["plain", 1, 100, "openai_gsm8k", "acc/mean@1"] == 0.5
    assert set(ablate.load(tmp_path / "study").training["metric"]) == {"rewards/format/mean", "reward_mean"}


def test_a_scalar_with_a_blank_value_is_named(read, tmp_path):
    read({"run-a-tag-eval_em.csv": "Wall time,Step,Value\n1.5,50,0.5\n2.5,100,\n"})
    assert "run-a-tag-eval_em.csv:3: has no value" in damage(tmp_path)


def test_a_scalar_without_its_tag_needs_a_name(read, refused):
    files = {"plain_s1.csv": "Wall time,Step,Value\n1.5,100,0.5\n"}
    assert "name it with --metric" in refused(files)
    assert read(files, "--metric", "em")[0] == {("plain", 1, 100, "eval", "em"): 0.5}


def verl_log(*steps):
    lines = ["\x1b[36m(TaskRunner pid=7)\x1b[0m 'total_training_steps': 20", "step: 3 - not a metric"]
    for step, score in steps:
        lines += [
            f"Training Progress:  50%|#####     | {step}/20 [00:10<00:10,  1.00s/it]\r"
            f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - actor/lr:np.float64(1e-06) - timing_s/step:4.5"
            f" - critic/rewards/mean:-0.5 - val-core/openai/gsm8k/acc/mean@1:{score}"
        ]
    return "\n".join(lines) + "\n"


def test_verls_console_gives_scores_and_the_training_log(read, tmp_path):
    scores, _ = read({"plain_s1/train.log": verl_log((10, "np.float64(0.25)"), (20, "0.5 [repeated 2x]"))})
    assert scores == {("plain", 1, step, "openai/gsm8k", "acc/mean@1"): step / 40 for step in (10, 20)}
    training = ablate.load(tmp_path / "study").training.query("step == 20")
    logged = dict(zip(training["metric"], training["value"], strict=True))
    assert logged == {"learning_rate": 1e-6, "reward_mean": -0.5, "timing_s/step": 4.5}


def test_a_verl_run_that_stopped_early_does_not_count(imported, source):
    files = {"a_s1.log": verl_log((10, 0.25), (20, 0.5)), "a_s2.log": verl_log((10, 0.25))}
    summary = imported(source(files))
    assert (summary["horizon"], "a/seed2" in warnings_of(summary)["unfinished_runs"]) == (20, True)


def test_two_verl_runs_in_one_log_are_refused(refused):
    assert "training starts again" in refused({"a.log": verl_log((0, 0.1), (20, 0.5), (0, 0.1), (20, 0.3))})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("{}.log", verl_log((10, 0.25), (20, 0.75))),
        ("run-{}-tag-eval_acc.csv", "Wall time,Step,Value\n1,10,0.25\n2,20,0.75\n"),
    ],
)
def test_a_log_cut_within_its_last_number_loses_only_that(read, tmp_path, name, text):
    scores, _ = read({name.format("a"): text, name.format("b"): text[:-2]})
    assert {key[:3]: v for key, v in scores.items()} == {
        ("a", 0, 10): 0.25,
        ("a", 0, 20): 0.75,
        ("b", 0, 10): 0.25,
    }
    assert "seems cut short" in damage(tmp_path)


def by_run(scores):
    return {key[:2]: value for key, value in scores.items()}


@pytest.mark.parametrize(
    "save",
    [str, lambda text: f"My chart\n\n{text}".replace(",", ";").replace(".", ",").encode("utf-16")],
    ids=["plain", "from a spreadsheet"],
)
def test_a_charts_runs_of_one_name_are_seeds(read, save):
    scores, printed = read(
        {"chart.csv": save("Step,a - eval/acc,b - eval/acc,a - eval/acc\n9,0.5,0.25,0.75\n")}
    )
    assert by_run(scores) == {("a", 0): 0.5, ("a", 1): 0.75, ("b", 0): 0.25}
    assert "several runs are named a." in printed


@pytest.mark.parametrize(
    "header", ["a_s1 - eval/f1,a_s1 - eval/f1,b - eval/f1", "a - eval/f1,a - eval/f1,a - eval/em"]
)
def test_a_charts_runs_that_cannot_be_told_apart_are_refused(refused, header):
    assert "cannot be told apart" in refused({"chart.csv": f"Step,{header}\n9,0.5,0.25,0.75\n"})


def test_a_chart_grouped_by_config_keys_names_arm_and_seed(read):
    run = "beta: 0.1, seed: 2"
    header = f'global_step,"{run} - _step","{run} - _step__MIN","{run} - _step__MAX","{run} - eval/acc"'
    scores, printed = read({"chart.csv": f"{header}\n9,3.5,3,4,0.5\n"})
    assert (by_run(scores), "mean of a group" in printed) == ({("beta=0.1", 2): 0.5}, False)


def runs_table(name, seed_key="seed"):
    lines = [
        f"Name,State,Runtime,run_name,output_dir,reward,weights,lr,{seed_key},train_loss,train/global_step,eval/acc"
    ]
    for n, (reward, seed) in enumerate([("f1", 1), ("f1", 2), ("em", 1), ("em", 2)], 1):
        cells = f"{900 + n},,out/{n},{reward},[{reward}],{'1e-06' if n < 3 else '0.000001'},{seed},0.{n % 3}"
        lines.append(f"{name.format(n=n, seed=seed)},finished,{cells},100,0.{n}")
    return {"runs.csv": "\n".join(lines) + "\n"}


@pytest.mark.parametrize(
    ("name", "seed_key"),
    [("sunny-wave-{n}", "seed"), ("trainer_output", "seed"), ("grpo_s{seed}", "data.seed")],
)
def test_a_table_of_runs_takes_its_arms_from_the_config(read, name, seed_key):
    scores, printed = read(runs_table(name, seed_key))
    assert by_run(scores) == {
        ("reward=f1", 1): 0.1,
        ("reward=f1", 2): 0.2,
        ("reward=em", 1): 0.3,
        ("reward=em", 2): 0.4,
    }
    assert "told apart by reward and weights." in printed


def test_a_tidy_table_with_wandbs_columns_keeps_its_names(read):
    table = "name,state,runtime,metric,value\na_s1,finished,9,em,0.5\na_s1,finished,9,f1,0.75\n"
    assert read({"runs.csv": table})[0] == {("a", 1, 0, "eval", "em"): 0.5, ("a", 1, 0, "eval", "f1"): 0.75}


def test_runs_without_seeds_are_numbered(read):
    scores, printed = read(runs_table("sunny-wave-{n}", "job_id"))
    assert set(by_run(scores)) == {(f"reward={reward}", seed) for reward in ("f1", "em") for seed in (0, 1)}
    assert "has no seeds" in printed


def test_the_user_chooses_the_keys_of_the_arms(read, refused):
    files = runs_table("try{n}")
    assert "did you mean weights?" in refused(files, "--arms_by", "weight")
    assert {key[0] for key in read(files)[0]} == {"try1", "try2", "try3", "try4"}
    assert {key[0] for key in read(files, "--arms_by", "weights")[0]} == {"weights=[f1]", "weights=[em]"}


def test_runs_of_one_name_with_other_settings_are_pointed_out(read):
    table = "Name,State,Runtime,beta,_step,eval/acc\na_s1,finished,9,0.1,5,0.5\na_s2,finished,9,0.2,5,0.25\n"
    assert "the runs named a are one arm, but differ in beta" in read({"runs.csv": table})[1]


def test_a_table_of_runs_is_read_as_a_spreadsheet_saves_it(read, tmp_path):
    plain = runs_table("sunny-wave-{n}")
    header, *rows = (
        plain["runs.csv"].replace(",", ";").replace("0.", "0,").replace(";90", ";1,90").splitlines()
    )
    saved = "\r\n".join(["sep=;", header, ";;s;;;;;;;;;share", *rows, ""]).encode("utf-8-sig")
    assert read(plain)[0] == read({"runs.csv": saved})[0]
    assert "runs.csv:3: names no run" in damage(tmp_path)


@pytest.mark.parametrize(
    ("cell", "named"), [("", "the run a_s2 has no value"), ("#DIV/0!", "'#DIV/0!' is not a number")]
)
def test_a_charts_run_without_a_score_is_named_in_every_report(read, tmp_path, cell, named):
    scores, _ = read({"chart.csv": f"Step,a_s1 - eval/acc,a_s2 - eval/acc\n9,0.5,{cell}\n"})
    assert (by_run(scores), named in damage(tmp_path)) == ({("a", 1): 0.5}, True)


def test_a_question_without_a_score_is_named(read, tmp_path):
    scores, _ = read({f"a/samples_sums_{EARLY}.jsonl": samples([1, 0, None])})
    assert (list(scores.values()), "leave out 1 question" in damage(tmp_path)) == ([0.5], True)


def test_damaged_and_unknown_files_cost_no_other_score(read, tmp_path):
    files = written("lm_eval", "a_s1/") | changed(
        written("lm_eval", "a_s2/", "results*"), "", lambda c: c[:99]
    )
    files |= {"notes.txt": b"\xff\x00\x93", "weights.bin": b"\x00", "chart.csv": "Step,a - x,a - x\n"}
    scores, printed = read(files | {"b.eval": b"", f"c/results_{EARLY}.json": "[]"})
    assert {key[:2] for key in scores} == {("a", 1)}
    assert all(name in damage(tmp_path) for name in ("a_s2/results_", "b.eval", "chart.csv: has no rows"))
    assert all(name in printed for name in ("notes.txt", "weights.bin", "c/results_"))
