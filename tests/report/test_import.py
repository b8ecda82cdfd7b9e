import json

import pytest

import ablate
from ablate.cli.main import main
from ablate.spec.reader.cells import number
from tests.report.studies import arm_of, warnings_of

TIDY = "arm,seed,step,dataset,metric,value\nf1,1,10,nq,em,0.25\nf1,2,10,nq,em,0.35\nNA,1,10,nq,em,0.5\n"


def scores(summary):
    return {arm["name"]: arm["metrics"][summary["metric"]]["values"] for arm in summary["arms"]}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "content",
    [
        TIDY,
        TIDY.replace("\n", "\r\n").encode("utf-16"),
        TIDY.replace(",", ";").replace(".", ","),
        TIDY.replace("0.25", "25%").replace("0.35", "35.0 %"),
        "My results\n\n" + TIDY.replace("arm,seed", "Arm, Seed").replace(",10,", ",10.0,"),
        TIDY + TIDY,
        TIDY + "Average,,10,nq,em,0.37\n",
        "arm,seed,step,em,comment\nf1,1,10,0.25,ok\nf1,2,10,0.35,ok\nNA,1,10,0.5,ok\n",
    ],
    ids=["plain", "utf-16", "decimal comma", "percent", "title", "joined twice", "average", "wide"],
)
def test_tables_are_read_as_people_save_them(imported, source, content):
    summary = imported(source({"scores.csv": content}) / "scores.csv")
    assert scores(summary) == {"f1": {"1": 0.25, "2": 0.35}, "NA": {"1": 0.5}}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"f1_s7/step_10/nq/metric_score.txt": "em: 0.25\n"}, []),
        ({"f1/seed7/checkpoint-10/nq/metric_score.txt": "em: 0.25\n"}, []),
        ({"f1_s7/nq/2026_05_01_14_46_step10_seed1/metric_score.txt": "em: 0.25\n"}, []),
        ({"csv/f1_s7.csv": "step,nq_em,avg_em,n_complete\n10,0.25,0.25,1\n"}, []),
        (
            {"x/f1/try7/at10/nq.json": '{"em": 0.25}'},
            ["--pattern", "{arm}/try{seed}/at{step}/{dataset}.json"],
        ),
        ({"10-7-f1/nq/metric_score.txt": "em: 0.25\n"}, ["--pattern", "{step}-{seed}-{arm}"]),
        ({"f1_s7.csv": "_step,critic/rewards/mean,val/test_score/nq\n9,0.1,\n10,0.2,0.25\n"}, []),
    ],
)
def test_each_layout_names_arm_seed_step_and_benchmark(imported, source, tmp_path, files, options):
    imported(source(files), importing=options)
    frame = ablate.load(tmp_path / "study").scores
    assert frame[["arm", "seed", "step", "dataset", "value"]].to_numpy().tolist() == [
        ["f1", 7, 10, "nq", 0.25]
    ]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,200.5", 1200.5),
        ("1.200,5", 1200.5),
        ("1\xa0200", 1200),
        ("0,125", 0.125),
        ("1.250", 1.25),
        ("−1e-3", -0.001),
    ],
)
def test_numbers_are_read_in_any_spelling_that_is_clear(text, value):
    assert number(text, "here") == value


def test_names_that_look_the_same_are_one_and_near_misses_are_pointed_out(imported, source):
    summary = imported(source({"t.csv": "arm,seed,em\nf1 only,1,0.1\nf1\xa0only,2,0.2\nF1 only,3,0.3\n"}))
    assert [arm["n"] for arm in summary["arms"]] == [2, 1]
    assert "f1 only and F1 only" in warnings_of(summary)["similar_names"]


def test_plain_metric_names_are_not_taken_for_benchmarks(imported, source):
    summary = imported(source({"a.csv": "step,success_rate,format_rate,avg_turns\n0,0.1,1,2\n5,0.2,1,2\n"}))
    assert summary["start"] == {"success_rate": 0.1, "format_rate": 1, "avg_turns": 2}


