"""`ablate show`, `list` and `diff`, on studies whose traces the test chooses."""

import json
import re

import pytest

from ablate.cli.main import main
from tests.project import assert_plain

HOSTILE = "\x1b[2J\x1b]0;title\x07[bold red]x[/] \\input{/etc/passwd} <script>\u202e\rover"
WRITTEN_OUT = r"\x1b[2J\x1b]0;title\x07[bold red]x[/] \input{/etc/passwd} <script>\u202e"


def trace(question, text, em, brevity=0.0, sample=0, **columns):
    return {
        "id": question,
        "sample": sample,
        "prompt": f"What is {question}?",
        "turns": [{"text": text, "observation": "sorry, no more"}],
        "ending": "done",
        "components": {"correct": em, "brevity": brevity},
        "metrics": {"em": em},
        "columns": columns,
    }


def add_run(build, arm, traces, seed=42, reward=None, **config):
    config["reward"] = {"weights": {"correct": 1, "brevity": 0}} | (reward or {})
    run = build.run(arm, seed, {50: [0.0], 100: [0.0]}, start=[0.0], config=config)
    folder = build.study.cell_folder(run, run.cells[-1])
    folder.traces_file.write_text("".join(json.dumps(each) + "\n" for each in traces))
    return run


@pytest.fixture
def study(build):
    plain = [trace("a", "one", 1, -0.9, Level="easy"), trace("b", "two", 0, -0.1, Level="hard")]
    plain.append(trace("c", "Sorry", 0, -0.5, Level="hard"))
    short = [trace("a", "", 0, 0, Level="easy"), trace("b", "2", 1, -0.2, Level="hard")]
    short.append(trace("c", "sorry!", 0, -0.3, Level="hard"))
    add_run(build, "plain", plain)
    add_run(build, "short", short, reward={"weights": {"correct": 1, "brevity": 10}})
    return build.study


@pytest.fixture
def show(command, study):
    def run(within, *flags):
        arms = json.loads(command("show", f"{study.path}/{within}", *flags, "--json"))["arms"]
        return {arm["arm"]: [(c["id"], c.get("reward")) for c in arm["completions"]] for arm in arms}

    return run


def test_each_arm_is_ranked_by_its_own_reward(show):
    assert show("", "--best", "-n", 2) == {"plain": [("a", 1), ("b", 0)], "short": [("a", 0), ("b", -1)]}
    assert show("short", "--worst", "-n", 1) == {"short": [("c", -3)]}
    assert show("plain/seed42", "--best", "--by", "brevity", "-n", 1) == {"plain": [("b", 0)]}


def test_best_is_lowest_where_less_is_better(study, show):
    study.plan.blocks[0].directions["em"] = "lower"
    study.save()
    assert show("plain", "--worst", "--by", "em", "-n", 1) == {"plain": [("a", 1)]}


def test_filters_search_only_what_they_name(command, study, show):
    assert show("", "--match", "sorry") == {"plain": [], "short": [("c", -3)]}
    assert show("plain", "--where", "level=hard", "--match", "o") == {"plain": [("b", 0), ("c", 0)]}
    assert show("", "--row", "b") == {"plain": [("b", 0)], "short": [("b", -1)]}
    assert "short: 1 of 3 completions match" in command("show", study.path, "--match", "sorry")


def test_other_steps_have_traces_without_columns_and_the_start_policy_shows_once(command, study, show):
    assert show("", "--step", 50) == {"plain": [("q0", None)], "short": [("q0", None)]}
    assert command("show", study.path, "--step", 0).count("start policy, test, row q0") == 1


def test_a_completion_is_printed_with_its_row_and_what_was_paid(build, command):
    reward = {"weights": {"correct": 1, "brevity": 2}, "gates": {"brevity": {"by": "correct", "at_least": 1}}}
    add_run(build, "gated", [trace("a", "first\nreward 9", 0, 0.5, answer=7)], reward=reward)
    assert command("show", build.study.path).splitlines()[2:] == [
        "gated/seed42, step 100, test, row a",
        "  prompt      What is a?",
        "  row         answer: 7",
        "  model       first",
        "              reward 9",
        "  environment sorry, no more",
        "  reward      0",
        "  components  correct 0 (weight 1), brevity 0.5 (weight 2, not paid: its gate is closed)",
        "  metrics     em 0",
        "  ending      done",
    ]


