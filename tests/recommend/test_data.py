"""MiniOneRec's files, the folder that holds them, and the generated catalogues."""

import random
from collections import Counter
from pathlib import Path

import pytest

from ablate.spec.errors import UserError
from ablate.tasks.recommend.catalogue import levels

FIRST, SECOND = "<a_1><b_1><c_1>", "<a_1><b_1><c_2>"
ROW = {"history_item_id": "[0]", "item_id": "1", "history_item_sid": f"['{FIRST}']", "item_sid": SECOND}


@pytest.mark.parametrize(
    ("category", "items", "sids", "popular"),
    [("office", 3459, 3444, 0.053), ("industrial", 3686, 3670, 0.088)],
)
def test_the_public_files_as_they_are(make_task, shared_data, category, items, sids, popular):
    task = make_task(f"task.folder={shared_data / 'amazon_sid'}", f"task.category={category}")
    assert (len(task.catalogue.sid_of), len(task.choices.texts)) == (items, sids)
    assert len(task.catalogue.titles) == sids and Path(task.config.data).parent.name == "valid"
    rows = task.rows(task.config.eval_data, "test")
    assert len({row["id"] for row in rows}) == 2000
    assert task.references(rows)["most popular"]["hr@10"] == pytest.approx(popular, abs=6e-4)


def test_a_history_is_listed_oldest_first(make_task, shop):
    shop()
    task = make_task("task.folder=shop")
    row = task.rows(task.config.data, "train")[1]
    assert task.prompt(row) == [{"role": "user", "content": FIRST + SECOND}]
    asked = make_task("task.folder=shop", "task.instructions=true").prompt(row)[0]["content"]
    assert f"oldest first: {FIRST}, {SECOND}\n" in asked and asked.endswith("next?")
    own = make_task("task.folder=shop", "task.template='{a} {history}:'", "task.separator=';'")
    assert own.prompt(row) == f"{{a}} {FIRST};{SECOND}:"


@pytest.mark.parametrize(
    "row",
    [
        {"history_item_id": "[0, 12,]", "item_id": " 1"},
        {"History_Item_SID": f'["{FIRST}","{FIRST}"]', "Item_SID": SECOND},
        {"history_item_id": [0, 12], "history_item_sid": [FIRST, FIRST], "item_id": 1},
    ],
)
def test_ids_or_sids_are_enough(make_task, shop, row):
    shop()
    checked = make_task("task.folder=shop").check_row(row)
    assert (checked["history_item_sid"], checked["item_sid"]) == ([FIRST, FIRST], SECOND)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"item_id": "99"}, "item_id holds the item 99, which is missing from Toys.index.json"),
        ({"history_item_id": "[99]"}, "history_item_id holds the item 99, which is missing"),
        (
            {"item_id": None, "item_sid": "<a_9><b_1><c_1>"},
            "item_sid holds <a_9><b_1><c_1>, which is missing",
        ),
        ({"item_id": "2"}, f"the item 2 is {SECOND} here, and <a_1><b_1><c_3> in"),
        ({"item_sid": "<a_1><b_1"}, 'item_sid holds "<a_1><b_1", which is not a SID'),
        ({"item_sid": ""}, "which is not a SID"),
        ({"history_item_sid": "['a_1']"}, 'history_item_sid holds "a_1", which is not a SID'),
        ({"history_item_sid": f"['{FIRST}'"}, "history_item_sid holds .* which is not a list"),
        ({"history_item_sid": f"['{FIRST}'; '{FIRST}']"}, "which is not a list"),
        ({"history_item_id": "[open('touched','w')]"}, "history_item_id holds .* which is not a list"),
        ({"history_item_id": "[0, 0]"}, "history_item_id lists 2 items and history_item_sid 1"),
        ({"history_item_sid": "[]", "history_item_id": "[]"}, "the history is empty"),
        ({"history_item_sid": ""}, "the history is empty"),
        ({"item_id": None, "item_sid": None}, "no column item_sid or item_id; the row has history_item_id"),
    ],
)
def test_a_bad_row_is_named(project, make_task, shop, monkeypatch, cells, message):
    shop()
    monkeypatch.chdir(project.path)
    row = {name: cell for name, cell in (ROW | cells).items() if cell is not None}
    path = project.write("bad.csv", ",".join(row) + "\n\n" + ",".join(f'"{cell}"' for cell in row.values()))
    with pytest.raises(UserError, match=f"bad.csv:3: .*{message}"):
        make_task("task.folder=shop").rows(str(path), "train")
    assert not (project.path / "touched").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("index/Toys.index.json", '{"0": ["<a_1>", "b_1"]}', r"Toys.index.json: item 0: .* is not a SID"),
        ("index/Toys.index.json", f'{{"0": "{FIRST}"}}', "item 0: .* is not a SID"),
        ("index/Toys.index.json", "[]", "expected SID tokens by item id"),
        ("index/Toys.index.json", '{\n"0": [}', "Toys.index.json:2: invalid JSON"),
        ("info/Toys_5_2016.txt", f"{FIRST}\tx\t0\n{FIRST} x 0", "txt:2: expected a SID, a title and an item"),
        ("info/Toys_5_2016.txt", "a_1\tx\t0", "txt:1: the first cell .* not a SID"),
        ("info/Toys_5_2016.txt", f"{FIRST}\tx\t77", "txt:1: .* item 77, which is missing from Toys.index"),
        ("info/Toys_5_2016.txt", f"{FIRST}\tx\t1", "txt:1: the item 1 is"),
    ],
)
def test_a_bad_catalogue_is_named(make_task, shop, file, content, message):
    (shop() / file).write_text(content)
    with pytest.raises(UserError, match=message):
        make_task("task.folder=shop")


