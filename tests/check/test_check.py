"""The whole check, on real samples of a toy policy."""

import io
import json
import re

import pytest
from rich.console import Console
from trl import GRPOConfig

from ablate.check import sampling
from ablate.check.checkup import document
from ablate.check.needs import SAMPLING_DEFAULTS
from ablate.check.prediction import Prediction
from ablate.check.records import Rollouts
from ablate.check.scoring import score
from ablate.cli.checkup import show
from ablate.launch.gc import find_garbage
from ablate.planning.amend import plan_fork
from ablate.planning.planner import save
from ablate.scheduling.needs import run_range
from ablate.scheduling.scheduler import needed_runs
from ablate.store.study import Study
from ablate.trainers.trl.fields import SAMPLING
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import TOY
from tests.tiny_models import save_model
from tests.trainers.short_runs import EVERY_STAGE

SKILLED = (*TOY, "warm_start.steps=60", "seeds=three")  # it gets about half of the sums right
PLANTED = """
    def constant(completions, **kwargs):
        return [1.0] * len(completions)

    def brevity(completions, **kwargs):
        return [-len(text) - int(text) / 10 if text.isdecimal() else -len(text) for text in completions]
"""
PLANTED_SWEEP = """
    arms:
      one_two: {reward.weights: {correct: 1, brevity: 2, constant: 0}}
      two_four: {reward.weights: {correct: 2, brevity: 4, constant: 0}}
      terse: {reward.weights: {correct: 1, brevity: 50, constant: 0}}
      padded: {reward.weights: {correct: 1, brevity: 0, constant: 1}}
"""


def warnings_of(checkup):
    return {finding.code: finding for finding in checkup.findings if finding.severity == "warning"}


def plant_flaws(project):
    project.add_rewards(PLANTED)
    project.write("sweeps/planted.yaml", PLANTED_SWEEP)
    project.write_rows("test.jsonl", [{"question": f"{a}+3=", "answer": a + 3} for a in range(2, 10)])


@pytest.fixture
def samplings(monkeypatch):
    calls, real = [], sampling.sample
    monkeypatch.setattr(sampling, "sample", lambda *args: calls.append(1) or real(*args))
    return calls


def test_planted_flaws_and_a_sound_study(project, checked):
    project.add_rewards("")
    sound = checked(*SKILLED, "reward.weights.brevity=0,0.5")
    assert not {"equivalent_arms", "dead_component", "train_eval_overlap"} & {f.code for f in sound.findings}

    plant_flaws(project)
    checkup = checked(*SKILLED, "sweep=planted", timed=True)
    warnings = warnings_of(checkup)
    assert warnings["equivalent_arms"].arms == ["one_two", "two_four"]
    assert (
        warnings["dead_component"].arms,
        "constant is always 1" in warnings["dead_component"].message,
    ) == (["padded"], True)
    assert "terse" in warnings["inverted_reward"].arms and "padded" not in warnings["inverted_reward"].arms
    assert '"say nothing"' in warnings["reward_shortcut"].message
    assert "(id 0)" in warnings["train_eval_overlap"].message

    content = json.loads(json.dumps(document(checkup), allow_nan=False))
    assert {tuple(finding) for finding in content["findings"]} == {("code", "severity", "arms", "message")}
    assert content["estimate"]["runs_left"] == 12
    for width in (60, 120):
        console = Console(file=io.StringIO(), width=width)
        show(console, checkup)
        lines = console.file.getvalue().splitlines()
        assert max(map(len, lines)) <= width
        assert any(line.startswith("4 padded") and "dead" in line for line in lines)