def test_long_texts_are_shortened_unless_asked_for(build, command):
    add_run(build, "long", [trace("a", "x" * 5000 + "needle" + "y" * 5000, 0)])
    assert "7,006 more characters" in command("show", build.study.path)
    assert "needle" in command("show", build.study.path, "--full")
    assert "needle" in command("show", build.study.path, "--match", "ne+dle")


def test_disagreements_are_counted_and_shown_in_both_directions(command, study):
    found = json.loads(command("show", study.path, "--disagree", "plain", "short", "--json"))
    assert (found["pairs"], found["better"]) == (3, [1, 1])
    texts = [[c["turns"][0]["text"] for c in each["completions"]] for each in found["disagreements"]]
    assert texts == [["one", ""], ["two", "2"]]
    printed = command("show", study.path, "--disagree", "plain", "short", "--where", "Level=hard")
    assert "plain is better in 0 and short in 1 of 2 pairs" in printed


def test_a_run_that_failed_is_not_counted_with_its_start_policy(build, study, command, capsys):
    config = {"reward": {"weights": {"correct": 1}}}
    add_run(build, "plain", [trace("a", "one", 1)], seed=43)
    build.run("short", 43, {50: None, 100: None}, start=[0.0], state="failed", config=config)
    build.run("short", 44, {50: [0.0], 100: None}, start=[0.0], state="failed", config=config)
    build.run("dead", 42, {50: None, 100: None}, start=[0.0], state="failed", config=config)
    assert main(["show", f"{study.path}/short", "--match", "."]) == 0
    printed = capsys.readouterr()
    assert "short: 2 of 3 completions match" in printed.out
    assert "short/seed43 is left out and short/seed44 is left out" in printed.err
    assert "of 3 pairs" in command("show", study.path, "--disagree", "plain", "short")
    assert "no traces of the last step" in command(
        "show", study.path, "--disagree", "plain", "dead", status=2
    )
    assert main(["show", f"{study.path}/short/seed44"]) == 0
    assert "short/seed44 is shown at step 50" in capsys.readouterr().err


def test_a_cell_keeps_its_line_breaks_and_is_found_as_it_is_typed(build, command):
    add_run(build, "a", [trace("q", "x", 1, code="if x:\r\n y", flag=True, size=2)])
    printed = command("show", build.study.path, "--where", "flag=True", "--where", "Size=2.0")
    assert r"code: if x:\r\n y" in printed
    assert "0 of 1 completion" in command("show", build.study.path, "--where", "flag=false")


def test_a_value_that_no_row_has_and_an_arm_without_its_study_get_hints(study, command, capsys):
    assert main(["show", str(study.path), "--where", "level=Hard"]) == 0
    assert "no row has level=Hard; level has values such as easy, hard" in capsys.readouterr().err
    (study.path / "plain").mkdir(exist_ok=True)
    assert "did you mean demo/plain?" in command(
        "diff", "plain", "short", "--root", study.path.parent, status=2
    )


def test_equal_scores_show_different_questions_and_the_start_policy_is_named(build, study, command, show):
    add_run(build, "plain", [trace(name, "", 0) for name in "bc"], seed=41)
    add_run(build, "plain", [trace(name, "", 0) for name in "bc"], seed=43)
    assert show("plain", "--worst", "-n", 2) == {"plain": [("b", 0), ("c", 0)]}
    assert command("show", f"{study.path}/start_policy").startswith("start policy, with the reward of plain:")


def test_samples_are_averaged_and_rows_that_share_an_id_stay_apart(build, command):
    for arm, scores in {"a": [1, 1, 0, 0], "b": [0, 0, 0, 1]}.items():
        add_run(build, arm, [trace("same", f"{arm}{n}", em, sample=n % 2) for n, em in enumerate(scores)])
    found = json.loads(command("show", build.study.path, "--disagree", "a", "b", "--json"))
    assert [each["means"] for each in found["disagreements"]] == [[1, 0], [0, 0.5]]