def test_the_latest_retry_with_a_score_counts_and_all_else_is_listed(command, source, tmp_path):
    folder = source(
        {
            "nq/nq_2026_05_01_10_00_base/metric_score.txt": "em: 0.1\n",
            "nq/nq_2026_05_02_10_00_base/metric_score.txt": "em: 0.2\n",
            "nq/nq_2026_05_03_10_00_base/config.yaml": "dataset_name: nq\n",
            "notes.txt": "",
        }
    )
    before = snapshot(folder)
    output = command("import", folder, "--out", tmp_path / "study")
    assert "nq_2026_05_01_10_00_base: a retry; nq_2026_05_02_10_00_base counts" in output
    assert "notes.txt: not a known kind" in output
    assert ablate.load(tmp_path / "study").scores["value"].tolist() == [0.2]
    assert snapshot(folder) == before


def test_evaluation_seeds_are_not_training_seeds(imported, source):
    summary = imported(
        source({f"nq/2026_05_01_10_00_base_seed{i}/metric_score.txt": f"em: 0.{i}\n" for i in (2, 4)})
    )
    assert (summary["arms"][0]["n"], summary["arms"][0]["metrics"]["em"]["mean"]) == (1, pytest.approx(0.3))
    assert "repeated_evaluations" in warnings_of(summary)


@pytest.mark.parametrize("cut", ["", "em", "em: ", "em: 0", "em: 0.", "em: 0.39\nf1: 0.4", b"\xff\x00\x9c"])
def test_a_truncated_score_file_is_missing_and_never_a_zero(imported, source, cut):
    summary = imported(source({"a/nq/metric_score.txt": "em: 0.5\nf1: 0.6\n", "b/nq/metric_score.txt": cut}))
    assert scores(summary) == {"a": {"0": 0.5}, "b": {}}
    assert "b/seed0/step_0/nq" in warnings_of(summary)["unreadable"]


@pytest.mark.parametrize("cut", ["20,0", "20,,0", "20,oops,oops\n"])
def test_a_truncated_table_keeps_its_whole_rows_and_names_the_rest(command, source, tmp_path, cut):
    head = "step,em,f1\n10,0.3,0.4\n"
    folder = source({"a_s1.csv": head + "20,0.5,0.6\n", "a_s2.csv": head + cut})
    assert "a_s2.csv:3" in command("import", folder, "--out", tmp_path / "study")
    study = ablate.load(tmp_path / "study")
    assert study.scores.query("seed == 2")["value"].tolist() == [0.3, 0.4]
    assert [(cell["run"], cell["step"]) for cell in study.summary["cells"]["missing"]] == [("a/seed2", 20)]


def test_a_table_cut_within_its_last_number_loses_only_that_number(imported, source):
    summary = imported(source({"a_s1.csv": "step,em,f1\n10,0.3,0.4\n", "a_s2.csv": "step,em,f1\n10,0.5,0"}))
    metrics = summary["arms"][0]["metrics"]
    assert (metrics["em"]["values"], metrics["f1"]["values"]) == ({"1": 0.3, "2": 0.5}, {"1": 0.4})
    assert "a_s2.csv:2: seems cut short" in warnings_of(summary)["unreadable"]


def test_a_run_whose_file_is_unreadable_shows_in_its_arm(imported, source):
    summary = imported(source({"a_s1.csv": "step,em\n10,0.3\n", "a_s2.csv": ""}))
    assert (summary["arms"][0]["n"], summary["arms"][0]["planned"]) == (1, 2)
    assert "a_s2.csv" in warnings_of(summary)["unreadable"]


