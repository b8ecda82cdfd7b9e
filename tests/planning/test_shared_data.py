"""The variants of a sweep share the work on their data, and get the answers that each would get alone."""

from collections import Counter

import pytest

from ablate.planning.preflight import client, process
from ablate.rollout.codec import Codec
from ablate.spec.errors import UserError
from ablate.tasks import base
from ablate.tasks.prompts import Prompts
from ablate.tasks.recommend import task as recommend
from ablate.tasks.tool_use import task as tool_use
from ablate.tasks.verify import task as verify
from tests.project import TOY
from tests.recommend.shops import write_category
from tests.recommend.test_study import SMALL
from tests.tiny_models import save_model

LENGTHS = "task.max_completion_length=3,4,5"
OWN_TASK = """
from itertools import islice
from pathlib import Path
from ablate.spec.config import TaskConfig
from ablate.spec.errors import UserError
from ablate.tasks import Task

class Own(Task):
    components = ("one",)

    class Config(TaskConfig):
        first: int = 99
        mode: str = "plain"

    def iter_rows(self, source, split):
        if self.config.mode == "rewrites":
            Path("made.jsonl").write_text('{"prompt": "?", "marks": []}\\n' * self.config.first)
            return super().iter_rows("made.jsonl", split)
        return islice(super().iter_rows(source, split), self.config.first)

    def check_row(self, row):
        assert row["marks"] == []
        row["marks"].append("seen")
        if self.config.mode == "reads" and row["prompt"] in Path("banned.txt").read_text():
            raise UserError("this prompt is banned")
        return row
"""


@pytest.fixture
def plan(project, monkeypatch):
    """Plans a sweep. Returns the facts of each variant, and how often each of `counted` was called."""
    monkeypatch.chdir(project.path)

    def planned(*overrides, counted=None):
        calls, found = Counter(), []

        def counting(name, function):
            return lambda *given, **named: calls.update([name]) or function(*given, **named)

        def ask(questions, present):
            asked = {key: client.Question(**question) for key, question in questions.items()}
            inputs = present.planned.inputs
            with monkeypatch.context() as patch:
                for name, owner in (counted or {}).items():
                    patch.setattr(owner, name, counting(name, getattr(owner, name)))
                shared = process.examine_all(asked, inputs)
            alone = {key: process.examine(one, inputs).model_dump(mode="json") for key, one in asked.items()}
            assert shared == alone
            found.extend(shared.values())
            return shared

        monkeypatch.setattr(client, "_ask", ask)
        project.plan(*overrides)
        return found, calls

    return planned


@pytest.fixture
def own(project):
    project.write("own.py", OWN_TASK)
    project.write("conf/task/own.yaml", "{_target_: own.py:Own, data: train.jsonl, eval_data: test.jsonl}")
    project.write_rows("train.jsonl", [{"prompt": text, "marks": []} for text in ("a", "b", "cafe\u0301")])
    project.write_rows("test.jsonl", [{"prompt": "z", "marks": []}])
    return ("task=own", "model=toy")


@pytest.fixture
def parsed(monkeypatch):
    """The rows that were parsed, by file."""
    counts, read = Counter(), base.read_data

    def counting(path, *more):
        for row in read(path, *more):
            counts[path.name] += 1
            yield row

    monkeypatch.setattr(base, "read_data", counting)
    return counts


def test_prompts_are_parsed_checked_and_tokenized_once(project, plan, parsed):
    model = f"model.name='{save_model(project.path / 'model')}'"
    counted = {"check_row": Prompts, "prompt_ids": Codec}
    facts, calls = plan("task=toy", "model=smollm2_135m", model, LENGTHS, counted=counted)
    assert len(facts) == 3 and calls == {"check_row": 8 + 7, "prompt_ids": 8 + 7}
    assert parsed["train.jsonl"] == 8 + 3 * 8  # once for all, and then for each variant alone


def test_other_prompts_or_tokens_are_not_shared(project, plan):
    model = f"model.name='{save_model(project.path / 'model')}'"
    project.write("short.jinja", "{{ messages[0].content }}{{ messages[-1].content }}")
    swept = ("task.system_prompt=null,Add_the_numbers", "model.chat_template=null,short.jinja")
    facts, _ = plan("task=toy", "model=smollm2_135m", model, "task.chat=true", *swept)
    assert len({found["longest_prompt"] for found in facts}) == 4


def test_each_variant_gets_the_warnings_of_its_own_reading(project, plan):
    project.write("train.csv", "question,other,answer\n1+1=,a,2\nquestion,other,answer\n1+2=,b,3\n")
    swept = ("task.prompt_field=question,other", "+task.column_types.answer=text,number", LENGTHS)
    facts, _ = plan(*TOY, "task.data=train.csv", "task.eval_data=train.csv", *swept)
    assert len(facts) == 12
    assert all("dropped_rows" in [warning["code"] for warning in found["warnings"]] for found in facts)


def test_a_file_that_is_split_is_parsed_once(project, plan, parsed):
    project.write_rows("train.jsonl", [{"question": f"{n}+1=", "answer": n + 1} for n in range(40)])
    facts, _ = plan(*TOY, "task.eval_data=null", "task.hold_out=0.2,0.6")
    assert facts[0]["train_rows"] > facts[1]["train_rows"]
    assert parsed["train.jsonl"] == 40 + 2 * 2 * 40  # alone, each reads it for both sides


def test_verify_checks_again_only_for_settings_that_change_its_rows(project, plan):
    candidates = [{"answer": "1"}, {"answer": "2 kg"}]
    rows = [{"question": f"{n}?", "ground_truth": "2", "cached_candidates": candidates} for n in range(5)]
    project.write_rows("problems.jsonl", rows)
    files = ("task.data=problems.jsonl", "task.eval_data=problems.jsonl")
    swept = ("task.max_explores=1,2", "task.max_turns=2,3")
    facts, calls = plan("task=verify", *files, *swept, counted={"checked_row": verify})
    assert calls == {"checked_row": 2 * 5}
    assert [bool(found["traits"]) for found in facts] == [False, False, True, True]


def test_rows_are_generated_once(plan):
    swept = ("task.train_size=20,30", "task.eval_size=10", "task.max_turns=4,5")
    facts, calls = plan(*swept, counted={"generate_tasks": tool_use})
    assert [found["train_rows"] for found in facts] == [20, 20, 30, 30] and calls == {"generate_tasks": 3}


def test_a_catalogue_is_shared(project, plan):
    write_category(project)
    facts, calls = plan(*SMALL, "task.instructions=true,false", counted={"read_catalogue": recommend})
    assert len(facts) == 2 and calls == {"read_catalogue": 1}


def test_a_task_may_change_its_rows_and_stop_early(own, plan):
    facts, _ = plan(*own, "+task.first=9,2,8")
    assert [found["train_rows"] for found in facts] == [3, 2, 3]
    traits = [[trait["name"] for trait in found["traits"]] for found in facts]
    assert ["decomposed_in_train_data" in names for names in traits] == [True, False, True]


def test_a_file_that_a_task_writes_is_read_anew(own, plan):
    facts, _ = plan(*own, "+task.mode=rewrites", "+task.first=1,2")
    assert [found["train_rows"] for found in facts] == [1, 2]


def test_what_a_later_variant_reads_is_watched(project, own):
    project.write("banned.txt", "")
    project.plan(*own, "+task.mode=plain,reads")
    project.write("banned.txt", "b")
    with pytest.raises(UserError, match=r"train\.jsonl:2: this prompt is banned"):
        project.plan(*own, "+task.mode=reads")