def test_what_shares_samples(project, checked, samplings):
    project.write("other.py", "def size(completions):\n    return [len(text) for text in completions]\n")
    arms = """
        arms:
          plain: []
          weights: [reward.weights.brevity=3]
          curriculum: ["curriculum.components=[brevity]", curriculum.steps=2]
          advantage: [advantage=sibling]
          components: ["+task.components.size=other.py:size"]
          rate: [train.learning_rate=0.1, train.max_steps=9, train.prompts_per_step=4]
    """
    project.write("sweeps/own.yaml", arms)
    first = checked(*TOY, "sweep=own")
    assert len(samplings) == 1
    assert "size" in first.blocks[""].arms[4].phases[0].shares

    project.add_rewards("def more(completions):\n    return [text.count('1') for text in completions]\n")
    assert "more" in checked(*TOY, "seed=7").blocks[""].arms[0].phases[0].shares
    assert len(samplings) == 1

    for number, setting in enumerate(
        ["train.trl.temperature=2", "train.num_generations=2", "task.max_completion_length=3"], 2
    ):
        checked(*TOY, setting)
        assert len(samplings) == number
    garbage = find_garbage(first.planned.study.store, checkpoints=False, set_aside=False)
    assert sum(item.reason == "the samples of a check" for item in garbage) == 4


def test_damaged_samples_are_made_again(project, checked):
    before = document(checked(*TOY))
    for file in project.root.glob(".store/checks/*/*.*"):
        file.write_bytes(file.read_bytes()[:50])
    assert document(checked(*TOY)) == before


def test_components_that_read_the_step_crash_or_only_judge(project, checked):
    project.add_rewards("""
        def late(completions, trainer_state):
            return [len(text) * (trainer_state.global_step > 1) for text in completions]

        def fragile(completions):
            return [1 / (not text.startswith("<")) + len(text) for text in completions]

        def judge(completions):
            return [float(len(text) == 1) for text in completions]
    """)
    checkup = checked(*SKILLED, "+task.components.judge.eval_only=true", "eval.metric=judge")
    (arm,) = checkup.blocks[""].arms
    assert ["late" in phase.flat for phase in arm.phases] == [True, False]
    assert (arm.sample.success, "judge" in arm.phases[0].shares) == ("judge", False)
    warnings = warnings_of(checkup)
    assert "dead_component" not in warnings
    assert '"empty tags", the component fragile failed' in warnings["shortcut_crash"].message


@pytest.mark.slow
def test_a_users_model_and_a_task_whose_state_cannot_be_kept(project, checked, samplings):
    source = """
        import threading
        from ablate.tasks import Reply, Task

        class Own(Task):
            components = ("turns",)
            def prompt(self, row): return row["question"]
            def start(self, row): return {"lock": threading.Lock(), "seen": 0}
            def step(self, episode):
                episode.state["seen"] += 1
                return Reply(ending="done") if len(episode.text) % 2 else Reply("Again.")
            def score(self, episode): return {"turns": episode.state["seen"]}
    """
    project.write("own.py", source)
    files = "data: train.jsonl, eval_data: test.jsonl, max_turn_length: 3, max_turns: 3"
    project.write("conf/task/own.yaml", f"{{_target_: own.py:Own, {files}}}")
    own = ("task=own", f"model={save_model(project.path / 'model')}", "model.lora=true", "train.trl.beta=0.1")
    own += ("eval.lower_is_better=[turns]",)
    checkup = checked(*own, groups=8, timed=True)
    assert checkup.blocks[""].arms[0].phases[0].scripted["say nothing"].rewards[:, -1].tolist() == [3] * 8
    assert checkup.estimate.seconds > 0
    checked(*own, groups=8, timed=True)
    assert len(samplings) == 1
    checked(*own, "task.rewards=rewards.py", groups=8)
    assert len(samplings) == 2


def test_a_training_script_is_checked_by_its_config_alone(project, checked, samplings):
    project.write("train.py", "")
    checkup = checked(*TOY, "train.command=python train.py", timed=True)
    assert ("not_sampled" in {f.code for f in checkup.findings}, checkup.estimate, samplings) == (
        True,
        None,
        [],
    )