def test_flashrag_predictions_give_question_scores_and_settings(imported, source):
    files = {}
    for arm, top_k, marks in [("a", 3, [1, 0, 0]), ("b", 5, [1, 1, 0])]:
        items = [
            {"id": i, "question": "?", "output": {"pred": "x", "metric_score": {"em": m}}}
            for i, m in enumerate(marks)
        ]
        files[f"{arm}/nq/intermediate_data.json"] = json.dumps(items)
        files[f"{arm}/nq/metric_score.txt"] = f"em: {sum(marks) / 3}\n"
        files[f"{arm}/nq/config.yaml"] = f"retrieval_topk: {top_k}\n"
    summary = imported(source(files))
    assert arm_of(summary, "b")["vs_baseline"]["question_variance"] == pytest.approx(1 / 9)
    assert "retrieval_topk: 3 (a) against 5 (b)" in warnings_of(summary)["different_evaluation"]


def test_logs_get_our_names_and_a_resumed_step_appears_once(imported, source, tmp_path):
    history = [{"step": 1, "reward": 0.1, "rewards/format": 1.0}, {"step": 2, "reward": float("nan")}]
    files = {
        "trl_s1/checkpoint-2/trainer_state.json": json.dumps({"log_history": history}),
        "wandb.csv": "_step,train/global_step,train/reward\n0,1,0.2\n1,1,0.3\n",
        "chart.csv": "Step,x_s4 - train/reward,x_s4 - train/reward__MIN\n1,0.4,0.4\n",
    }
    summary = imported(source(files))
    frame = ablate.load(tmp_path / "study").training
    assert sorted(frame[["arm", "seed", "step", "metric", "value"]].to_numpy().tolist()) == [
        ["trl", 1, 1, "reward_mean", 0.1],
        ["trl", 1, 1, "rewards/format/mean", 1.0],
        ["wandb", 0, 1, "reward_mean", 0.3],
        ["x", 4, 1, "reward_mean", 0.4],
    ]
    assert summary["metric"] is None  # training rewards are never ranked


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TIDY + "f1,1,10,nq,em,0.9\n", [], "scores.csv:5: em of f1 is 0.9, but 0.25 in"),
        ("name,colour\na,b\n", [], "not a table of scores"),
        ('arm,em\na,"1,234"\n', [], "decimals or thousands"),
        (TIDY, ["--pattern", "{sead}"], "did you mean seed?"),
        (TIDY, ["--baseline", "f2"], "no such arm"),
        (TIDY, ["--metric", "f1"], "no such metric"),
    ],
)
def test_bad_input_gives_one_line_and_no_study(command, source, tmp_path, content, options, message):
    path = source({"scores.csv": content}) / "scores.csv"
    assert message in command("import", path, "--out", tmp_path / "study", *options, status=2)
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


def test_only_an_earlier_import_of_the_same_source_is_replaced(command, source, tmp_path):
    folder, out = source({"a.csv": "step,em\n1,0.5\n", "b.csv": "step,em\n1,0.6\n"}), tmp_path / "study"
    assert "never changed" in command("import", folder, "--out", folder / "study", status=2)
    command("import", folder, "--out", out)
    assert "holds something else" in command("import", folder / "a.csv", "--out", out, status=2)
    (out / "notes.md").touch()
    (folder / "b.csv").unlink()
    command("import", folder, "--out", out)
    assert [path.name for path in out.glob("csv/*")] == ["a_s0.csv"]
    assert ((out / "notes.md").exists(), (out / "b").exists()) == (True, False)


def test_names_cannot_leave_the_study(imported, source, tmp_path):
    summary = imported(source({"scores.csv": "arm,dataset,em\n../../up,/tmp/..,0.5\ncsv,/tmp/..,0.6\n"}))
    assert scores(summary) == {"../../up": {"0": 0.5}, "csv": {"0": 0.6}}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "study"]


def test_a_column_for_each_seed_is_not_taken_for_a_metric(source, tmp_path, capsys):
    scores = source({"scores.csv": "arm,seed 1,seed 2,mean\nbase,.61,.62,.615\n"}) / "scores.csv"
    assert main(["import", str(scores), "--out", str(tmp_path / "study")]) == 2
    assert "give each seed a row" in capsys.readouterr().err
