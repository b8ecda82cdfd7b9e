"""Which of a file's numbers an import ranks on, and whose they are."""

import json

import pytest

import ablate
from tests.report.studies import arm_of, warnings_of

RUNS = [
    (arm, seed, base + seed / 100) for arm, base in (("plain", 0.6), ("shaped", 0.3)) for seed in (1, 2, 3)
]
SCORES = {"plain": {"1": 0.61, "2": 0.62, "3": 0.63}, "shaped": {"1": 0.31, "2": 0.32, "3": 0.33}}


def table(header, row):
    """`row` is filled in for each run. `{other}` would rank the arms the other way round."""
    lines = [
        row.format(
            arm=arm, seed=seed, score=f"{score:.2f}", other=f"{1 - score:.2f}", count=round(100 / score)
        )
        for arm, seed, score in RUNS
    ]
    return {"scores.csv": "\n".join([header, *lines, ""])}


def outcome(summary):
    scores = {arm["name"]: arm["metrics"][summary["metric"]]["values"] for arm in summary["arms"]}
    return summary["metric"], scores, arm_of(summary, "shaped")["vs_baseline"]["verdict"]


NO_SCORES = """
    n n_samples num_correct correct_count total sample_size eval_samples epoch steps iteration total_steps
    date timestamp start_time created_at runtime eval_samples_per_second run_id eot_token_id version
    lr learning_rate batch_size kl_coef beta temperature top_p max_new_tokens lora_alpha loss_weight
    acc_stderr accuracy_std acc_se ci_low stderr p_value cispo_clip_ratio grad_norm
"""
NOT_RANKED = """
    train_acc train/accuracy val_acc loss eval_loss reward failure_rate toxicity cost latency avg_tries length
    attack_success_rate accuracy_drop format_accuracy gpu_hours wibble
"""


def test_bookkeeping_is_left_out_and_the_held_out_score_ranks(imported, source):
    names = (NO_SCORES + NOT_RANKED).split()
    files = table(
        f"arm,seed,{','.join(names)},test_acc", "{arm},{seed}," + "{other}," * len(names) + "{score}"
    )
    summary = imported(source(files))
    assert outcome(summary) == ("test_acc", SCORES, "worse")
    assert list(summary["arms"][0]["metrics"]) == [*NOT_RANKED.split(), "test_acc"]


