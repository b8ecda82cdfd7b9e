import pytest

from ablate.spec.errors import ComponentError, UserError
from ablate.store.root import Store
from ablate.tasks import calling
from ablate.tasks.prompts import Prompts
from ablate.tasks.scorer import Scorer, StoredVerdicts

ROWS = [{"id": "q1", "prompt": "1+1=", "answer": "2"}, {"id": "q2", "prompt": "2+2=", "answer": "4"}]


@pytest.fixture
def scorer(project, monkeypatch):
    monkeypatch.setattr(calling, "RETRY_PAUSE_SECONDS", 0)

    def make(source, cache=None, **options):
        rewards = source and str(project.write("mine.py", source))
        return Scorer(Prompts(Prompts.Config(target="prompts", rewards=rewards, **options)), cache)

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
    assert score(made, training={"trainer_state": None}) == [{"a": 1}] * 2
    assert score(made) == [{"a": 1, "b": 2}] * 2


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("[1, float('nan')]", "returned nan for row q2"),
        ("[float('inf'), 1]", "returned inf for row q1"),
        ("[1, '0.5']", "returned '0.5' for row q2"),
        ("[1]", r"returned 1 values for 2 completions \(rows q1, q2\)"),
        ("1.0", "return a list"),
        ("1 / 0", r"failed on rows q1, q2: ZeroDivisionError.* \(mine\.py:1\)"),
        ("__import__('json').loads('')", r"JSONDecodeError.* \(mine\.py:1\)"),
    ],
)
def test_what_is_no_score_names_the_component_and_row(scorer, returned, message):
    with pytest.raises(ComponentError, match=f"the component broken .*{message}"):
        score(scorer(f"def broken(completions): return {returned}"))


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
