"""`task.tools` and `task.environment`, as a user meets them."""

import json
import random
import sys

import pytest

import ablate
from ablate.check.sampling import ScriptedBackend
from ablate.evaluate.predictions import score_file
from ablate.planning.planner import save
from ablate.rollout.loop import play
from ablate.rollout.policy import Policy
from ablate.rollout.tool_format import tool_format
from ablate.spec import usercode
from ablate.spec.config import TaskConfig
from ablate.spec.errors import ComponentError, UserError
from ablate.tasks.episode import json_tool_call
from ablate.tasks.loading import build_task, with_task_schema
from ablate.tasks.scorer import Scorer
from tests.jobs import execute
from tests.project import TOY
from tests.tasks.agents import SOURCE, save_chat_model
from tests.trainers.short_runs import EVERY_STAGE, SHORT, assert_resumes_exactly, noisy_rewards

pytestmark = pytest.mark.usefixtures("preflight_in_process")

ADD = json_tool_call("add", {"amount": 2})
COUNTER = ("task.environment=agent.py:Counter", "task.rewards=agent.py")


@pytest.fixture
def agent(project, monkeypatch):
    project.write("agent.py", SOURCE)
    monkeypatch.chdir(project.path)

    def build(target="ablate.tasks.prompts.Prompts", **keys):
        return build_task(TaskConfig(_target_=target, **keys))

    return build


def row_of(task, **columns):
    return task.check_row({"id": 0, "prompt": "Go.", "answer": 4} | columns)


def test_an_episode_goes_on_while_the_model_calls_tools(agent):
    task = agent(environment="agent.py:Counter", components={"reached": "agent.py:reached"})
    episode = task.replay(row_of(task), [ADD] * 7 + ["Done.", "Never said."])
    assert episode.prompt == [{"role": "user", "content": "Go. Reach 4."}]
    assert [turn.observation for turn in episode.turns] == ["2", "4", "6", "8", "10", "12", "14", None]
    (scores,) = Scorer(task).score([episode])
    assert (episode.ending, scores["Counter"], scores["reached"]) == ("done", -2.5, 1)


@pytest.mark.parametrize("tools", ["agent.py", ["agent.py:double", "agent.py:halve"], "listed.py:TOOLS"])
def test_tools_are_named_one_by_one_as_a_list_or_as_a_file(agent, project, tools):
    project.write("listed.py", "from agent import double, halve\nTOOLS = [double, halve]")
    assert [schema["function"]["name"] for schema in agent(tools=tools).tools] == ["double", "halve"]


def test_a_tool_that_exits_is_an_error_which_the_model_reads(agent, project):
    project.write("run.py", 'def run() -> str:\n    """Run code."""\n    raise SystemExit(3)')
    task = agent(tools="run.py")
    episode = task.replay(row_of(task), [json_tool_call("run", {})])
    assert (episode.turns[0].observation, task.score(episode)) == ("{'error': '3'}", {"tool_errors": 1})


def test_an_instance_serves_many_episodes_and_never_two_at_once(agent):
    task, kind = agent(environment="agent.py:Counter"), usercode.load("agent.py:Counter")
    assert kind.made == 0
    held = [task.replay(row_of(task), [ADD] * calls) for calls in (1, 2, 3)]
    for _ in range(5):
        task.replay(row_of(task), [ADD])
    assert ([episode.row["environments"].value for episode in held], kind.made) == ([2, 4, 6], 4)


def test_a_held_out_row_always_gets_the_same_draw_and_training_does_not(agent):
    task = agent(environment="agent.py:Dice")
    first, second = task.rows(None, "test")[:2]
    state = random.getstate()
    assert task.begin(first).prompt == task.begin(first, sample=1).prompt != task.begin(second).prompt
    assert random.getstate() == state
    task.prepare(None, "train", print)
    assert len({str(task.begin(first).prompt) for _ in range(4)}) > 1


def test_a_replay_draws_what_the_evaluation_drew(agent, project):
    roll = "import random\nclass Die:\n def reset(self): ...\n def get_reward(self): return random.random()\n"
    project.write("die.py", roll + ' def roll(self) -> float:\n  """Roll."""\n  return random.random()')
    task = agent(environment="die.py:Die")
    played = [task.replay(row_of(task, id=n), [json_tool_call("roll", {})] * 2) for n in (1, 1, 2)]
    drawn = [(*(turn.observation for turn in e.turns), task.score(e)["Die"]) for e in played]
    assert drawn[0] == drawn[1] and len({*drawn[0], *drawn[2]}) == 6