@pytest.mark.parametrize(
    ("header", "row", "metric"),
    [
        ("arm,seed,correct,total,accuracy", "{arm},{seed},{count},900,{score}", "accuracy"),
        ("arm,seed,train_acc,test_acc,train_f1,test_f1", "{arm},{seed},{other},{score},1,1", "test_acc"),
        ("arm,seed,dev_em,test_em,avg_em", "{arm},{seed},{other},{score},0.5", "test_em"),
        ("arm,seed,math_ratio,max_acc,acc_error,acc", "{arm},{seed},{other},{other},{other},{score}", "acc"),
        ("arm,seed,pass_1,pass_8,maj_1,maj_8", "{arm},{seed},{score},1,1,1", "pass_1"),
        ("arm,seed,acc_std,acc_mean,f1_std,f1_mean", "{arm},{seed},{other},{score},1,1", "acc_mean"),
        ("arm,seed,split,acc", "{arm},{seed},train,{other}\n{arm},{seed},test,{score}", "test_acc"),
        ("arm,seed,metric,value", "{arm},{seed},n,{count}\n{arm},{seed},pass@k,{score}", "pass@k"),
        ("Name,seed,learning_rate,accuracy", "{arm},{seed},1e-6,{score}", "accuracy"),
        (
            "Name,State,Runtime,seed,learning_rate,train/global_step,train/reward,eval/accuracy",
            "{arm}_s{seed},finished,900,{seed},1e-6,100,{other},{score}",
            "accuracy",
        ),
        ("arm,seed,baseline_acc,acc_before,acc", "{arm},{seed},{other},{other},{score}", "acc"),
        ("arm,seed,reward_model_acc,win_rate", "{arm},{seed},{other},{score}", "win_rate"),
        ("arm,seed,token_accuracy,precision,f1", "{arm},{seed},{other},{other},{score}", "f1"),
        (
            "arm,seed,gpu_hr,cache_hit_rate,math_frac,aime24",
            "{arm},{seed},1.5,{other},{other},{score}",
            "aime24",
        ),
        ("arm,seed,easy_acc,overall_acc", "{arm},{seed},{other},{score}", "overall_acc"),
        ("arm,seed,gsm8k,math,average", "{arm},{seed},{other},{other},{score}", "average"),
        ("arm,seed,pass@16,pass@1", "{arm},{seed},{other},{score}", "pass@1"),
        ("arm,seed,success,acc", "{arm},{seed},1,{score}", "acc"),
        ("arm,random_seed,phase,acc", "{arm},s{seed},train,{other}\n{arm},s{seed},test,{score}", "test_acc"),
        ("arm,seed,dataset,split,em", "{arm},{seed},nq,val,{other}\n{arm},{seed},nq,test,{score}", "nq_em"),
        ("arm,seed,task,em", "{arm},{seed},nq,{score}\n{arm},{seed},Macro avg.,{other}", "em"),
        ("arm,seed,task,metric,value", "{arm},{seed},nq,em,{score}\n{arm},{seed},code,pass@1,0.5", "nq_em"),
        ("arm,seed,step,acc", "{arm},,0,0.1\n{arm},{seed},checkpoint-5,{score}", "acc"),
        ("arm,seed,FID ↑", "{arm},{seed},{score}", "fid_↑"),
        ("run,seed,_step,val_acc,test/acc", "{arm},{seed},10,{other},{score}", "test/acc"),
    ],
)
def test_tables_of_several_runs_rank_on_the_right_column(imported, source, header, row, metric):
    assert outcome(imported(source(table(header, row)))) == (metric, SCORES, "worse")


def test_lm_eval_results_give_their_tasks_directions_and_sizes(imported, source):
    files = {}
    for arm, seed, score in RUNS:
        content = {
            "results": {"sums": {"alias": "sums", "slips,none": round(score, 2), "slips_stderr,none": 0.02}},
            "higher_is_better": {"sums": {"slips": False}},
            "n-samples": {"sums": {"original": 500, "effective": 500 if arm == "plain" else 50}},
            "date": 1e9 + seed,
        }
        files[f"{arm}/seed{seed}/results_{seed}.json"] = json.dumps(content)
    summary = imported(source(files), importing=["--pattern", "{arm}/seed{seed}/results_*"])
    assert outcome(summary) == ("slips", SCORES, "better")
    assert "500 for plain; 50 for shaped" in warnings_of(summary)["different_questions"]


def test_a_group_of_tasks_counts_once(imported, source):
    results = {"exams": {"acc,none": 0.5}, "art": {"acc,none": 0.4}, "law": {"acc,none": 0.6}}
    content = {"results": results | {"sums": {"acc,none": 0.9}}, "group_subtasks": {"exams": ["art", "law"]}}
    summary = imported(source({"a.json": json.dumps(content)}) / "a.json")
    assert (summary["benchmarks"], summary["arms"][0]["metrics"]["avg_acc"]["mean"]) == (
        ["exams", "sums"],
        0.7,
    )


def test_a_trainers_diagnostics_are_no_held_out_score(imported, source):
    files = {}
    for arm, seed, score in RUNS:
        entry = {"eval_cispo_clip_ratio": 1 - score, "eval_rewards/tidy/mean": round(score, 2), "step": 5}
        files[f"{arm}_s{seed}/trainer_state.json"] = json.dumps({"log_history": [entry]})
    assert outcome(imported(source(files))) == ("tidy", SCORES, "worse")


