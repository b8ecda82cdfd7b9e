"""The rows of `task=reasoning_gym`: the mix, the levels and the splits."""

import json
from collections import Counter

import pytest
import reasoning_gym

from ablate.rewards.order import data_order, difficulties
from ablate.spec.config import CurriculumConfig
from ablate.spec.errors import UserError
from ablate.store.root import Store
from ablate.tasks.reasoning_gym import task as task_module
from ablate.tasks.reasoning_gym.process import shared_process

FEW = "task.generators={chain_sum:{min_terms:2,max_terms:2,min_digits:1,max_digits:1}}"  # 200 questions


def questions(task, split):
    return [row["question"] for row in task.rows(None, split)]


def test_rows_are_the_librarys_own_items(make_task):
    for row in make_task("task.generators.gcd.max_value=50").rows(None, "train"):
        dataset = reasoning_gym.create_dataset("gcd", seed=row["dataset_seed"], max_value=50)
        entry = json.loads(json.dumps(dataset[row["dataset_index"]]))
        assert {key: row[key] for key in entry} == entry


def test_weights_mix_the_training_rows_and_leave_the_held_out_ones(make_task):
    even = make_task("task.generators=[gcd,lcm,chain_sum]")
    uneven = make_task("task.generators={lcm:{weight:3},chain_sum:{weight:0},gcd:{}}")
    assert Counter(row["generator"] for row in uneven.rows(None, "train")) == {"lcm": 9, "gcd": 3}
    held_out = Counter(row["generator"] for row in uneven.rows(None, "test"))
    assert held_out == {"gcd": 2, "lcm": 2, "chain_sum": 2}
    assert even.rows(None, "test") == uneven.rows(None, "test")


@pytest.mark.parametrize("names", ["gcd", "[gcd]", "{gcd:null}"])
def test_a_generator_given_by_name_stays_when_another_gets_a_setting(make_task, names):
    task = make_task(f"task.generators={names}", "task.generators.lcm.weight=2")
    assert {name: own.weight for name, own in task.config.generators.items()} == {"gcd": 1, "lcm": 2}


def test_levels_give_the_easy_to_hard_order(make_task):
    rows = make_task("task.levels=[0,2]").rows(None, "train")
    ranks = difficulties(rows, CurriculumConfig(order_by="difficulty"))
    ordered = [rows[number] for number in data_order(12, 12, seed=1, difficulty=ranks)]
    assert [row["level"] for row in ordered] == [0] * 6 + [2] * 6
    terms = [row["metadata"]["num_terms"] for row in ordered]
    assert max(terms[:6]) < min(terms[6:])


def test_a_generators_own_keys_win(make_task):
    own = "task.generators={chain_sum:{min_terms:7,max_terms:7},gcd:{levels:1}}"
    task = make_task(own, "task.levels=0", "task.eval_levels=2")
    train, test = task.rows(None, "train"), task.rows(None, "test")
    assert {(row["generator"], row["level"]) for row in train} == {("chain_sum", 0), ("gcd", 1)}
    assert {(row["generator"], row["level"]) for row in test} == {("chain_sum", 2), ("gcd", 1)}
    assert {row["metadata"]["num_terms"] for row in train + test if row["generator"] == "chain_sum"} == {7}


def test_a_small_generator_repeats_in_training_alone_and_never_across_splits(make_task):
    sizes = (FEW, "task.train_size=300", "task.eval_size=100")
    task = make_task(*sizes)
    train, test = questions(task, "train"), questions(make_task(*sizes, "task.data_seed=1"), "test")
    dev = questions(make_task(*sizes, "task.held_out=dev"), "test")
    assert len(set(train)) < len(train) == 300
    assert len({*train, *test, *dev}) == len(set(train)) + len(test) + len(dev)
    (warning,) = task.row_warnings(task.rows(None, "train"))
    assert f"gave {len(set(train))} different questions of the 300 wanted, so they repeat" in warning


def test_levels_that_do_not_differ_are_warned_of(make_task):
    task = make_task(FEW, "task.levels=[0,1]")
    (warning,) = task.row_warnings(task.rows(None, "train"))
    assert "at level 1 has the same settings as at level 0" in warning


def test_rows_do_not_depend_on_the_process(make_task, monkeypatch):
    """Two of these follow the order of a set, and list_functions draws global random numbers."""
    task = make_task("task.generators=[ransom_note,isomorphic_strings,list_functions]", "task.train_size=90")
    found = []
    for hash_seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        shared_process().close()
        found.append(task.rows(None, "train"))
    assert found[0] == found[1]
    assert questions(make_task(), "train") != questions(make_task("task.data_seed=1"), "train")


def test_jobs_share_rows_through_the_store(make_task, tmp_path, monkeypatch):
    first, second, other = make_task(), make_task(), make_task("task.levels=1")
    for task in (first, second, other):
        task.prepare(Store(tmp_path), "train", print)
    rows = first.rows(None, "train")
    assert other.rows(None, "train") != rows
    monkeypatch.delattr(task_module, "draw")
    assert second.rows(None, "train") == rows


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.generators=chain_summ", "no such generator; did you mean chain_sum?"),
        ("task.generators.gcd.max_valu=9", "task.generators.gcd.max_valu; did you mean max_value?"),
        ("task.generators.gcd.wieght=2", "did you mean weight?"),
        ("task.generators.gcd.max_value=many", "max_value=many: expected a value of type int"),
        ("task.generators.gcd.min_numbers=1", "gcd is not valid (AssertionError: min_numbers"),
        ("task.generators.gcd.seed=1", "use task.data_seed"),
        ("task.generators.gcd.weight=0", "every weight in task.generators is 0"),
        ("task.generators={gcd:{weight:99},lcm:{}}", "size=12 leaves no row for task.generators.lcm"),
        ("task.generators.gcd.levels=9", "has the levels 0 to 3, and not 9"),
        ("task.generators.acre.levels=0", "has no levels; set task.generators.acre.levels=[]"),
        ("task.generators.spell_backward.levels=4", "at level 4 fails (IndexError"),
        ("task.generators=puzzle24", "task.generators.puzzle24 is refused"),
        ("task.system_prompt=DeepSeek", "did you mean DeepSeekZero?"),
        ("task.data=rows.jsonl", "reads no file"),
    ],
)  # fmt: skip
def test_a_mistake_gets_one_line(make_task, override, message):
    with pytest.raises(UserError) as raised:
        task = make_task(override)
        task.prompt(task.rows(None, "train")[0])
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