def test_either_catalogue_file_is_enough(make_task, shop):
    folder = shop()
    by_info = make_task(f"task.info={folder}/info/Toys_5_2016.txt")
    by_index = make_task(f"task.index={folder}/index/Toys.index.json")
    assert by_info.choices.texts == by_index.choices.texts and len(by_info.choices.texts) == 12
    assert by_info.new_tokens == ["<a_1>", "<a_2>", "<b_1>", "<b_2>", "<c_1>", "<c_2>", "<c_3>"]


def test_files_are_found_from_the_folder_or_from_one_of_them(configure, shop):
    folder = shop("Toys")
    shop("Toys_and_Games", splits=("valid", "test"))

    def files(*overrides):
        named = configure(*overrides).task.model_dump(include={"data", "eval_data", "index", "info"})
        return {key: file and "/".join(Path(file).parts[-2:]) for key, file in named.items()}

    toys = {
        "data": "train/Toys_5_2016.csv",
        "eval_data": "test/Toys_5_2016.csv",
        "index": "index/Toys.index.json",
        "info": "info/Toys_5_2016.txt",
    }
    assert files("task.folder=shop", "task.category=Toys") == toys
    assert files("task.data=shop/train/Toys_5_2016.csv") == toys
    assert files(f"task.eval_data={folder}/test/Toys_5_2016.csv") == toys | {"data": None}
    tuning = files("task.folder=shop", "task.category=Toys", "task.held_out=valid")
    assert tuning == toys | {"eval_data": "valid/Toys_5_2016.csv"}
    assert files("task.folder=shop", "task.category=toys_and")["data"] == "valid/Toys_and_Games_5_2016.csv"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task.folder=shop", "holds Pens, Toys; set task.category"),
        ("task.folder=shop task.category=Tois", "did you mean Toys"),
        ("task.folder=shop/index", "has no index/CATEGORY.index.json"),
        (
            "task.folder=shop task.category=Pens task.held_out=valid",
            "would score the rows that are trained on",
        ),
        ("task.folder=shop task.category=Pens task.items=5", "task.items sets the size of generated data"),
        ("task.category=Toys", "not a generated catalogue; set task.folder"),
        ("task.data=train.jsonl", "no catalogue beside train.jsonl; set task.index"),
        ("task.data=train.jsonl task.category=Toys", "picks among the files of task.folder"),
        ("task.eval_data=test.jsonl task.held_out=valid", "give one of the two"),
        ("task.template=Next", "must hold {history}"),
    ],
)
def test_settings_that_cannot_work(configure, shop, overrides, message):
    shop("Toys")
    shop("Pens", splits=("valid", "test"))
    with pytest.raises(UserError, match=message):
        configure(*overrides.split())


@pytest.mark.parametrize("category", ["generated_even", "generated_skewed"])
def test_generated_users_are_repeatable_and_can_be_learned(make_task, category):
    task = make_task(f"task.category={category}")
    train, test = task.rows(None, "train"), task.rows(None, "test")
    assert test == make_task(f"task.category={category}").rows(None, "test")
    assert test != make_task(f"task.category={category}", "task.held_out=valid").rows(None, "test")
    assert len(task.choices.texts) == 600 and {len(levels(sid)) for sid in task.choices.texts} == {3}
    assert all(task.check_row(row) == row for row in test)

    pairs = Counter((row["history_item_sid"][-1], row["item_sid"]) for row in train)
    follows = dict(reversed([pair for pair, _ in pairs.most_common()]))
    hits = sum(follows.get(row["history_item_sid"][-1]) == row["item_sid"] for row in test) / len(test)
    assert 2 * task.references(test)["most popular"]["hr@1"] < hits < 0.6


def test_demonstrations_are_the_targets_unless_wrong_on_purpose(make_task):
    task = make_task("task.train_size=400", "task.suffix=.")
    rows = task.rows(None, "train")
    for mistakes in (0, 0.5):
        shown = task.demonstrations(rows, mistakes, random.Random(0))
        wrong = sum(turns != [row["item_sid"] + "."] for row, turns in shown)
        assert wrong / 400 == pytest.approx(mistakes, rel=0.2)