@pytest.mark.parametrize(
    "name",
    [
        "failure_rate",
        "toxicity",
        "cost",
        "latency",
        "error_recovery",
        "wibble",
        "mmlu_ece",
        "self_bleu",
        "policy_loss",
    ],
)
def test_a_direction_is_never_guessed(command, imported, source, tmp_path, name):
    folder = source(table(f"arm,seed,{name}", "{arm},{seed},{score}"))
    assert f"--lower_is_better {name}" in command("import", folder, "--out", tmp_path / "study")
    summary = json.loads((tmp_path / "study/ablation_summary.json").read_text())
    assert (outcome(summary), summary["direction"]) == ((name, SCORES, None), None)
    assert outcome(imported(folder, importing=["--lower_is_better", name]))[2] == "better"


def test_a_training_score_gets_no_verdict(imported, source):
    summary = imported(source(table("arm,seed,train_acc", "{arm},{seed},{score}")))
    assert arm_of(summary, "shaped")["vs_baseline"]["no_verdict"] == "not held out"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            table("arm,seed,n_solved,lr", "{arm},{seed},{count},1"),
            "n_solved is a count and lr is a setting; if",
        ),
        (table("model,seed,acc", "{arm},{count},{score}"), "the column model differs between rows"),
        (table("Name,State,_step,eval/acc", "{arm},finished,9,{score}"), "name the runs like ARM_s1"),
        (table("seed,_step,eval/acc", "{seed},9,{score}"), "arm, seed and step of an earlier row"),
        (table("method,_step,eval/acc", "{arm},{count},{score}"), "the column method differs between rows"),
        (table("arm,seed,step,acc", "{arm},{seed},final,{score}"), "the step is final; write its number"),
        (table("arm,seed,step,acc", "{arm},{seed},5,{other}\n{arm},{seed},,{score}"), "names no step"),
        (table("arm,seed,acc", "{arm},{seed},{score} ± 0.01"), "'0.61 ± 0.01' is not a number"),
        ({"a.json": '{"version": 2, "results": {"scores": [0.6]}}'}, "nested under results is not read"),
        ({"a.csv": "Wall time,Step,Value\n1.5,50,0.2\n"}, "does not say which of TensorBoard"),
    ],
)
def test_what_cannot_be_told_is_refused_with_the_cause(command, source, tmp_path, files, message):
    path = source(files) / next(iter(files))
    assert message in command("import", path, "--out", tmp_path / "study", status=2)


def test_a_checkpoints_path_does_not_make_several_arms(imported, source):
    summary = imported(source({"a.csv": "seed,step,model,acc\n1,5,out/s1/ckpt5,0.2\n2,5,out/s2/ckpt5,0.4\n"}))
    assert arm_of(summary, "a")["metrics"]["acc"]["values"] == {"1": 0.2, "2": 0.4}


def test_a_count_that_the_user_names_is_a_score(imported, source):
    folder = source(table("arm,seed,n_solved", "{arm},{seed},{count}"))
    assert outcome(imported(folder, importing=["--higher_is_better", "n_solved"]))[::2] == (
        "n_solved",
        "better",
    )


def test_a_run_that_crashed_is_lost_and_not_counted(imported, source):
    files = table("Name,State,_step,eval/acc", "{arm}_s{seed},finished,100,{score}")
    files["scores.csv"] += "shaped_s4,crashed,10,0.99\n"
    summary = imported(source(files))
    assert outcome(summary) == ("acc", SCORES, "worse")
    assert "shaped/seed4 (failed)" in warnings_of(summary)["lost_runs"]


def test_a_groups_mean_is_not_taken_for_a_seed(imported, source):
    header = "Step,Group: a - eval/acc,Group: a - eval/acc__MIN,Group: a - eval/acc__MAX"
    summary = imported(source({"chart.csv": f"{header}\n100,0.6,0.5,0.7\n"}))
    assert "The scores of a are each the mean of a group" in warnings_of(summary)["grouped_runs"]


