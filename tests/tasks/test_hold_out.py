import pytest

from ablate.spec.errors import UserError
from ablate.tasks.loading import build_task
from tests.project import TOY

pytestmark = pytest.mark.usefixtures("preflight_in_process")

SPLIT = (*TOY, "task.eval_data=null", "task.hold_out=0.25")


def write_questions(project, count, copies=1):
    rows = [{"question": f"{n}+1=", "answer": n + 1} for n in range(count)]
    project.write_rows("train.jsonl", rows * copies)


def sides(project):
    plan = project.plan(*SPLIT).plan
    config = plan.config_of(plan.runs[0]).task
    task = build_task(config)
    return [
        {row["question"] for row in task.rows(*side)} for side in ((config.data, "train"), (None, "test"))
    ]


def test_each_question_is_on_one_side_and_stays_there_as_the_file_grows(project):
    write_questions(project, 200, copies=2)
    train, test = sides(project)
    assert not train & test and len(train | test) == 200 and 30 <= len(test) <= 70
    write_questions(project, 300)
    more_train, more_test = sides(project)
    assert train < more_train and test < more_test


def test_evaluations_follow_the_training_file_only_where_they_take_rows_from_it(project):
    write_questions(project, 40)
    split, whole = (project.plan(*words).plan.arms[0].setup.eval_inputs for words in (SPLIT, TOY))
    file = f"data:{project.path / 'train.jsonl'}"
    assert file in split and file not in whole


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.hold_out=0", "split it with task.hold_out=0.2"),
        ("task.hold_out=0.000001", "no question of .* is held out"),
        ("task.data=null", "set task.data=FILE"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(project, override, message):
    with pytest.raises(UserError, match=message):
        project.plan(*SPLIT, override)