def test_several_environments_are_ranked_on_all_rows_and_split_by_all_columns(agent, project):
    source = "from agent import Counter\nclass Other(Counter): ...\nBOTH = {0: Counter, 1: Other}"
    project.write("both.py", source)
    project.write_rows("mix.jsonl", [{"prompt": "Go.", "answer": n, "environment": n % 2} for n in range(40)])
    task = agent(environment="both.py:BOTH", data="mix.jsonl", data_to_split="mix.jsonl", hold_out=0.3)
    trained, held_out = task.rows("mix.jsonl", "train"), task.rows(None, "test")
    assert [{row["environment"] for row in side} for side in (trained, held_out)] == [{0, 1}] * 2
    scorer = Scorer(task)
    scores = scorer.score([task.replay(row, ["No."]) for row in held_out])
    assert [score[next(iter(scorer.directions))] for score in scores] == [
        -row["answer"] / 4 for row in held_out
    ]


def test_a_file_of_tools_offers_decorated_functions_and_no_grader(agent, project):
    cached = 'import functools\n@functools.cache\ndef today() -> str:\n    """The day."""\n'
    project.write("tools.py", cached + "def compute_score(solution_str, ground_truth): ...")
    assert [schema["function"]["name"] for schema in agent(tools="tools.py").tools] == ["today"]


def test_a_reset_that_returns_no_text_is_refused(agent, project):
    project.write("bad.py", "class A:\n def reset(self): return [{'role': 'user', 'content': 'Hi'}]")
    task = agent(environment="bad.py:A")
    with pytest.raises(ComponentError, match="return text or None"):
        task.begin(row_of(task))


def test_a_subclass_of_prompts_gets_tools_unless_the_key_is_its_own(agent, project):
    source = """
        from ablate.tasks.prompts import Prompts

        class Loud(Prompts):
            def prompt(self, row):
                return row["prompt"].upper()

        class Staged(Prompts):
            class Config(Prompts.Config):
                environment: str = "production"
    """
    project.write("own.py", source)
    loud = agent("own.py:Loud", environment="agent.py:Counter")
    episode = loud.replay(row_of(loud), [ADD])
    assert (episode.prompt[0]["content"], episode.turns[0].observation) == ("GO. Reach 4.", "2")
    assert not agent("own.py:Staged").tools


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        ("def find(query): ...", "task.tools=bad.py", "the tool find cannot be described"),
        ("class A: ...", "task.tools=bad.py:A", "give it as task.environment"),
        ("", "task.tools=bad.py", "names no function"),
        ("", "task.tools=[agent.py,agent.py:halve]", "2 tools are called halve"),
        ("", "task.environment=agent.py", "must name a class"),
        ("", "task.environment=agent.py:Countr", "did you mean Counter?"),
        ("class A: ...", "task.environment=bad.py:A", "A has no method reset"),
        ("class A:\n def __init__(self, url): ...", "task.environment=bad.py:A", "without arguments"),
        ("", "task.environment=agent.py:BOTH", "no column environment"),
        ("", "task.rewards=agent.py", "task.environment=FILE.py:CLASS"),
    ],
)
def test_a_mistake_is_named_at_planning(agent, project, source, override, message):
    project.write("bad.py", source)
    with pytest.raises(UserError) as refusal:
        project.plan(*TOY, override)
    assert message in str(refusal.value)


def test_a_reward_that_reads_environments_is_not_cached(agent, project):
    with pytest.raises(UserError, match="cannot see an environment's state"):
        project.plan(*TOY, *COUNTER, "task.components.reached.cache=true")


def test_a_failing_reset_names_its_row_and_line(agent, project):
    project.write("bad.py", "class A:\n    def reset(self, **row):\n        return row['absent']")
    task = agent(environment="bad.py:A")
    with pytest.raises(ComponentError, match=r"A.reset on row 0 failed: KeyError.*bad.py:3"):
        task.begin(row_of(task))


def test_calls_in_a_format_that_nobody_can_read_are_refused(agent, project):
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "CALL {{ c.function.name }}{% endfor %}<|im_end|>{% endfor %}"
    )
    model = save_chat_model(project.path / "model", template)
    with pytest.raises(UserError, match="a form that TRL cannot parse"):
        project.plan("task=toy", f"model={model}", *COUNTER)


def test_a_models_second_template_is_used_for_tools_and_enters_ids(agent, project):
    from trl.chat_template_utils import qwen3_chat_template

    model = save_chat_model(project.path / "model", "{% for m in messages %}{{ m.content }}{% endfor %}")
    words, ids = ("task=toy", f"model={model}", *COUNTER), set()
    for greeting in ("", "Hello."):
        project.write("model/additional_chat_templates/tool_use.jinja", greeting + qwen3_chat_template)
        plan = project.plan(*words, f"root=root{len(ids)}").plan
        ids.add(plan.runs[0].id)
        codec = Policy.given(plan.config_of(plan.runs[0])).load_codec()
        assert (tool_format(codec) is None) == bool(greeting)
    assert len(ids) == 2