@pytest.mark.parametrize(("sign", "verdict"), [("", None), ("%", "better")])
def test_fractions_are_not_compared_with_percentages(imported, source, sign, verdict):
    rows = f"a,1,0.51\na,2,0.511\na,3,0.512\nb,1,56{sign}\nb,2,56.1{sign}\nb,3,56.2{sign}\n"
    summary = imported(source({"t.csv": f"arm,seed,acc\n{rows}"}))
    assert arm_of(summary, "b")["vs_baseline"]["verdict"] == verdict
    assert ("different_scales" in warnings_of(summary)) == (verdict is None)
    assert not any("10,8" in finding or "108" in finding for finding in summary["findings"])


def test_a_run_that_collapsed_below_one_percent_is_no_fraction(imported, source):
    summary = imported(source({"t.csv": "arm,step,acc\na,0,30\na,9,0.4\nb,0,30\nb,9,56\n"}))
    assert summary["warnings"] == []


def test_arms_that_began_with_different_scores_are_pointed_out(imported, source):
    summary = imported(
        source({"t.csv": "arm,step,acc\na,0,0.1\na,9,0.4\nb,0,0.5\nb,9,0.5\nc,0,0.1\nc,9,0.2\n"})
    )
    assert "a at 0.100 and b at 0.500." in warnings_of(summary)["different_start"]


@pytest.mark.parametrize(
    "layout",
    [
        "{arm}/seed{seed}/nq_2026_05_0{seed}_10_00_experiment",
        "{arm}_s{seed}/nq_2026_05_01_10_00_experiment",
        "{arm}/seed{seed}/step_5/nq_2026_05_01_10_00",
        "{arm}/seed{seed}/2026_05_01_10_00_experiment",
    ],
)
def test_the_folders_above_a_timestamped_one_keep_runs_apart(imported, source, tmp_path, layout):
    files = {}
    for arm, seed, score in RUNS:
        folder = layout.format(arm=arm, seed=seed)
        files |= {
            f"{folder}/metric_score.txt": f"em: {score:.2f}\n",
            f"{folder}/config.yaml": "dataset_name: nq",
        }
    assert outcome(imported(source(files))) == ("em", SCORES, "worse")
    assert set(ablate.load(tmp_path / "study").scores["dataset"]) == {"nq"}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("arm,seed,test_err", "{arm},{seed},{score}"),
        ("arm,seed,Score (↓)", "{arm},{seed},{score}"),
        ("arm,seed,metric,value,higher_is_better", "{arm},{seed},score,{score},False"),
    ],
)
def test_lower_is_better_where_the_file_says_so(imported, source, header, row):
    assert outcome(imported(source(table(header, row))))[1:] == (SCORES, "better")


def test_a_trainers_loss_ranks_no_arm(imported, source):
    summary = imported(source(table("arm,seed,step,loss,reward", "{arm},{seed},5,{score},{score}")))
    assert outcome(summary) == ("reward", SCORES, None)


def test_scores_that_would_do_as_well_are_named(command, source, tmp_path):
    folder = source(table("arm,seed,gsm8k,math500", "{arm},{seed},{score},{other}"))
    assert "For math500, give --metric." in command("import", folder, "--out", tmp_path / "study")


@pytest.mark.parametrize(
    ("held_out", "other"),
    [
        ("{arm}_s{seed}/test.csv", "{arm}_s{seed}/train_log.csv"),
        ("test/seed{seed}_{arm}.csv", "dev/seed{seed}_{arm}.csv"),
    ],
)
def test_a_file_named_for_a_split_is_no_arm(imported, source, held_out, other):
    files = {}
    for arm, seed, score in RUNS:
        files[held_out.format(arm=arm, seed=seed)] = f"step,acc\n5,{score:.2f}\n"
        files[other.format(arm=arm, seed=seed)] = f"step,acc\n5,{1 - score:.2f}\n"
    assert outcome(imported(source(files)))[1:] == (SCORES, "worse")