def test_the_estimate_of_disk(checked):
    checkup = checked(*TOY, "train.max_steps=6", timed=True)
    study = checkup.planned.study
    execute(study, stages=("train", "evaluate"))
    files = [f for folder in (study.store.runs, study.store.evals) for f in folder.rglob("*") if f.is_file()]
    used = sum({file.stat().st_ino: file.stat().st_size for file in files}.values())
    assert checkup.estimate.bytes == pytest.approx(used, rel=0.2)
    assert checked(*TOY, "train.max_steps=6", timed=True).estimate.seconds_left == 0


def test_sampling_defaults_are_the_trainers():
    assert {name: GRPOConfig.__dataclass_fields__[name].default for name in SAMPLING} == SAMPLING_DEFAULTS


@pytest.mark.parametrize(
    "overrides",
    [
        ["curriculum.components=[brevity]", "curriculum.steps=2", "curriculum.interpolation=linear"],
        ["advantage=batch", "reward.normalize=true"],
        ["advantage=unscaled"],
        ["advantage=sibling"],
        ["train.trl.multi_objective_aggregation=normalize_then_sum", "reward.weights.brevity=0.3"],
    ],
)
def test_predicted_advantages_are_those_in_the_trainers_loss(project, planned, monkeypatch, overrides):
    project.add_rewards("""
        def sometimes(completions):
            return [None if len(text) % 3 == 0 else len(set(text)) for text in completions]
    """)
    steps, compute_loss = [], EpisodeTrainer._compute_loss

    def recording(trainer, model, inputs):
        rows = zip(
            inputs["prompt_ids"],
            inputs["prompt_mask"],
            inputs["completion_ids"],
            inputs["completion_mask"],
            strict=True,
        )
        ids = [prompt[real.bool()].tolist() + text[kept.bool()].tolist() for prompt, real, text, kept in rows]
        steps.append(
            (trainer, trainer._episodes, sorted(zip(ids, inputs["advantages"].tolist(), strict=True)))
        )
        return compute_loss(trainer, model, inputs)

    monkeypatch.setattr(EpisodeTrainer, "_compute_loss", recording)
    plan = planned(*TOY, "train.max_steps=3", "train.prompts_per_step=4", *overrides)
    execute(plan.study)

    # All three steps' rollouts as one sample, which the check must itself cut into the trainer's batches.
    config, trainer = plan.arms[0].config, steps[0][0]
    episodes = [(e, trainer._codec.chosen_ids(e)) for _, batch, _ in steps for e in batch]
    rollouts = Rollouts([episodes[first : first + 4] for first in range(0, len(episodes), 4)], [], 8)
    sample = score(config, trainer._scorer, rollouts, "correct")
    assert len(steps) == 3
    for step, (_, batch, used) in enumerate(steps):
        predicted = Prediction(config, sample.honest, step).advantages[4 * step : 4 * step + 4].ravel()
        expected = sorted(zip((e.prompt_ids + e.completion_ids for e in batch), predicted, strict=True))
        assert [ids for ids, _ in used] == [ids for ids, _ in expected]
        assert [value for _, value in used] == pytest.approx([value for _, value in expected], abs=1e-6)
        assert abs(predicted).max() > 0.05


