"""`ablate export --runnable`: the folder trains what the study trained, and holds no key."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ablate.planning.planner import save
from ablate.report.runnable.keys import holds_key, without_keys
from ablate.spec.errors import UserError
from tests.project import CHECKOUT, REWARDS, TOY, Project, weights

KEY = "correct-horse-battery"
ISSUED = "sk-" + "a1B2" * 10
AGAIN = "sweep=exported/study.yaml"


@pytest.fixture
def exported(project, command, tmp_path, preflight_in_process):
    """Exports a study, and returns the folder as a project in another place."""

    def run(study, *flags):
        command("export", study.path, "--out", tmp_path / "copy", "--runnable", "--no_plots", *flags)
        return Project(shutil.copytree(tmp_path / "copy/runnable", tmp_path / "elsewhere"), toy=False)

    return run


def design(plan):
    """All that decides a study's table. An id is a hash of the settings and of the inputs' content."""
    arms = [(arm.block, arm.name, arm.swept, arm.tuned, arm.control) for arm in plan.arms]
    runs = [(run.path, run.id, run.start, run.cells, run.start_cells) for run in plan.runs]
    return plan.name, plan.seeds, plan.tuning_seeds, plan.margin, plan.blocks, arms, runs


def texts(folder):
    return {
        str(p.relative_to(folder)): p.read_text(errors="replace") for p in folder.rglob("*") if p.is_file()
    }


@pytest.mark.parametrize(
    "words",
    [
        "design=add_one design.core=[correct] reward.weights.brevity=-1 controls=[random] seed=1,2",
        "reward.weights.brevity=0,1 train.learning_rate=1e-3,1e-4 tune=[train.learning_rate] "
        "eval.benchmarks.dev=train.jsonl decide.margin=0.1 baseline='reward.weights.brevity=1'",
        "task.max_completion_length=3,4 by=task.max_completion_length reward.weights.brevity=0,1 "
        "eval.seed=${seed} seed=1,2 train.epochs=2 task.hold_out=0.3 task.eval_data=null",
        "task=tool_use model=tiny reward=baseline,uniform curriculum=jump",
    ],
    ids=["design", "tuned", "blocks", "built-in"],
)
def test_the_folder_plans_the_same_runs_whatever_was_edited_since(project, exported, words):
    study = save(project.planned(*TOY, *words.split()))
    project.write("rewards.py", REWARDS.replace("==", "!="))
    shutil.rmtree(project.path / "conf")
    assert design(exported(study).plan(AGAIN).plan) == design(study.plan)


def test_no_key_and_no_path_of_this_machine_gets_in(project, exported, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", KEY)
    monkeypatch.setenv("STYLE", "a private style")
    project.write("unused.py", "PRIVATE = 1")
    project.write("judge.yaml", "url: here\npassword: hunter2\n")
    project.write(".env", "ANYTHING=hunter2")
    outside = project.write(tmp_path / "lab/scoring.py", f"{REWARDS}\nJUDGE = '{KEY}'  # was {ISSUED}\n")
    words = [f"task.rewards={outside}", "task.files=[judge.yaml,.env]", "+task.components.brevity.retries=1"]
    words.append(r"task.system_prompt='${oc.env:STYLE}, and \${not} a variable'")
    study = save(project.planned(*TOY, *words))
    again = exported(study)
    files = texts(again.path)
    for private in (KEY, ISSUED, "hunter2", "a private style", "PRIVATE", str(tmp_path), project.path.name):
        assert not [name for name, text in files.items() if private in text + name], private
    assert "JUDGE = '(hidden)'  # was (hidden)" in files["outside/1/scoring.py"]
    for told in ("scoring.py had a key", "judge.yaml is not included", ".env is not included", ": STYLE."):
        assert told in files["HOW_TO_RUN.md"]
    for name in ("judge.yaml", ".env"):
        shutil.copy(project.path / name, again.path)
    prompts = [s.plan.arms[0].setup.config["task"]["system_prompt"] for s in (study, again.plan(AGAIN))]
    assert prompts[0] == prompts[1]


def test_data_that_is_left_out_must_be_the_original(project, exported, command, tmp_path):
    study = save(project.planned(*TOY))
    original = (project.path / "test.jsonl").read_text()
    project.write("test.jsonl", original.replace("9", "8"))
    again = exported(study)
    assert "test.jsonl is not included: it has changed" in texts(again.path)["HOW_TO_RUN.md"]
    shutil.copy(project.path / "test.jsonl", again.path)
    with pytest.raises(UserError, match=r"test\.jsonl is not what the exported study used"):
        again.plan(AGAIN)
    again.write("test.jsonl", original)
    assert design(again.plan(AGAIN).plan) == design(study.plan)
    with pytest.raises(UserError, match="the arms of an export are fixed"):
        again.plan(AGAIN, "train.learning_rate=1,2")

    project.write(tmp_path / "copy/runnable/notes.txt", "mine")
    command("export", study.path, "--out", tmp_path / "copy", "--runnable", "--no_data", "--no_plots")
    assert {"rewards.py", "train.jsonl", "notes.txt"} & texts(tmp_path / "copy/runnable").keys() == {
        "rewards.py",
        "notes.txt",
    }
    refusal = command("export", tmp_path / "copy", "--out", tmp_path / "second", "--runnable", status=2)
    assert "export the original study" in refusal


def test_code_without_a_stored_copy_is_taken_only_if_it_is_unchanged(project, exported, command, tmp_path):
    study = save(project.planned(*TOY, dry_run=True))
    assert texts(exported(study).path)["rewards.py"] == (project.path / "rewards.py").read_text()
    project.add_rewards("LATER = 1")
    refusal = command("export", study.path, "--out", tmp_path / "second", "--runnable", status=2)
    assert "rewards.py has changed" in refusal


def test_names_stay_text(project, exported):
    name = "\x1b[2J[red]<img src=x>``` \\input{x} ${oc.env:HOME}"
    sweep = {"arms": {name: {}, "../other": {"reward.weights.brevity": 0}}}
    project.write("sweeps/odd.yaml", json.dumps(sweep))
    study = save(project.planned(*TOY[:2], "sweep=odd", "name='<b>\x1b[2J'"))
    again = exported(study)
    assert design(again.plan(AGAIN).plan) == design(study.plan)
    assert "\n    <b>\\x1b[2J, made with" in texts(again.path)["HOW_TO_RUN.md"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('API_KEY = "abc"', 'API_KEY = "(hidden)"'),
        ("connect(user='é', password='tiger')", "connect(user='é', password='(hidden)')"),
        ('os.environ["HF_TOKEN"] = "abcdefgh"', 'os.environ["HF_TOKEN"] = "(hidden)"'),
        ('os.getenv("OPENAI_API_KEY", "abcdefgh")', 'os.getenv("OPENAI_API_KEY", "(hidden)")'),
        ('def ask(q, api_key="abc"): ...', 'def ask(q, api_key="(hidden)"): ...'),
        ('URL = f"https://me:tiger@{host}/"', 'URL = f"https://(hidden)@{host}/"'),
        (f'"""Log in with\r\n{KEY}."""\r\n', '"""Log in with\r\n(hidden)."""\r\n'),
        ('Client(api_key=key1, base_url=os.environ["JUDGE_API_KEY"])', None),
        ('ANSWER_TOKEN = "<answer>"; api_key = "EMPTY"', None),
    ],
)
def test_keys_leave_the_code_and_the_code_stays(source, expected):
    cleared, lines = without_keys(source.encode(), [KEY])
    assert cleared.decode() == (expected or source)
    assert bool(lines) == bool(expected)


def test_a_file_with_a_key_is_told_from_plain_data():
    assert holds_key(b"user,Password\nme,tiger\n", [], "rows.csv")
    assert holds_key(b'{"judge": {"api_key": "abc"}}', [], "settings.json")
    assert holds_key(f"q,a\n1,{KEY}\n".encode(), [KEY], "rows.csv")
    assert not holds_key(b'{"question": "What is a password?", "answer_key": "B"}\n', [KEY], "rows.jsonl")


@pytest.mark.slow
@pytest.mark.soak
def test_an_export_gives_the_same_table_although_the_reward_was_edited(project, command, tmp_path):
    lazily = "def brevity(completions, **kwargs):\n    return __import__('sizes').costs(completions)\n"
    project.write("rewards.py", REWARDS.partition("def brevity")[0] + lazily)
    project.write(
        "sizes.py", "def costs(texts):\n    return [len(t) / int(open('scale.txt').read()) for t in texts]"
    )
    project.write("scale.txt", "10")
    words = ["reward.weights.brevity=0,1", "eval.metric=brevity", "eval=sampled", "train.learning_rate=0.05"]
    project.run("-m", *TOY, *words, "train.max_steps=2", "train.keep_trajectories=true")
    assert "answer: " in command("show", project.root / "study", "--training", "--best")
    for name in ("rewards.py", "sizes.py"):
        project.write(name, (project.path / name).read_text().replace("return", "return None and"))
    shutil.rmtree(project.root / ".store/launches")  # as `gc` does
    command("export", project.root / "study", "--out", tmp_path / "copy", "--runnable", "--no_plots")
    trained = {label: weights(folder) for label, folder in project.folders().items()}
    assert len(set(trained.values())) == 2
    table = (project.root / "study/ablation_table.md").read_text()
    shutil.rmtree(project.path)

    again = Project(shutil.copytree(tmp_path / "copy/runnable", tmp_path / "empty"), toy=False)
    (line,) = (line for line in texts(again.path)["HOW_TO_RUN.md"].splitlines() if line.startswith("ablate "))
    clean = {"PATH": os.defpath, "HOME": str(tmp_path / "home"), "PYTHONPATH": str(CHECKOUT)}
    subprocess.run([sys.executable, "-m", *line.split()], cwd=again.path, env=clean, check=True, timeout=600)
    assert {label: weights(folder) for label, folder in again.folders().items()} == trained
    assert (again.root / "study/ablation_table.md").read_text() == table


def test_diff_shows_the_lines_that_two_studies_trained_with(project, command, preflight_in_process):
    save(project.planned(*TOY, "name=before"))
    project.write("rewards.py", REWARDS.replace("/ 10", "/ 20") + f"# {ISSUED}")
    project.write_rows("train.jsonl", [{"question": "1+1=", "answer": 2}] * 2)
    save(project.planned(*TOY, "name=after"))
    project.write("rewards.py", "")
    printed = command("diff", "before", "after", "--root", project.root)
    assert "-    return [-len(text) / 10 for text in completions]\n+    return [-len(text) / 20" in printed
    assert "+# (hidden)" in printed
    assert "train.jsonl" in printed
    assert "test.jsonl" not in printed
    command("export", project.root / "after", "--out", project.path / "copy", "--no_plots")
    assert "No difference was found" in command("diff", project.path / "copy", project.root / "after")
