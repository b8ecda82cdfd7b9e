import random
import threading

import psutil
import pytest

from ablate.spec.config import RewardConfig, TrainConfig
from ablate.spec.errors import ComponentError, UserError
from ablate.store.root import Store
from ablate.tasks.components import calling
from ablate.tasks.components.arguments import Context
from ablate.tasks.components.cache import StoredVerdicts
from ablate.tasks.components.trainer_state import Course
from ablate.tasks.prompts import Prompts
from ablate.tasks.scorer import Scorer
from tests.project import wait_until

ROWS = [{"id": "q1", "prompt": "1+1=", "answer": "2"}, {"id": "q2", "prompt": "2+2=", "answer": "4"}]


@pytest.fixture
def scorer(project, monkeypatch):
    monkeypatch.setattr(calling, "RETRY_PAUSE_SECONDS", 0)

    def make(source, cache=None, weights=None, **options):
        rewards = source and str(project.write("mine.py", source))
        task = Prompts(Prompts.Config(target="prompts", rewards=rewards, **options))
        return Scorer(task, cache, RewardConfig(weights=weights or {}))

    return make


def score(scorer, texts=("2", "5"), **options):
    episodes = [scorer.task.replay(row, [text]) for row, text in zip(ROWS, texts, strict=True)]
    for episode in episodes:
        episode.completion_ids = list(range(len(episode.text)))
    return scorer.score(episodes, **options)


def test_only_public_functions_of_completions_are_components(scorer):
    made = scorer("""
        from os.path import join
        from tests.tasks.test_components import imported_reward

        def parse(text): return text
        def _private(completions): return [0, 0]
        def correct(completions, answer): return [parse(c) == a for c, a in zip(completions, answer)]
        async def judge(prompts, completions, **kwargs): return [len(p) for p in prompts]
    """)
    assert made.components == ["correct", "judge"]
    assert score(made) == [{"correct": 1, "judge": 4}, {"correct": 0, "judge": 4}]


def imported_reward(completions, scale=1.0, **kwargs):
    return [scale] * len(completions)


def make_reward(value):
    return lambda completions: [value] * len(completions)


def test_components_by_import_path_with_arguments(scorer):
    components = {
        "bound": {"function": f"{__name__}.imported_reward", "args": {"scale": 3}},
        "made": {"function": f"{__name__}:make_reward", "args": {"value": 2}},
        "trl": {
            "function": "trl.rewards.get_soft_overlong_punishment",
            "args": {"max_completion_len": 4, "soft_punish_cache": 2},
        },
    }
    scores = score(scorer(None, components=components), texts=("2", "555"))
    assert scores == [{"bound": 3, "made": 2, "trl": 0}, {"bound": 3, "made": 2, "trl": -0.5}]


def test_a_misspelled_argument_is_not_swallowed(scorer):
    with pytest.raises(UserError, match=r"args\.scael.*did you mean scale"):
        scorer(None, components={"c": {"function": f"{__name__}.imported_reward", "args": {"scael": 3}}})


def test_chat_prompts_get_chat_completions(scorer):
    made = scorer(
        "def c(completions): return [m[0]['content'] == '2' for m in completions]",
        chat=True,
    )
    assert score(made) == [{"c": 1}, {"c": 0}]


def test_training_leaves_out_what_is_for_evaluation_only(scorer):
    made = scorer(
        "def a(completions): return [1, 1]\ndef b(completions): return [2, 2]",
        components={"b": {"eval_only": True}},
    )
    assert made.components == ["a"]
    assert score(made, context=Context(training=True)) == [{"a": 1}] * 2
    assert score(made) == [{"a": 1, "b": 2}] * 2


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("[1, float('nan')]", "returned nan for row q2"),
        ("[float('inf'), 1]", "returned inf for row q1"),
        ("[1, '0.5']", "returned '0.5' for row q2"),
        ("[1]", r"returned a list of 1 for 2 completions \(rows q1, q2\)"),
        ("1.0", "return a list"),
        ("1 / 0", r"failed on rows q1, q2: ZeroDivisionError.* \(mine\.py:1\)"),
        ("__import__('json').loads('')", r"JSONDecodeError.* \(mine\.py:1\)"),
    ],
)
def test_what_is_no_score_names_the_component_and_row(scorer, returned, message):
    with pytest.raises(ComponentError, match=f"the component broken .*{message}"):
        score(scorer(f"def broken(completions): return {returned}"))


def test_an_empty_completion_is_named_as_a_likely_cause(scorer):
    made = scorer("def first(completions): return [len(text.split()[0]) for text in completions]")
    with pytest.raises(ComponentError, match=r"IndexError.*; 1 of the 2 completions had no text"):
        score(made, texts=("2", " "))


