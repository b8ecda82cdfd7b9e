"""Each task's rows, the corpus and the catalogues, as spreadsheets and pandas save them."""

import json

import pandas as pd
import pytest

from ablate.retrieval.corpus import read_corpus
from ablate.rewards.order import difficulties
from ablate.spec.config import CurriculumConfig
from ablate.spec.errors import UserError
from ablate.tasks.loading import task_class
from ablate.tasks.prompts import Prompts
from ablate.tasks.recommend import Recommend
from ablate.tasks.recommend.catalogue import read_catalogue
from ablate.tasks.recommend.data import listed
from ablate.tasks.search_qa import SearchQA
from ablate.tasks.tool_use import ToolUse
from ablate.tasks.tool_use.environment import read_papers
from ablate.tasks.verify import Verify

CANDIDATES = [{"answer": "007", "is_correct": True}, {"answer": "NA", "is_correct": False}]
DATA = {
    Prompts: [
        {"id": "1", "prompt": [{"role": "user", "content": "Zoë's code?"}], "answer": "007"},
        {"id": "2", "prompt": [{"role": "user", "content": "Namibia, in short"}], "answer": "NA"},
    ],
    SearchQA: [
        {"id": "1", "question": "Zoë's code?", "golden_answers": ["007", "null"]},
        {"id": "2", "question": "Namibia, in short", "golden_answers": ["NA"]},
    ],
    ToolUse: [
        {"id": "1", "task": "Look, Zoë", "expected_tools": ["a", "b"], "max_iterations": 3},
        {"id": "2", "task": "Again", "expected_tools": ["a"], "max_iterations": 12},
    ],
    Verify: [
        {"id": "1", "question": "Zoë's code?", "ground_truth": "007", "cached_candidates": CANDIDATES},
        {"id": "2", "question": "Namibia, in short", "ground_truth": "NA", "cached_candidates": CANDIDATES},
    ],
    Recommend: [
        {"id": "1", "history_item_id": [0, 1], "item_id": 2},
        {"id": "2", "history_item_id": [2], "item_id": 1},
    ],
}


def as_excel(frame):
    """In a German locale, with a title, and headers in words."""
    table = frame.rename(columns=lambda name: name.replace("_", " ").title()).to_csv(sep=";", index=False)
    return f"My rows;;\n;;\n{table};;\n".replace("\n", "\r\n").encode("utf-16")


def with_points(frame):
    """What a gap in a column of whole numbers does to the others."""
    whole = frame.select_dtypes("int").columns
    return frame.astype(dict.fromkeys([*whole, "id"], float)).to_csv().encode()


def task_of(kind, folder):
    (folder / "index.json").write_text(json.dumps({str(n): [f"<a_{n}>", "<b_1>"] for n in range(3)}))
    options = {"index": str(folder / "index.json")} if kind is Recommend else {}
    return kind(kind.Config(target=kind.__name__, **options))


