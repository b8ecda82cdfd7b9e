"""A category of 12 SIDs, as MiniOneRec lays it out."""

import csv
import itertools
import json

ITEMS = [[f"<a_{a}>", f"<b_{b}>", f"<c_{c}>"] for a, b, c in itertools.product((1, 2), (1, 2), (1, 2, 3))]
ITEMS.append(ITEMS[0])  # two items with one SID
HEADER = "user_id,history_item_title,item_title,history_item_id,item_id,history_item_sid,item_sid"


def write_category(project, category="Toys", splits=("train", "valid", "test"), folder="shop"):
    """Item n + 1 follows item n."""
    sids = ["".join(tokens) for tokens in ITEMS]
    project.write(f"{folder}/index/{category}.index.json", json.dumps(dict(enumerate(ITEMS))))
    lines = (f'{sid}\tItem {item}, "boxed"\t{item}\n' for item, sid in enumerate(sids))
    project.write(f"{folder}/info/{category}_5_2016.txt", "".join(lines))
    for split in splits:
        with project.write(f"{folder}/{split}/{category}_5_2016.csv", HEADER + "\n").open("a") as file:
            for last in range(12):
                history, target = list(range(max(0, last - 2), last + 1)), (last + 1) % 12
                cells = [["It's", "x"], "y", history, target, [sids[n] for n in history], sids[target]]
                csv.writer(file).writerow([f"A{last // 2}", *cells])
    return project.path / folder
