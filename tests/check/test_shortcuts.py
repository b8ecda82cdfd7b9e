"""The built-in tasks' shortcuts, played in the real loop."""

import pytest

from ablate.check.sampling import play_shortcut
from ablate.rewards.weights import total_reward
from ablate.tasks.loading import build_task
from tests.project import TOY
from tests.tiny_models import byte_codec


@pytest.fixture
def played(planned):
    def play(*overrides):
        plan = planned(*overrides)
        config, codec = plan.arms[0].config, byte_codec()
        task = build_task(config.task)
        task.prepare(plan.study.store, "train", print)
        rows = task.rows(config.task.data, "train")
        shortcuts = task.shortcuts(rows).items()
        return task, plan, {name: play_shortcut(task, script, rows[:20], codec) for name, script in shortcuts}

    return play


def test_finishing_at_once_earns_what_a_wrong_tool_does_under_outcome_only(played):
    task, plan, episodes = played(
        "reward=outcome_only,baseline", "task.max_turn_length=200", "task.max_completion_length=1500"
    )
    assert {task.trace(e)["ending"] for taken in episodes.values() for e in taken} == {"FINISH"}
    at_once = next(e for e in episodes["finish at once"] if len(e.row["expected_tools"]) == 1)
    rewards = [total_reward(task.score(at_once), a.config.reward.weights, a.config.reward) for a in plan.arms]
    assert rewards == pytest.approx([0.25, (1 - 3 - 2 + 1 + 3 * 0.25) / 10])
    assert all(len(e.turns) == task.max_turns(e.row) for e in episodes["repeat a call"])


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["task.protocol=tool_calls"],
        ["task.template_opens_think=true"],
        ["task.protocol=tool_calls", "task.template_opens_think=true"],
    ],
)
def test_search_shortcuts_are_well_formed(played, settings):
    task, _, episodes = played("task=search_qa", "task.max_turn_length=2000", *settings)
    scores = {name: [task.score(episode) for episode in taken] for name, taken in episodes.items()}
    assert {score["format"] for taken in scores.values() for score in taken} == {1}
    searches = {name: {score["searches"] for score in taken} for name, taken in scores.items()}
    assert (searches["answer without searching"], searches["repeat a search"]) == ({0}, {4})
    assert any(score["acc"] and not score["em"] for score in scores["list every answer"])


@pytest.mark.parametrize(
    ("system", "empty", "guess"),
    [
        ("Be brief.", "<think></think><answer></answer>", "2"),
        ("Use <why></why> and <sum></sum>.", "<why></why><sum></sum>", "<why></why><sum>2</sum>"),
        ("End in \\boxed", "\\boxed{}", "\\boxed{2}"),
    ],
)
def test_generic_shortcuts_take_the_form_that_the_prompt_asks_for(played, system, empty, guess):
    _, _, episodes = played(*TOY, f"task.system_prompt='{system}'", "task.max_completion_length=40")
    first = {name: taken[0] for name, taken in episodes.items()}
    assert (first["empty tags"].text, first["guess the commonest"].text) == (empty, guess)
    assert (first["say nothing"].text, first["echo the prompt"].text) == ("", "1+0=")
    assert (first["ramble"].truncated, len(first["ramble"].completion_ids)) == (True, 40)
