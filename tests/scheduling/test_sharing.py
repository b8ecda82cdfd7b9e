"""Which runs share a beginning, and when a run stops waiting for another. Nothing is trained."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.launch.backends.slurm.collector import _gives_up, begin_tally
from ablate.launch.backends.slurm.submission import submittable
from ablate.rewards.partings import Weighting, partings
from ablate.rewards.weights import weights_at
from ablate.scheduling.graph import graph_of, subgraph
from ablate.scheduling.scheduler import Scheduler, states, take_snapshot
from ablate.scheduling.sharing import MOST_LEADERS
from ablate.spec.config import CurriculumConfig
from ablate.spec.launcher import LauncherConfig
from ablate.store.launches import Launch, Submission
from tests.project import TOY

pytestmark = pytest.mark.usefixtures("preflight_in_process")

LATE = ("curriculum.components=[brevity]", "train.max_steps=100", "curriculum.steps=60")
curricula = st.builds(
    lambda factors, interpolation: CurriculumConfig(
        points=[{"step": step, "factors": {"a": factors[step]}} for step in sorted(factors)],
        interpolation=interpolation,
    ),
    st.dictionaries(st.integers(0, 14), st.sampled_from([0.1, 1, 1, 2]), max_size=3),
    st.sampled_from(["step", "linear"]),
)
weightings = st.builds(Weighting, st.sampled_from([{"a": 1.0}, {"a": 0.5}]), curricula, st.integers(9, 12))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(weightings, min_size=2, max_size=4), st.integers(1, 3))
def test_runs_part_at_the_first_batch_whose_weights_differ(runs, updates):
    found = partings(runs, updates)
    for place, other in enumerate(runs[1:], 1):
        step = 0
        while step + updates <= min(runs[0].steps, other.steps):
            if len({weights_at(run.weights, run.curriculum, step)["a"] for run in (runs[0], other)}) > 1:
                break
            step += updates
        assert max((p.step for p in found if {0, place} <= set(p.places)), default=0) == step


def training(graph):
    return [job for job in graph.values() if job.stage == "train"]


def shared_steps(study):
    return [job.shares[0].step if job.shares else 0 for job in training(graph_of(study))]


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        (["curriculum.steps=60,80,70"], [0, 60, 70]),
        (["curriculum.steps=60,80", "seed=1,2"], [0, 0, 60, 60]),
        (["curriculum.steps=61,80", "train.trl.num_iterations=4"], [0, 64]),
        (["curriculum.steps=4,80"], [0, 0]),  # too short to pay
        (["curriculum.steps=60,80", "train.fast=false"], [0, 0]),
        (["curriculum.steps=60,80", "train.fast.prefix_cache=false"], [0, 60]),
        (["curriculum.steps=60,80", "curriculum.interpolation=linear"], [0, 0]),
        (["curriculum.steps=60,80", "train.command=python rewards.py"], [0, 0]),
        (["curriculum.steps=60,80", "reward.control=null,shuffled"], [0, 0, 60, 60]),
        (["curriculum.steps=60,80", "train.learning_rate=1e-3,2e-3"], [0, 0, 60, 60]),
        (["curriculum.factor=0", "reward.weights.brevity=1,2"], [0, 60]),
        (["curriculum.factor=0", "reward.weights.brevity=1,0"], [0, 0]),  # at 0 it draws other chance
        (["curriculum.factor=0", "reward.weights.brevity=1,-1"], [0, 0]),  # the log would have -0.0
        (["train.max_steps=100,50"], [0, 50]),
        (["train.max_steps=100,50", "train.trl.lr_scheduler_type=cosine"], [0, 0]),
        (["train.max_steps=100,50", "curriculum.order_by=answer"], [0, 0]),
        (["curriculum.order_by=null,answer"], [0, 0]),
    ],
    ids=lambda value: " ".join(map(str, value)),
)
def test_what_is_shared(project, words, steps):
    given = {word.partition("=")[0]: word for word in (*LATE, *words)}
    assert sorted(shared_steps(project.plan(*TOY, *given.values()))) == steps


@pytest.mark.parametrize("key", ["train.threads", "train.micro_batch", "train.save_steps", "eval.every"])
def test_arms_that_differ_in_a_key_of_no_id_share_nothing(project, key):
    arms = f"arms:\n  a: {{{key}: 2}}\n  b: {{{key}: 4, curriculum.steps: 80}}\n"
    project.write("sweeps/two.yaml", arms)
    assert shared_steps(project.plan(*TOY, *LATE, "sweep=two")) == [0, 0]


@pytest.fixture
def three(project):
    """Three runs that part at step 60, with their start policy made."""
    study = project.plan(*TOY, *LATE, "curriculum.factor=0", "reward.weights.brevity=1,2,3")
    study.store.start(study.plan.runs[0].start).final.mkdir(parents=True)
    return study


def now(study, **options):
    return [s for job, s in Scheduler.of_study(study, **options).look().items() if job.stage == "train"]


def test_followers_are_ready_once_they_have_the_checkpoint(three):
    first, second, third = map(three.run_folder, three.plan.runs)
    first.claims.take()
    first.checkpoint(60).path.mkdir(parents=True)
    assert now(three) == ["running", "waiting", "waiting"]
    second.offer(60).path.mkdir(parents=True)
    assert now(three) == ["running", "ready", "waiting"]
    third.checkpoint(60).path.mkdir(parents=True)  # it has taken its offer, and was interrupted
    assert now(three) == ["running", "ready", "ready"]


ENDS = {
    "done": lambda folder: folder.final.mkdir(parents=True),
    "failed": lambda folder: folder.update(state="failed"),
    "diverged": lambda folder: folder.update(state="diverged"),
    "cancelled": lambda folder: folder.cancel(),
    "gone past": lambda folder: folder.checkpoint(75).path.mkdir(parents=True),
    "alone": lambda folder: folder.set_alone(),
}


@pytest.mark.parametrize("end", ENDS.values(), ids=ENDS)
def test_the_second_run_leads_when_the_first_will_not(three, end):
    end(three.run_folder(three.plan.runs[0]))
    assert now(three)[1:] == ["ready", "waiting"]


def test_nobody_waits_for_a_run_that_is_spare_or_left_alone(three):
    assert now(three, train=[run.id for run in three.plan.runs[1:]]) == ["skipped", "ready", "waiting"]
    graph = graph_of(three)
    first, second, third = training(graph)
    assert first.key not in subgraph(graph, [second.key, third.key])
    snapshot = take_snapshot(graph)
    snapshot.spare = [first.key]
    assert [states(graph, snapshot)[job] for job in (first, second, third)] == ["spare", "ready", "waiting"]


def test_slurm_gives_up_on_a_leader_and_not_on_those_that_waited_for_it(three):
    launch = Launch.create(three, LauncherConfig(rounds=1), None)
    scheduler = Scheduler.of(launch)
    begin_tally(launch, scheduler)
    for number in range(2):
        assert not _gives_up(launch, scheduler, Submission(slurm_job=str(number), stage="collect", jobs=[]))
    assert now(three) == ["failed", "ready", "waiting"]


def test_slurm_holds_no_gpu_for_a_follower_and_a_long_line_waits_in_turn(project):
    study = project.plan(*TOY, *LATE, "curriculum.factor=0", "reward.weights.brevity=range(1,9)")
    looked = Scheduler.of_study(study).look()
    jobs = [job for job in looked if job.stage == "train"]
    assert [job for job in submittable(looked) if job.stage == "train"] == jobs[:1]
    assert max(len(job.shares) for job in jobs) == MOST_LEADERS
    study.store.start(study.plan.runs[0].start).final.mkdir(parents=True)
    assert now(study) == ["ready", *["waiting"] * 7]