def test_a_column_is_suggested_only_as_it_can_be_written(scorer):
    (component,) = scorer("def heavy(completions, weight): ...").added
    with pytest.raises(UserError, match=r"read kwargs\['weight_\(%\)'\]"):
        component.require_columns(["Weight (%)", "weight_(%)"], "d.csv")
    with pytest.raises(UserError, match=r"choose from no_answer$"):
        component.require_columns(["No Answer", "no_answer", "Nr."], "d.csv")


def test_none_and_array_values(scorer):
    made = scorer(
        "from numpy import *\ndef a(completions): return None, True_\ndef b(completions): return ones(2)"
    )
    assert score(made) == [{"a": None, "b": 1}, {"a": 1, "b": 1}]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_call_that_hangs_is_retried_and_then_fails(scorer, kind):
    wait = "time.sleep" if kind == "def" else "await asyncio.sleep"
    source = f"""
        import asyncio, time
        calls = []
        {kind} judge(completions):
            calls.append(1)
            {wait}(0 if len(calls) == 3 else 60)
            return [len(calls)] * 2
    """
    made = scorer(source, components={"judge": {"timeout": 1, "retries": 2}})
    assert score(made) == [{"judge": 3}] * 2
    with pytest.raises(ComponentError, match=r"judge failed on rows q1, q2: no answer in 1 s"):
        score(made)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_concurrency_bounds_the_calls_in_flight(scorer, concurrency):
    source = """
        import asyncio
        flying = []
        async def judge(completions):
            flying.append(1)
            await asyncio.sleep(0.01)
            seen = len(flying)
            flying.pop()
            return [seen]
    """
    scores = score(scorer(source, components={"judge": {"concurrency": concurrency}}))
    assert max(s["judge"] for s in scores) == concurrency


def test_a_cached_verdict_is_asked_for_once_for_each_version_of_the_code(scorer, tmp_path):
    source = "calls = []\ndef judge(completions):\n    calls.append(1)\n    return [len(calls)]"

    def judged(texts, code):
        cache = StoredVerdicts(Store(tmp_path), {"judge": code})
        return [
            s["judge"] for s in score(scorer(source, cache, components={"judge": {"cache": True}}), texts)
        ]

    assert judged(("a", "b"), "v1") == [1, 2]
    assert judged(("a", "c"), "v1") == [1, 3]
    assert judged(("a", "c"), "v2") == [4, 5]


def test_helpers_and_imports_are_left_out_and_listed_until_a_weight_names_them(scorer):
    source = """
        from functools import partial
        from tests.tasks.test_components import imported_reward

        def ask(prompts, **kwargs): return [7 for _ in prompts]
        ask_briefly = partial(ask, words=3)
        def make(scale, **options):
            def reward(completions: list): return [scale, scale]
            return reward
        def count(completion_ids): return [len(ids) for ids in completion_ids]
        def by_answer(answer, **kwargs): return [int(a) for a in answer]
        def judge(completions, prompts): return ask_briefly(prompts)
        for name, function in {"made": partial(make(3))}.items():
            globals()[name] = function
        REWARDS = [judge, lambda completions: [0, 0]]
    """
    made = scorer(source)
    assert score(made) == [{"judge": 7, "made": 3}] * 2
    (notice,) = made.left_out_notices()
    for part in (
        "imported_reward (is only imported)",
        "ask (is a helper",
        "by_answer (takes",
        "REWARDS[1] (",
    ):
        assert part in notice.message

    made = scorer(source, weights={"imported_reward": 1, "count": 0, "by_answer": 2})
    assert score(made)[1] == {"judge": 7, "made": 3, "imported_reward": 1, "count": 1, "by_answer": 4}
    assert "imported_reward" not in next(made.left_out_notices()).message


def test_wrappers_get_what_they_and_the_wrapped_function_ask_for(scorer):
    made = scorer("""
        from functools import wraps

        def _batched(one):
            @wraps(one)
            def reward(completions, answer, **kwargs): return list(map(one, completions, answer))
            return reward
        def _with_client(function):
            @wraps(function)
            def reward(*args, **kwargs): return function(*args, client=5, **kwargs)
            return reward

        @_batched
        def same(completion, truth): return completion == truth
        @_with_client
        def served(completions, client, answer): return [client + int(a) for a in answer]
    """)
    assert [component.lacking(["answer"]) for component in made.added] == [None, None]
    assert [component.lacking([]) for component in made.added] == ["answer", "answer"]
    assert score(made) == [{"same": 1, "served": 7}, {"same": 0, "served": 9}]