@pytest.mark.slow
def test_the_command_from_an_empty_root(project):
    plant_flaws(project)
    project.write("rewards.py", (project.path / "rewards.py").read_text() + "\nprint('noise')\n")
    command = ("check", *SKILLED, "sweep=planted")
    first = project.run(*command, "--json")
    assert "warm start done" in first.stderr
    codes = {finding["code"] for finding in json.loads(first.stdout)["findings"]}
    assert codes >= {"equivalent_arms", "dead_component", "inverted_reward", "train_eval_overlap"}
    assert not (project.root / "study").exists()
    assert project.plan(*command[1:]).store.start(project.plan(*command[1:]).plan.runs[0].start).done

    guard = project.write("guard/torch.py", "raise SystemExit('torch was imported')").parent
    env = {"PYTHONPATH": f"{guard}:{__file__.rpartition('/tests/')[0]}"}
    assert project.run(*command, "--json", env=env).stdout == first.stdout
    assert "! dead_component" in project.run(*command, "--strict", status=1, env=env).stdout

    # An edited reward is scored on the same samples, still without torch.
    project.write_rows("test.jsonl", [{"question": "9+9=", "answer": 18}])
    project.add_rewards("")
    sound = ("check", *SKILLED, "reward.weights.brevity=0", "--strict")
    assert "No warnings." in project.run(*sound, env=env).stdout

    # So is one whose file has changed, which only a call of it reads.
    project.add_rewards("def broken(completions): return [float(open('n.txt').read()) for _ in completions]")
    project.write("n.txt", "1")
    project.run(*sound[:-1], env=env)
    project.write("n.txt", "nan")
    assert project.run(*sound, status=2, env=env).stderr.startswith(
        "error: the component broken returned nan"
    )
    assert not project.processes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "overrides", "shortcut"),
    [
        ("recommend", ["task.train_size=64", "advantage=group,sibling"], "the most popular item"),
        ("verify", ["task.max_turn_length=12", "advantage=group,unscaled"], "submit without looking"),
    ],
)
def test_other_tasks(checked, task, overrides, shortcut):
    checkup = checked(
        f"task={task}", "warm_start.steps=2", "eval.batch_size=4", *overrides, groups=8, timed=True
    )
    first, second = checkup.blocks[""].arms
    assert first.sample is second.sample and shortcut in first.phases[0].earnings
    assert checkup.estimate.runs == 2 and "shortcut_crash" not in warnings_of(checkup)
    assert "row_per_usd" not in str(checkup.findings)
    if task == "recommend":  # a group is sixteen distinct beams
        assert len({episode.turns[0] for episode in first.sample.honest.episodes[:16]}) == 16


def test_a_probe_is_not_sampled(project, checked, samplings):
    project.write("sweeps/look.yaml", "probe: true")
    checkup = checked(*TOY, "sweep=look")
    assert ([finding.code for finding in checkup.findings], samplings) == (["not_sampled"], [])


def test_controls_and_an_arm_without_reward_are_shown_and_not_judged(project, checked):
    plant_flaws(project)
    words = (*SKILLED, "design=factorial", "reward.weights.constant=0")
    plain, checkup = checked(*words), checked(*words, "controls=[random,shuffled]")
    unjudged = {"random", "shuffled", "no_correct+no_brevity"}
    flaws = [f for f in checkup.findings if f.code not in ("train_eval_overlap", "smallest_gap", "no_reward")]
    assert flaws and not any(unjudged.intersection(flaw.arms) for flaw in flaws)
    assert [f.code for f in checkup.findings] == [f.code for f in plain.findings]

    content = json.loads(json.dumps(document(checkup), allow_nan=False))
    arms = {arm["name"]: arm for arm in content["arms"]}
    silent = {name: arm["phases"][0]["no_signal"] for name, arm in arms.items()}
    assert (silent["random"], silent["shuffled"], silent["no_correct+no_brevity"]) == (0, silent["full"], 1)
    assert arms["random"]["control"] == "random"
    assert all(abs(content["similarity"]["full"][control]) < 0.4 for control in ("random", "shuffled"))
    console = Console(file=io.StringIO(), width=120)
    show(console, checkup)
    lines = [line for line in console.file.getvalue().splitlines() if line.startswith("5 random")]
    assert lines and not any("dead" in line for line in lines)


def test_a_controls_noise_is_predicted_as_training_pays_it(project, checked):
    words = (*TOY, "reward.control=random", "train.keep_trajectories=true", "train.trl.num_iterations=2")
    checkup = checked(*words)
    (folder,) = execute(checkup.planned.study)
    trained = [episode["advantage"] for step in (1, 3) for episode in folder.trajectories.read(step)]
    assert checkup.blocks[""].arms[0].phases[0].honest.advantages.ravel()[:16].tolist() == trained