def test_a_template_without_tools_gets_them_as_text(agent, project):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    model = save_chat_model(project.path / "model", template)
    plan = project.plan("task=toy", f"model={model}", *COUNTER, "task.max_completion_length=200").plan
    config = with_task_schema(plan.config_of(plan.runs[0]))
    task, codec = build_task(config.task), Policy.given(config).load_codec()
    backend = ScriptedBackend([ADD, "Done."], codec, codec.tokenizer.eos_token_id)
    (episode,) = play(task, task.rows("test.jsonl", "test")[:1], 1, backend, codec)
    assert '"name": "add", "description": "Raise the counter."' in codec.decode(episode.prompt_ids)
    assert codec.decode(episode.completion_ids) == f"{ADD}user\n2Done."
    assert [message["role"] for message in episode.messages] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("old", "new", "trains_again"),
    [
        ("Double a number.", "Twice.", True),
        ("2 * number", "3 * number", True),
        ("self.value += amount", "self.value -= amount", True),
        ("self.value) / 4", "self.value) / 5", True),
        ("import random", "import random  # a comment", False),
    ],
)
def test_an_edit_of_what_the_model_meets_trains_again(agent, project, old, new, trains_again):
    words = (*TOY, *COUNTER, "task.tools=agent.py", "train.max_steps=1", "warm_start.steps=1")
    study = save(project.planned(*words))
    execute(study)
    project.write("agent.py", SOURCE.replace(old, new))
    del sys.modules[usercode.load("agent.py").__name__]  # a real preflight is a new process
    assert (project.plan(*words).plan.runs[0].id != study.plan.runs[0].id) == trains_again


def test_an_environment_without_data_resumes_exactly_and_its_traces_score_alike(agent, project, monkeypatch):
    noisy_rewards(project)
    scored = "    def get_reward(self):\n        return self.secret / 10**6\n\n\nBOTH ="
    project.write("agent.py", SOURCE.replace("\nBOTH =", scored))
    project.write(
        "rewards.py", (project.path / "rewards.py").read_text().replace("def correct", "def _correct")
    )
    words = (*SHORT, "model=toy", "task.data=null", "task.eval_data=null", "task.prompt_field=prompt")
    words += ("task.environment=agent.py:Dice", "task.tools=agent.py:double", "warm_start.steps=1")
    study = assert_resumes_exactly(project, monkeypatch, *words)
    assert "train_eval_overlap" not in {notice.code for notice in study.plan.warnings}
    execute(study, EVERY_STAGE)
    (run,) = study.plan.runs
    start, end = (study.cell_folder(run, cells[0]) for cells in (run.start_cells, run.cells))
    drawn = end.summary().metrics["Dice"]
    assert 0 < drawn == start.summary().metrics["Dice"]
    config = with_task_schema(study.plan.config_of(run))
    again = score_file(end.path / "traces.jsonl", Scorer(build_task(config.task)), config)
    assert again["metrics"]["Dice"] == drawn


def test_scoring_a_file_makes_its_calls_again(agent, project):
    call = {"type": "function", "function": {"name": "add", "arguments": {"amount": 4}}}
    as_openai = {"type": "function", "function": call["function"] | {"arguments": json.dumps({"amount": 4})}}
    completions = [[{"role": "assistant", "content": None, "tool_calls": [c]}] for c in (call, as_openai)]
    completions += [json_tool_call("add", {"amount": 4}), "No."]
    path = project.write_rows(
        "done.jsonl", [{"question": "Go.", "answer": 4, "completion": c} for c in completions]
    )
    plan = project.plan(*TOY, *COUNTER, "task.components.talk.enabled=false").plan
    config = with_task_schema(plan.config_of(plan.runs[0]))
    metrics = score_file(path, Scorer(build_task(config.task)), config)["metrics"]
    assert (metrics["reached"], metrics["Counter"], metrics["tool_errors"]) == (0.75, -0.25, 0)


def test_the_warm_start_imitates_a_completions_calls(agent):
    task = agent(environment="agent.py:Counter")
    call = {"type": "function", "function": {"name": "add", "arguments": {"amount": 2}}}
    completion = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    row = row_of(task, completion=[*completion, {"role": "assistant", "content": "Done."}])
    assert list(task.demonstrations([row], 0, random.Random(0))) == [(row, [ADD, "Done."])]


def test_the_reward_goes_back_to_trl_with_its_environments(agent, project):
    project.write("plain.py", SOURCE.replace("def get_reward", "def _reward"))
    words = (*TOY, "task.rewards=plain.py", "reward.weights.talk=0", "reward.weights.reached=3")
    save(project.planned(*words, "task.environment=plain.py:Counter"))
    counter = usercode.load("plain.py:Counter")()
    counter.value, chat = 4, [{"role": "user", "content": "Go."}]
    reward = ablate.reward_fn("study", "uniform", root=project.root)
    assert reward(
        [chat],
        [[{"role": "assistant", "content": ""}]],
        environments=[counter],
        answer=[4],
        completion_ids=[[1]],
    ) == [3]
    save(project.planned(*words, "task.environment=agent.py:Counter"))
    with pytest.raises(UserError, match="which TRL adds by itself"):
        ablate.reward_fn("study", "uniform", root=project.root)
