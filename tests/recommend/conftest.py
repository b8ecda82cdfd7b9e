import csv
import itertools
import json

import pytest

from ablate.study.compose import Composer
from ablate.study.overrides import single_changes
from ablate.tasks.loading import build_task

ITEMS = [[f"<a_{a}>", f"<b_{b}>", f"<c_{c}>"] for a, b, c in itertools.product((1, 2), (1, 2), (1, 2, 3))]
ITEMS.append(ITEMS[0])  # two items with one SID
HEADER = "user_id,history_item_title,item_title,history_item_id,item_id,history_item_sid,item_sid"


@pytest.fixture
def shop(project):
    """Writes a category of 12 SIDs into `shop/`, as MiniOneRec lays it out. Item n + 1 follows item n."""

    def write(category="Toys", splits=("train", "valid", "test")):
        sids = ["".join(tokens) for tokens in ITEMS]
        project.write(f"shop/index/{category}.index.json", json.dumps(dict(enumerate(ITEMS))))
        lines = (f'{sid}\tItem {item}, "boxed"\t{item}\n' for item, sid in enumerate(sids))
        project.write(f"shop/info/{category}_5_2016.txt", "".join(lines))
        for split in splits:
            with project.write(f"shop/{split}/{category}_5_2016.csv", HEADER + "\n").open("a") as file:
                for last in range(12):
                    history, target = list(range(max(0, last - 2), last + 1)), (last + 1) % 12
                    cells = [["It's", "x"], "y", history, target, [sids[n] for n in history], sids[target]]
                    csv.writer(file).writerow([f"A{last // 2}", *cells])
        return project.path / "shop"

    return write


@pytest.fixture
def configure(project):
    def compose(*overrides):
        composer = Composer(project.path)
        return composer.config(single_changes(["task=recommend", *overrides], composer.groups))

    return compose


@pytest.fixture
def make_task(configure):
    return lambda *overrides: build_task(configure(*overrides).task)
