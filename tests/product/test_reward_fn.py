"""`ablate.reward_fn` pays what the arm's own training paid."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import ablate
from ablate.planning.planner import save
from tests.jobs import execute
from tests.project import REWARDS, TOY, Project
from tests.tiny_models import build_model, byte_codec

SWEEP = """
arms:
  late:
    reward.weights.brevity: 2
    curriculum.points: [{step: 0, factors: {brevity: 0}}, {step: 1}]
  gated: {reward.gates.brevity.by: brevity, reward.gates.brevity.at_least: -0.25}
  apart: {train.trl.multi_objective_aggregation: normalize_then_sum}
controls: [random]
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("portable") / "project")
    project.write("sweeps/mine.yaml", SWEEP)
    study = save(project.planned(*TOY, "sweep=mine", "train.max_steps=2", "train.keep_trajectories=true"))
    execute(study, ("warm_start", "train"))
    return study


@pytest.mark.parametrize("arm", ["late", "gated"])
def test_both_signatures_pay_what_training_paid(study, arm):
    (run,) = (run for run in study.plan.runs if run.arm == arm)
    episodes = [list(study.run_folder(run).trajectories.read(step)) for step in (1, 2)]
    for finished, batch in enumerate(episodes):
        prompts, texts = [e["prompt"] for e in batch], [e["turns"][0]["text"] for e in batch]
        answers, paid = [sum(map(int, p[:-1].split("+"))) for p in prompts], [e["reward"] for e in batch]
        for_trl, state = ablate.reward_fn(study.path, arm), SimpleNamespace(global_step=finished)
        assert for_trl(prompts, texts, answer=answers, trainer_state=state) == paid
        for_verl = ablate.reward_fn(study.path, arm, signature="verl", step=finished)
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(for_verl, prompts, texts, answers))
        assert [result["score"] for result in results] == paid
        assert [result["brevity"] for result in results] == [-len(text) / 10 for text in texts]
    assert len({episode["reward"] for batch in episodes for episode in batch}) > 1


def test_stock_trl_trains_with_it_and_follows_the_curriculum(study, tmp_path):
    options = {"max_steps": 2, "max_completion_length": 4, "logging_steps": 1, "num_generations": 4}
    settings = GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], save_strategy="no", **options)
    rows, tokenizer = Dataset.from_list([{"prompt": "1+1=", "answer": "none"}] * 4), byte_codec().tokenizer
    reward = ablate.reward_fn(study.path, "late")
    trainer = GRPOTrainer(build_model(), reward, settings, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    first, second = (line["reward"] for line in trainer.state.log_history if "reward" in line)
    assert first == 0 > second


@pytest.mark.parametrize(
    ("arm", "options", "message"),
    [
        ("random", {}, "is a control"),
        ("apart", {}, "has no total"),
        ("gatd", {}, "did you mean gated"),
        ("late", {"signature": "verl"}, "pass step= to reward_fn"),
        ("late", {"signature": "TRL"}, "choose from trl, verl"),
    ],
)
def test_what_no_function_can_give_is_refused(study, arm, options, message):
    with pytest.raises(ablate.UserError, match=message):
        ablate.reward_fn(study.path, arm, **options)


def test_a_missing_column_is_named(study):
    with pytest.raises(ablate.UserError, match="needs the column answer"):
        ablate.reward_fn(study.path, "gated")(["1+1="], ["2"])


def test_an_edit_since_the_launch_is_named(project, preflight_in_process):
    study = save(project.planned(*TOY))
    project.write("rewards.py", REWARDS.replace("/ 10", "/ 5"))
    with pytest.warns(UserWarning, match=r"rewards\.py was edited"):
        ablate.reward_fn(study.path, study.plan.arms[0].name)


def test_verls_ground_truth_beats_a_key_of_extra_info(study):
    reward = ablate.reward_fn(study.path, "gated", signature="verl")
    assert reward("gsm8k", "72", "72", {"answer": "48 / 2 = 24 #### 72"})["correct"] == 1


def test_a_reward_of_verls_keeps_what_verl_passes_and_reads_a_whole_dialogue(project, preflight_in_process):
    source = "def compute_score(solution_str, extra_info):\n"
    source += "    return 100 * extra_info['num_turns'] + len(solution_str)"
    project.write("rewards.py", source)
    row = {"data_source": "sums", "reward_model": {"ground_truth": "2"}}
    for name in ("train", "test"):
        project.write_rows(f"{name}.jsonl", [row | {"question": name}])
    path = save(project.planned(*TOY)).path
    assert (
        ablate.reward_fn(path, "uniform", signature="verl")("sums", "2", "2", {"num_turns": 8})["score"]
        == 801
    )
    said = [{"role": role, "content": "ab"} for role in ("assistant", "tool", "assistant")]
    columns = {name: [value] for name, value in row.items()}
    assert ablate.reward_fn(path, "uniform")([[{"role": "user", "content": "?"}]], [said], **columns) == [406]
