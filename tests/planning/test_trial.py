"""The trial of the user's components, in the preflight's real process."""

import json
import socket

import pytest

from ablate.spec.errors import UserError
from tests.project import TOY

KEY = "correct-horse-battery"
GOOD_AND_FRAGILE = """
import json, os, re, socket, subprocess, time

def tagged(completions, **kwargs):
    return [float(re.search("<a>(.*)</a>", text).group(1)) for text in completions]

async def first_word(completions, **kwargs):
    return [len(text.split()[0]) for text in completions]

def refused(completions, **kwargs):
    raise RuntimeError("401 for " + os.environ["JUDGE_TOKEN"])

def grouped(completions, completion_ids, trainer_state, **kwargs):
    lengths = [len(ids) for ids in completion_ids[:4]]
    return [1 / (max(lengths) - min(lengths)) + len(open("late.txt").read())] * len(completions)

def paid(completions, **kwargs):
    try:
        socket.create_connection(("127.0.0.1", int(os.environ["JUDGE_PORT"])))
    except BaseException:
        return undefined

def counting(completions, **kwargs):
    open("calls.txt", "a").close()

def commanding(completions, **kwargs):
    subprocess.run(["touch", "calls.txt"])

def skipped(completions, **kwargs):
    return undefined
"""


def test_good_rewards_pass_fragile_ones_are_named_and_nothing_is_touched(project, monkeypatch):
    project.write("rewards.py", GOOD_AND_FRAGILE)
    project.write("late.txt", "read only in a call")
    with socket.create_server(("127.0.0.1", 0)) as judge:
        monkeypatch.setenv("JUDGE_PORT", str(judge.getsockname()[1]))
        monkeypatch.setenv("JUDGE_TOKEN", KEY)
        planned = project.planned(*TOY, "task.components.skipped.trial=false")
        judge.setblocking(False)
        with pytest.raises(BlockingIOError):
            judge.accept()
    assert not (project.path / "calls.txt").exists()
    tagged, first_word, refused = (f.message for f in planned.findings if f.code == "component_trial")
    assert "completion '1', the component tagged failed" in tagged
    assert "(rewards.py:4)" in tagged
    assert "completion '', the component first_word failed" in first_word
    assert "401 for (hidden) (rewards.py:10)" in refused
    assert not planned.study.plan.warnings
    facts = planned.arms[0].frozen.facts
    assert {name for _, name, _ in facts.used} == {"rewards.py"}  # which goes into digests of the code
    assert KEY not in json.dumps(planned.study.store.recall_all("facts"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[len(text[0]['content']) for text in completions]", None),
        ("len(completions)", r"returned 8 .* \(rewards.py:1\)"),
        ("[1.0]", "returned a list of 1 for 8 completions"),
    ],
    ids=["chat", "no list", "too short"],
)
def test_a_reward_that_no_completion_could_pass_is_refused_with_its_line(project, body, message):
    project.write("rewards.py", f"def broken(completions, **kwargs):\n    return {body}\n")
    with pytest.raises(UserError, match=message or r"broken failed .* TypeError: .* \(rewards.py:2\)"):
        project.planned(*TOY)


SLIPS = """
def misspelt(completions, **kwargs):
    return [len(level) for level in kwargs["levle"]]

def worded(completions, **kwargs):
    return ["yes" if text else "no" for text in completions]

def divided(completions, size, **kwargs):
    return [len(text) / n for text, n in zip(completions, size)]
"""


@pytest.fixture
def levels(project):
    rows = [f"{n}+1=,{n + 1},{'hard' if n == 7 else 'easy'},3" for n in range(10)]
    project.write("rows.csv", "\n".join(["question,answer,Level,size", *rows]))
    return (*TOY, "task.data=rows.csv", "task.eval_data=rows.csv")


def test_each_of_a_first_days_slips_is_named_at_once_with_its_fix(project, levels):
    project.write("rewards.py", SLIPS)
    with pytest.raises(UserError) as raised:
        project.planned(*levels)
    misspelt, worded, divided = str(raised.value).split(" Also, ")
    assert "'levle' (rewards.py:2); the data has no such column, but only question, answer, level" in misspelt
    assert "returned 'yes'" in worded
    assert "set task.column_types.size=number" in divided


def test_a_branch_for_a_rare_value_is_tried(project, levels):
    body = "[lenn(text) if own == 'hard' else 0 for text, own in zip(completions, level)]"
    project.write("rewards.py", f"def rare(completions, level, **kwargs):\n    return {body}\n")
    with pytest.raises(UserError, match=r"NameError: name 'lenn' .* \(rewards.py:2\)"):
        project.planned(*levels)


def test_rows_that_are_held_out_for_nothing_are_warned_of(project, preflight_in_process):
    def codes(*words):
        return [notice.code for notice in project.plan(*TOY, "task.hold_out=0.3", *words).plan.warnings]

    assert "unused_hold_out" in codes()
    assert "unused_hold_out" not in codes("task.eval_data=null")


def test_a_crash_in_the_trial_stops_no_launch_and_the_trial_is_in_no_id(project, request):
    project.add_rewards("def crashing(completions):\n    import os\n    os._exit(3)\n")
    tried = project.plan(*TOY).plan.runs
    request.getfixturevalue("preflight_in_process")  # which runs no trial
    assert project.plan(*TOY, "task.components.crashing.trial=false", "root=other").plan.runs == tried