def test_training_rollouts_have_the_reward_and_weights_of_their_step(build, command):
    curriculum = {"components": ["correct"], "factor": 0.5, "steps": 1}
    run = add_run(build, "slow", [], curriculum=curriculum)
    for step, advantage in ((1, 0.9), (2, 0.1)):
        paid = {"step": step, "group": 0, "reward": step / 2, "advantage": advantage}
        build.study.run_folder(run).trajectories.write(step, [trace("a", f"at {step}", 1) | paid])
    printed = command("show", build.study.path, "--training")
    assert re.findall(r"at \d|correct 1 \(weight [\d.]+", printed) == [
        *("at 2", "correct 1 (weight 1"),
        *("at 1", "correct 1 (weight 0.5"),
    ]
    best = command("show", build.study.path, "--training", "--best", "--by", "advantage", "-n", 1)
    assert "step 1, training group 0" in best
    assert "reward      0.5" in best


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 7", "one of 0, 50 and 100"),
        ("--training", "train.keep_trajectories=true"),
        ("--best --worst", "only one"),
        ("--by em", "add one of them"),
        ("--best --by brevty", "did you mean brevity?"),
        ("--where Levl=hard", "did you mean Level?"),
        ("--where hard", "COLUMN=VALUE"),
        ("--match (", "not a regular expression"),
        ("--benchmark tset", "did you mean test?"),
        ("--disagree plain shrot", "did you mean short?"),
        ("--disagree plain short --by reward", "its own reward"),
        ("-n 0", "1 or more"),
    ],
)
def test_a_mistake_names_its_fix(command, study, flags, message):
    assert message in command("show", study.path, *flags.split(), status=2)


def test_damage_is_named_and_a_link_out_of_the_store_is_refused(command, study, capsys, tmp_path):
    run = study.plan.runs[0]
    file = study.cell_folder(run, run.cells[-1]).traces_file
    file.write_text(file.read_text()[:-30])
    assert main(["show", str(study.path), "--best"]) == 0
    out, err = capsys.readouterr()
    assert "of 2 completions" in out
    assert "is damaged" in err
    file.symlink_to(file.rename(tmp_path / "elsewhere.jsonl"))
    assert "through a link" in command("show", study.path, status=2)


@pytest.mark.parametrize("terminal", [False, True])
def test_what_others_wrote_stays_text(build, command, monkeypatch, terminal):
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("COLUMNS", "500")
    arm = HOSTILE.replace("/", "|")
    hostile = trace(HOSTILE, HOSTILE, 1, **{HOSTILE: HOSTILE}) | {HOSTILE: HOSTILE, "ending": HOSTILE}
    hostile["prompt"] = [{"role": HOSTILE, "content": HOSTILE}]
    hostile["components"][HOSTILE] = 1
    add_run(build, arm, [hostile], task={"system_prompt": HOSTILE})
    add_run(build, "other", [trace(HOSTILE, "no", 0)])
    build.study.plan.command = ["ablate", HOSTILE]
    build.study.save()
    path, root = build.study.path, build.study.path.parent
    for words in (
        ("show", path),
        ("show", path, "--match", "2J.*bold"),
        ("show", path, "--disagree", arm, "other"),
        ("diff", f"{path}/other", arm),
        ("list", "--root", root, "--commands"),
        ("list", "--root", root),
    ):
        printed = re.sub(r"\x1b\[[\d;]*m" if terminal else "$^", "", command(*words))
        assert_plain(printed)
        assert WRITTEN_OUT in printed or WRITTEN_OUT.replace("/", "|") in printed
    assert_plain(command("show", path, "--where", "unknown=1", status=2), command("show", path, "--json"))


def test_list_shows_every_study_and_names_one_that_is_damaged(build, command, study):
    build.run("plain", 43, {100: None}, state="failed")
    (study.path.parent / "broken").mkdir()
    (study.path.parent / "broken" / "experiments_meta.json").write_text("{")
    printed = command("list", "--root", study.path.parent)
    assert re.search(r"demo +2026-01-01 00:00 +2 done, 1 failed +2 +em +plain and short", printed)
    assert "broken cannot be read" in printed
    demo, broken = json.loads(command("list", "--root", study.path.parent, "--json"))["studies"]
    assert (demo["runs"], demo["seeds"], broken["study"]) == ({"done": 2, "failed": 1}, [42, 43], "broken")
    assert "No studies" in command("list", "--root", study.path / "nothing")


def test_diff_has_only_what_differs(command, study):
    for run, version in zip(study.plan.runs, ("1.0", "2.0"), strict=True):
        study.run_folder(run).add_provenance(numerics={"hardware": "H100", "versions": {"trl": version}})
    found = json.loads(command("diff", f"{study.path}/plain", "short", "--json"))
    assert found["settings"] == {"reward.weights.brevity": ["0", "10"]}
    assert found["machine"] == {"versions.trl": ["1.0", "2.0"]}
    same = command("diff", f"{study.path}/plain", f"{study.path}/plain/seed42")
    assert "No difference was found.\nThey share 1 run" in same
    assert "has several arms" in command("diff", study.path, "short", status=2)
    assert "are plain, short" in command("diff", f"{study.path}/plain", "shrot", status=2)