def test_the_estimate_counts_a_shared_beginning_once(checked):
    words = (*TOY, "train.max_steps=1000", "curriculum.components=[brevity]", "launcher.slots=1")
    whole = checked(*words, "curriculum.steps=600", timed=True).estimate
    four = checked(*words, "curriculum.steps=600,601,602,603", timed=True).estimate
    assert four.run_seconds / whole.run_seconds == pytest.approx(0.55, abs=0.03)
    assert four.bytes / whole.bytes == pytest.approx(4 * 0.55, abs=0.1)


def test_the_estimate_leaves_out_a_fork_and_gives_gpu_hours_on_slurm(project, checked):
    study = save(project.planned(*TOY))
    execute(study)
    save(plan_fork(study, study.plan.runs, 2, ["reward.weights.brevity=0"], "late", dry_run=False))
    assert (checked(*TOY, timed=True).estimate.runs, checked(*TOY, timed=True).estimate.gpu_hours) == (1, {})
    estimate = checked(*TOY, "launcher=slurm", "train.device=cpu", timed=True).estimate
    assert estimate.gpu_hours.keys() == {"start policy", "uniform"}
    assert estimate.gpu_hours["uniform"] > estimate.run_seconds / 3600


def test_the_estimate_of_a_study_in_stages_is_a_range(checked):
    def last_line(checkup):
        console = Console(file=io.StringIO(), width=120)
        show(console, checkup)
        return " ".join(console.file.getvalue().rpartition("\n\n")[2].split())

    arms = (*TOY, "reward.weights.brevity=0,1")
    three, staged = checked(*arms, "seeds=three", timed=True), checked(*arms, "decide.margin=0.1", timed=True)
    most = staged.estimate
    assert (most.fewest, three.estimate.fewest) == (three.estimate, None)
    assert (most.fewest.runs, most.runs) == run_range(staged.planned.study.plan) == (6, 32)
    assert most.bytes == pytest.approx(three.estimate.bytes * 32 / 6, rel=0.05)
    assert re.search(
        r"With 6 to 32 runs, the sweep takes about .+ to .+, and .+ to .+ of disk", last_line(staged)
    )

    tuning = (
        "train.learning_rate=0.1,0.2,0.3",
        "tune=train.learning_rate",
        "eval.benchmarks.dev=train.jsonl",
    )
    tuned = checked(*arms, *tuning, "seeds=three", timed=True)
    assert (tuned.estimate.runs, tuned.estimate.fewest) == (2 * (3 * 2 + 3), None)
    both = checked(*arms, *tuning, "decide.margin=0.1", timed=True)
    assert (both.estimate.fewest.runs, both.estimate.runs) == run_range(both.planned.study.plan) == (18, 44)


def test_a_comparison_that_has_ended_adds_no_runs_to_the_estimate(checked):
    words = (*TOY, "reward.weights.brevity=0,1", "decide.margin=0.1", "train.max_steps=1")
    study = checked(*words).planned.study
    for run in (run for run in needed_runs(study) if run.arm.endswith("=1")):
        study.run_folder(run).update(state="diverged")
    execute(Study(study.path, study.plan.model_copy(update={"runs": needed_runs(study)[:3]})), EVERY_STAGE)
    estimate = checked(*words, timed=True).estimate
    assert (estimate.runs, estimate.runs_left, estimate.fewest) == (6, 3, None)


@pytest.mark.slow
def test_the_command_makes_the_start_policy_of_a_study_in_stages(project):
    words = (*TOY, "controls=[random]", "decide.margin=0.1", "launcher.slots=1")
    content = project.json("check", *words, "--groups", "8")
    assert (content["estimate"]["fewest"]["runs"], content["estimate"]["runs"]) == (6, 32)
    assert [arm["control"] for arm in content["arms"]] == [None, "random"]
