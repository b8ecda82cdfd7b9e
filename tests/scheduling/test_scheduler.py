"""The scheduler on generated graphs, in which jobs fail, and on the graphs of real plans."""

from pathlib import Path
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.scheduling.graph import STAGES, Artifact, Job, graph_of, subgraph
from ablate.scheduling.scheduler import UNSUCCESSFUL, Snapshot, next_jobs, outstanding, states
from tests.project import TOY

seeded = settings(derandomize=True, max_examples=200, deadline=None)


@st.composite
def graphs(draw):
    """Each job has up to two early artifacts, like checkpoints, and then its result."""
    graph, offered = {}, []
    for number in range(draw(st.integers(1, 10))):
        key = f"job{number}"
        inputs = st.lists(st.sampled_from(offered), max_size=2, unique=True) if offered else st.just([])
        own = [Artifact(key, Path(key, str(part))) for part in range(draw(st.integers(1, 3)))]
        wanted = draw(st.integers(0, 7)) > 0
        stage = draw(st.sampled_from(STAGES))
        job = Job(None, stage, key, None, SimpleNamespace(), own[-1:], draw(inputs), draw(inputs), wanted)
        job.writes = own
        graph[key] = job
        offered += own
    return graph


def play(graph, data, slots):
    """Run the graph with jobs that advance in any order and may fail. Yield the store after each event."""
    store, running = Snapshot(set(), {}), {}
    while True:
        now = states(graph, store)
        yield store, now
        ready = next_jobs(now, slots)
        if ready and len(running) < slots and (not running or data.draw(st.booleans())):
            running[ready[0]] = list(ready[0].writes)
            store.activity[ready[0].key] = "running"
        elif not running:
            return
        else:
            job = data.draw(st.sampled_from(list(running)))
            ending = data.draw(st.sampled_from([*UNSUCCESSFUL, *[None] * 12]))
            if not ending:
                store.artifacts.add(running[job].pop(0))
            if ending or not running[job]:
                del running[job]
                store.activity[job.key] = ending or "pending"


@seeded
@given(graphs(), st.integers(1, 4), st.data())
def test_a_job_starts_only_with_its_inputs_and_none_is_left_behind(graph, slots, data):
    settled = {}
    for store, now in play(graph, data, slots):
        for job, state in now.items():
            assert settled.get(job, state) == state
            if state not in ("ready", "waiting", "running"):
                settled[job] = state
            if state == "ready":
                assert job.wanted and set(job.needs) <= store.artifacts
                assert all(graph[late.maker] in settled for late in set(job.waits_for) - store.artifacts)

    assert not outstanding(now)
    for job, state in now.items():
        # Only a missing input keeps a wanted job from its turn, so a failure costs no other job anything.
        had_its_turn = job.wanted and set(job.needs) <= store.artifacts
        assert (state in ("done", *UNSUCCESSFUL)) == had_its_turn


@seeded
@given(graphs(), st.data())
def test_an_allocation_sees_the_states_of_the_whole_graph_in_its_part(graph, data):
    keys = data.draw(st.lists(st.sampled_from(list(graph)), min_size=1, max_size=2))
    part = subgraph(graph, keys)
    assert set(keys) <= set(part)
    for store, now in play(graph, data, slots=2):
        assert states(part, store) == {job: now[job] for job in part.values()}


def test_a_checkpoint_is_evaluated_while_its_run_trains_and_after_it_has_failed(project):
    graph = graph_of(project.plan(*TOY, "eval.every=2"))
    warm_start, training = (job for job in graph.values() if job.stage != "evaluate")
    evaluations = {job.step: job for job in graph.values() if job.stage == "evaluate"}
    saved = [*warm_start.makes, *evaluations[2].needs]

    def by_step(activity):
        now = states(graph, Snapshot(saved, {training.key: activity}))
        return {step: now[job] for step, job in evaluations.items()}

    assert by_step("running") == {0: "ready", 2: "ready", 4: "waiting"}
    assert by_step("failed") == {0: "ready", 2: "ready", 4: "blocked"}


def test_arms_share_the_jobs_of_their_start_policy(project):
    graph = graph_of(project.plan(*TOY, "reward.weights.brevity=1,2", "seed=1,2"))
    assert [sum(job.stage == stage for job in graph.values()) for stage in STAGES] == [1, 4, 5]
    seen = set()
    for job in graph.values():
        assert {artifact.maker for artifact in job.needs} <= seen
        seen.add(job.key)