def rows_in(folder, kind, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return task_of(kind, folder).rows(str(folder / name), "test")


@pytest.mark.parametrize("save", [as_excel, with_points, lambda frame: frame.to_csv().encode("utf-8-sig")])
@pytest.mark.parametrize("kind", DATA)
def test_a_saved_table_gives_the_clean_files_rows(tmp_path, kind, save):
    clean = rows_in(tmp_path, kind, "d.json", json.dumps(DATA[kind]))
    saved = rows_in(tmp_path, kind, "d.csv", save(pd.DataFrame(DATA[kind])))
    read = [name for name in clean[0] if name not in ("history_item_id", "item_id")]  # these become SIDs
    assert [{name: row[name] for name in read} for row in saved] == [
        {name: row[name] for name in read} for row in clean
    ]


@pytest.mark.parametrize(
    ("kind", "content", "column", "expected"),
    [
        (SearchQA, "question,answer\nWho?,null\n", "golden_answers", ["null"]),
        (ToolUse, "task,expected_tools\nGo,search\n", "expected_tools", ["search"]),
        (Recommend, "history_item_id,item_id\n1,2\n", "history_item_sid", ["<a_1><b_1>"]),
        (Recommend, "history_item_sid,item_id\n<a_1><b_1>,2\n", "history_item_sid", ["<a_1><b_1>"]),
    ],
)
def test_one_value_stands_for_a_list_of_one(tmp_path, kind, content, column, expected):
    assert rows_in(tmp_path, kind, "d.csv", content)[0][column] == expected


@pytest.mark.parametrize(
    ("kind", "column"), [(SearchQA, "question"), (Verify, "question"), (ToolUse, "task")]
)
def test_a_pasted_question_loses_its_unseen_characters(tmp_path, kind, column):
    row = DATA[kind][0] | {column: " Who\xa0is it? "}
    assert rows_in(tmp_path, kind, "d.jsonl", json.dumps(row))[0][column] == "Who is it?"


def test_nan_is_a_gap_and_never_an_answer(tmp_path):
    [row] = rows_in(tmp_path, SearchQA, "d.jsonl", '{"id": NaN, "question": "Who?", "answer": NaN}')
    assert (row["id"], row["golden_answers"]) == (0, [])
    with pytest.raises(UserError, match=r"d\.jsonl:1: golden_answers holds NaN"):
        rows_in(tmp_path, SearchQA, "d.jsonl", '{"question": "Who?", "answers": [NaN]}')
    with pytest.raises(UserError, match="NaN or infinite"):
        row = '{"task": "Go", "expected_tools": ["a"], "expected_tool_args": [{"days": NaN}]}'
        rows_in(tmp_path, ToolUse, "d.jsonl", row)


def test_a_difficulty_may_have_a_decimal_comma_unless_it_could_mark_thousands(tmp_path):
    curriculum = CurriculumConfig(order_by="level")
    rows = rows_in(tmp_path, Prompts, "d.csv", "Prompt;Level\na;0,5\nb;25 %\n")
    assert difficulties(rows, curriculum) == [0.5, 0.25]
    with pytest.raises(UserError, match="level of row 0: the comma in 1,234 may mark decimals or thousands"):
        difficulties(rows_in(tmp_path, Prompts, "d.csv", "prompt;level\na;1,234\n"), curriculum)


def test_a_corpus_from_a_spreadsheet(tmp_path):
    frame = pd.DataFrame([{"id": "007", "title": "NA", "text": "A coast;\nand a desert."}])
    (tmp_path / "corpus.csv").write_bytes(as_excel(frame))
    [passage] = read_corpus(tmp_path / "corpus.csv")
    assert (passage.id, passage.contents) == ("007", '"NA"\nA coast;\nand a desert.')


def test_papers_keep_their_dates_under_any_header_and_a_doubtful_date_is_refused(tmp_path):
    path = tmp_path / "papers.csv"
    text = "ID,Title,Categories,Published\n2608.10000,A,cs.AI,2026/08/01\n2608.10001,B,cs.CL,2026-08-20\n"
    path.write_text(text)
    assert [(paper.id, paper.age) for paper in read_papers(path)] == [("2608.10001", 0), ("2608.10000", 19)]
    path.write_text(text.replace("2026/08/01", "01/08/2026"))
    with pytest.raises(UserError, match=r"papers\.csv:2: write published as YYYY-MM-DD"):
        read_papers(path)


@pytest.mark.parametrize("line", ['<a_1>\t"5" pen\t12\t\r\n', '"<a_1>"\t"""5"" pen"\t"12.0"\n'])
def test_a_catalogues_line(tmp_path, line):
    (tmp_path / "info.txt").write_bytes(line.encode("utf-16"))
    catalogue = read_catalogue(None, str(tmp_path / "info.txt"))
    assert (catalogue.sid_of, catalogue.titles) == ({"12": "<a_1>"}, {"<a_1>": '"5" pen'})


@pytest.mark.parametrize(
    ("cell", "expected"), [("[ 1 20\n  3]", ["1", "20", "3"]), ("['<a_1>' '<a_2>']", ["<a_1>", "<a_2>"])]
)
def test_a_history_as_numpy_prints_it(cell, expected):
    assert listed(cell, "history_item_id") == expected


def test_rows_that_only_training_would_see_are_refused(tmp_path):
    path = tmp_path / "own_rows.py"
    path.write_text("from ablate.tasks import Task\nclass Own(Task):\n    def rows(self, source, split): ...")
    with pytest.raises(UserError, match="override generate_rows or iter_rows"):
        task_class(f"{path}:Own")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("[{\u2019role\u2019: \u2019user\u2019}]", "begins like messages"),
        ("[{'role': 'user', 'content': 'cut", "begins like messages"),
        ([{"role": "User", "content": "Hello"}], "has the role 'User'"),
        ([{"role": "user", "content": None}], "has a message whose content is null"),
    ],
)
def test_damaged_messages_are_not_trained_on(tmp_path, prompt, message):
    with pytest.raises(UserError, match=f"d.jsonl:1: prompt {message}"):
        rows_in(tmp_path, Prompts, "d.jsonl", json.dumps({"prompt": prompt}))
