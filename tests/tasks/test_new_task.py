"""A new task is one file, and needs no edit to ablate."""

import ablate
from tests.jobs import execute
from tests.project import TOY

TASK = """
from ablate.tasks import Reply, Task


class Insist(Task):
    components = ("turns",)
    metrics = {"turns": "lower"}
    ends_when_cut = False

    def prompt(self, row):
        return "Say " + row["question"]

    def step(self, episode):
        return Reply("Again.") if len(episode.turns) < self.config.repeats else Reply(ending="enough")

    def score(self, episode):
        return {"turns": len(episode.turns)}
"""


def test_one_file_adds_a_task_that_is_swept_trained_and_evaluated(project, preflight_in_process):
    project.write("insist.py", TASK)
    own = ("task._target_=insist.py:Insist", "+task.repeats=1,2", "task.rewards=null", "eval.metric=turns")
    lengths = ("task.max_turn_length=2", "task.max_completion_length=40")
    study = project.plan(*TOY, *own, *lengths, "train.max_steps=1", "eval.limit=2")
    execute(study, stages=("warm_start", "train", "evaluate"))
    study.save()

    traces = ablate.load(study.path).traces()
    assert traces.groupby("arm")["components.turns"].mean().to_dict() == {
        "task.repeats=1": 1,
        "task.repeats=2": 2,
    }
    assert set(traces["ending"]) == {"enough"}