def test_a_component_that_is_off_is_not_loaded_or_called(scorer):
    source = "def a(completions): return [1, 1]\ndef b(completions): raise RuntimeError('no sandbox')"
    with pytest.raises(ComponentError, match=r"no sandbox.*task\.components\.b\.enabled=false"):
        score(scorer(source, weights={"b": 0}))
    off = {"b": {"enabled": False}, "c": {"function": "absent.py:c", "enabled": False}}
    assert score(scorer(source, components=off)) == [{"a": 1}] * 2
    with pytest.raises(UserError, match="defines no bb; did you mean b"):
        scorer(source, components={"bb": {"enabled": False}})


def test_a_reward_of_environments_names_the_key_that_gives_them(scorer):
    (component,) = scorer("def reached(environments, answer, **kwargs): ...").added
    with pytest.raises(UserError, match="environment=FILE"):
        component.require_columns(["answer"], "d.csv")


def test_each_call_gets_its_own_arguments(scorer):
    made = scorer(
        """
        def first(completions, answers, prompts, completion_ids, episodes):
            taken = [len(a["all"]) + len(p) + len(ids) for a, p, ids in zip(answers, prompts, completion_ids)]
            for a, p, ids, episode in zip(answers, prompts, completion_ids, episodes):
                a["all"].pop(), p.pop(), ids.pop(), episode.row["answers"]["all"].pop()
            return taken
        second = first
        """,
        chat=True,
    )
    episodes = [made.task.replay(ROWS[0] | {"answers": {"all": [1, 2]}}, ["2"])] * 2
    episodes[0].completion_ids = [5]
    assert made.score(episodes) == made.score(episodes) == [{"first": 4, "second": 4}] * 2


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("options", [{}, {"timeout": 60}, {"concurrency": 2}])
def test_an_exit_is_a_failure_of_that_component(scorer, kind, options):
    made = scorer(f"import sys\n{kind} quits(completions): sys.exit(0)", components={"quits": options})
    with pytest.raises(ComponentError, match=r"quits failed on .* sys\.exit\(0\) \(mine\.py:2\)"):
        score(made)


@pytest.mark.parametrize("options", [{"timeout": 60}, {"retries": 1}, {"cache": True}, {"concurrency": 2}])
def test_no_option_takes_signals_from_a_reward(scorer, options):
    source = """
        from math_verify import parse, verify
        def _same(text, truth):
            try: return verify(parse(truth), parse(text))
            except Exception: return 0
        def equal(completions, answer): return list(map(_same, completions, answer))
    """
    scores = score(scorer(source, components={"equal": options}), texts=(r"$\frac{4}{2}$", "5"))
    assert scores == [{"equal": 1}, {"equal": 0}]


@pytest.mark.parametrize(
    ("hang", "concurrency"),
    [
        ("while True: pass", None),
        ("while True: pass", 2),
        ("re.match('(a+)+$', 'a' * 99 + '!')", None),
        ("try: time.sleep(600)\n    except: return [0] * len(completions)", None),
        ("subprocess.Popen(['sleep', '600']).wait()", None),
        ("subprocess.Popen(['sleep', '600']).wait()", 2),
    ],
)
def test_a_call_that_times_out_is_stopped(scorer, hang, concurrency):
    def running():
        children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
        return {*children, *threading.enumerate()}

    source = f"import re, subprocess, time\ndef slow(completions):\n    {hang}"
    made, before = (
        scorer(source, components={"slow": {"timeout": 0.2, "concurrency": concurrency}}),
        running(),
    )
    with pytest.raises(ComponentError, match=r"slow failed on .*: no answer in 0\.2 s"):
        score(made)
    wait_until(lambda: running() <= before, what="the end of the call")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_component_of_weight_0_leaves_the_random_state_alone(scorer, kind):
    import numpy
    import torch

    source = f"""
        import random, numpy, torch
        {kind} watcher(completions): return [random.random() + numpy.random.rand(), torch.rand(1)]
        {kind} noisy(completions): return [random.random() + numpy.random.rand(), torch.rand(1)]
    """

    def drawn(**options):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        return [s["noisy"] for s in score(scorer(source, **options), context=Context(training=True))]

    alone = drawn(components={"watcher": {"enabled": False}})
    assert drawn(weights={"watcher": 0}) == alone != drawn()


def test_a_cached_value_that_follows_the_step_is_kept_for_each_step(scorer, tmp_path):
    source = "def late(completions, **kwargs): return [kwargs['trainer_state'].global_step]"
    made = scorer(
        source, StoredVerdicts(Store(tmp_path), {"late": "v1"}), components={"late": {"cache": True}}
    )
    course = Course(TrainConfig(), 8)
    assert [score(made, context=Context(course.state_at(step)))[0]["late"] for step in (1, 2)] == [1, 2]