@pytest.mark.parametrize(
    ("second", "arms", "benchmarks"),
    [("gsm8k", ["f1"], ["gsm8k", "math"]), ("code", ["code/f1", "math/f1"], ["eval"])],
)
def test_folders_are_benchmarks_only_if_all_are_named_so(imported, source, second, arms, benchmarks):
    summary = imported(source({f"{name}/f1_s1.csv": "step,acc\n5,0.5\n" for name in ("math", second)}))
    assert ([arm["name"] for arm in summary["arms"]], summary["benchmarks"]) == (arms, benchmarks)


@pytest.mark.parametrize("form", ['{"loss": %s, "acc": "%s"}', '{"loss": %s, "test": {"acc": %s}}'])
def test_a_json_score_is_not_passed_over_for_a_loss(imported, source, form):
    files = {f"{arm}/{seed}.json": form % (score, round(score, 2)) for arm, seed, score in RUNS}
    summary = imported(source(files), importing=["--pattern", "{arm}/{seed}.json"])
    assert outcome(summary)[1:] == (SCORES, "worse")


@pytest.mark.parametrize(
    ("row", "code", "named"),
    [
        ("plain,,9,done,0.62", "unreadable", "names no seed"),
        (",4,9,done,0.62", "unreadable", "names no arm"),
        ("plain,4,9,done,-1", "unreadable", "acc cannot be -1"),
        ("plain,4,9,OOM,0", "lost_runs", "plain/seed4 (failed)"),
        ("plain,4,0,done,0.1", "unfinished_runs", "plain/seed4"),
    ],
)
def test_a_row_that_is_no_finished_run_does_not_count_and_is_named(imported, source, row, code, named):
    files = table("arm,seed,step,status,acc", "{arm},{seed},9,done,{score}")
    summary = imported(source({"scores.csv": f"{files['scores.csv']}{row}\n"}))
    assert outcome(summary) == ("acc", SCORES, "worse")
    assert named in warnings_of(summary)[code]


def test_a_log_that_ends_before_its_last_step_does_not_pull_the_table_back(imported, source):
    files = {}
    for arm, seed, score in [*RUNS, ("shaped", 4, 0.3)]:
        log = [{"step": 10, "eval_acc": 1 - score}, {"step": 100, "eval_acc": round(score, 2)}]
        for count in (1,) if seed == 4 else (1, 2):
            step = log[count - 1]["step"]
            state = {"max_steps": 100, "global_step": step, "log_history": log[:count]}
            files[f"{arm}_s{seed}/checkpoint-{step}/trainer_state.json"] = json.dumps(state)
    summary = imported(source(files))
    assert outcome(summary) == ("acc", SCORES, "worse")
    assert "shaped/seed4" in warnings_of(summary)["unfinished_runs"]


def test_one_short_run_that_sets_the_horizon_is_pointed_out(imported, source):
    rows = table("arm,seed,step,acc", "{arm},{seed},10,{other}\n{arm},{seed},100,{score}")["scores.csv"]
    warning = warnings_of(imported(source({"scores.csv": f"{rows}shaped,4,10,0.66\n"})))["early_horizon"]
    assert "no later score of shaped/seed4" in warning
    assert "--horizon 100" in warning


def test_arms_that_were_scored_on_other_sizes_are_pointed_out(imported, source):
    summary = imported(source({"t.csv": "arm,n_samples,acc\na,50,0.6\nb,500,0.3\n"}))
    assert "n_samples: 50 (a) against 500 (b)" in warnings_of(summary)["different_evaluation"]


def test_a_header_in_percent_has_no_fractions(imported, source):
    assert imported(source({"t.csv": "arm,acc (%)\na,0.8\nb,15\n"}))["warnings"] == []


def test_a_negative_gain_is_a_score(imported, source):
    summary = imported(source({"t.csv": "arm,gain_acc\na,-1\nb,-3\n"}))
    assert "unreadable" not in warnings_of(summary)


def test_a_limit_that_is_a_share_is_not_rounded(imported, source):
    summary = imported(source({"t.csv": "arm,limit,acc\na,0.1,0.6\nb,0.2,0.3\n"}))
    assert "limit: 0.1 (a) against 0.2 (b)" in warnings_of(summary)["different_evaluation"]
