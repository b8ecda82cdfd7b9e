"""No setting is a silent no-op: each key changes the run, or a warning says why it does not."""

import dataclasses
import gc
import json
import random
import re
import shutil
from contextlib import chdir
from itertools import islice
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from pydantic import BaseModel
from safetensors.torch import load
from transformers import AutoModelForSequenceClassification
from trl import GRPOConfig

from ablate.planning import folders, planner, sweep
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import TRL_ALIASES, parse
from ablate.planning.launchers import is_launcher_key
from ablate.planning.sweep import Request, is_study_key
from ablate.rewards.weights import total_reward
from ablate.spec.config import Config, TaskConfig
from ablate.spec.errors import UserError
from ablate.spec.schema import _sections_in
from ablate.tasks.loading import benchmarks, build_task, built_in_class, with_task_schema
from ablate.tasks.recommend.data import GENERATED
from ablate.tasks.scorer import Scorer
from ablate.trainers.trl.fields import HONOURED, check_fields
from tests.jobs import execute
from tests.planning.setting_cases import CONTEXTS, ELSEWHERE, TOGETHER, TOY
from tests.project import Project, weights
from tests.recommend.shops import ITEMS, write_category
from tests.servers import scripted
from tests.tiny_models import build_model, byte_codec, save_model
from tests.verify.problems import problem

pytestmark = pytest.mark.usefixtures("preflight_in_process")

TASKS = ("prompts", "tool_use", "search_qa", "verify", "recommend", "reasoning_gym")
# Sections that are set as a whole, or whose keys the user names.
WHOLE = ("curriculum.points", "reward.gates", "task.stated_weights", "task.charged_weights")
WHOLE += ("task.generators",)


def keys_of(schema, prefix=""):
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        section = next(_sections_in(field.annotation), None)
        if key == "task.components":
            yield from keys_of(section, f"{key}.*.")
        elif section and issubclass(section, BaseModel) and key not in WHOLE:
            yield from keys_of(section, f"{key}.")
        else:
            yield key


def key_of(override):
    return re.sub(r"^task\.components\.\w+\.", "task.components.*.", override.partition("=")[0])


def is_covered(key, task=None):
    keys = (
        key_of(text)
        for context in CONTEXTS.values()
        for text, _ in context.cases()
        if task in (None, context.task)
    )
    return any(f"{known}.".startswith(f"{key}.") for known in keys) or key in ELSEWHERE


def test_every_key_of_the_schemas_has_a_case(tmp_path):
    shared = (key for key in keys_of(Config) if not (is_study_key(key) or is_launcher_key(key)))
    missing = [key for key in shared if key != "variables" and not is_covered(key)]
    composer = Composer(tmp_path)
    targets = {
        composer.settings(parse(f"task={option}", {}).choices)["task"]["_target_"]
        for option in folders.groups(tmp_path)["task"]
    }
    assert len(targets) == len(TASKS)
    for target in targets:
        own = set(keys_of(built_in_class(target).Config, "task.")) - set(keys_of(TaskConfig, "task."))
        missing += [f"{key} of {target}" for key in own if not is_covered(key, target.split(".")[2])]
    assert not missing
    for key, file in ELSEWHERE.items():
        assert key.rpartition(".")[2] in (Path(__file__).parents[1] / file).read_text()


def test_every_field_of_trl_has_a_case_or_is_refused():
    for field in dataclasses.fields(GRPOConfig):
        if field.name in HONOURED or field.name in TRL_ALIASES:
            assert is_covered(TRL_ALIASES.get(field.name, f"train.trl.{field.name}")), field.name
        else:
            with pytest.raises(UserError, match=f"train.trl.{field.name} is refused"):
                check_fields({field.name: None})


def serve(path, body, _):
    """A retriever with one passage, and a judge whose verdict follows how it is asked."""
    if body and "queries" in body:
        passage = {"document": {"id": "0", "contents": '"Far"\nfrom a server'}, "score": 1.0}
        return {"result": [[passage] * body["topk"]] * len(body["queries"])}
    if body and "messages" in body:
        is_kind = path.startswith("/kind") and body["model"] == "kind" and body["max_tokens"] > 9
        return {"choices": [{"message": {"content": "yes" if is_kind else "no"}, "finish_reason": "stop"}]}
    return 404, {}


def write_toy_files(project):
    levels = ("easy", "medium", "hard")
    rows = [
        {"question": f"{a}+{b}=", "answer": a + b, "level": levels[b]} for a in (1, 2, 9) for b in range(3)
    ]
    project.write_rows("train.jsonl", rows)
    project.write_rows("test.jsonl", [row | {"question": f"0+{row['question']}"} for row in rows[:4]])
    project.write_rows("other.jsonl", [row | {"question": f"So {row['question']}"} for row in rows])
    project.write("train.csv", "question,answer\n1+1=,2\n1+2=,3\n")
    rewards = """
        def noise(completion_ids, completions, base=7, **_):
            return [sum(ids) % base for ids in completion_ids]

        def brevity(completion_ids, completions, **_):
            return [-len(ids) for ids in completion_ids]

        def odd(completion_ids, completions, **_):
            return [ids[0] % 2 for ids in completion_ids]
    """
    project.write("rewards.py", rewards)
    more = "\ndef more(completion_ids, completions, **_): return [sum(ids) % 5 for ids in completion_ids]\n"
    project.write("other.py", (project.path / "rewards.py").read_text().replace("% base", "% 4") + more)
    typed = """
        def typed(completion_ids, completions, answer, **_):
            return [sum(ids) % len(repr(a) * 3) for ids, a in zip(completion_ids, answer)]
    """
    project.write("typed.py", typed)
    ranked = "def ranked(rewards, power=1): return [(sorted(rewards).index(r) / 4) ** power for r in rewards]"
    project.write("advantages.py", ranked)
    loud = """
        from ablate.tasks.prompts import Prompts

        class Loud(Prompts):
            def prompt(self, row):
                return row["question"] + "!"
    """
    project.write("own.py", loud)


def write_models(project):
    save_model(project.path / "given")
    save_model(project.path / "other", initializer_range=0.1)
    save_model(project.path / "dropping", attention_dropout=0.5)
    for seed, name in enumerate(("classifier", "other_classifier")):
        config = build_model(id2label={0: "A", 1: "B"}).config
        torch.manual_seed(seed)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(project.path / name)
        byte_codec().tokenizer.save_pretrained(project.path / name)
    shutil.copytree(project.path / "given", project.path / "dated")
    template = project.path / "dated/chat_template.jinja"
    template.write_text("{{ greeting }}{{ strftime_now('%Y') }}" + template.read_text())
    adapted = get_peft_model(build_model(), LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    adapted.save_pretrained(project.path / "adapter")


def write_task_files(project):
    project.write_rows("papers.jsonl", [{"id": "1v1", "title": "Only", "categories": "cs.AI"}])
    project.write_rows("tools.jsonl", [{"task": "Say that it is done.", "expected_tools": []}])
    questions = [{"question": f"Where is {name}?", "golden_answers": ["Rome"]} for name in ("Ann", "Bob")]
    for file in ("qa", "one/nq", "one/popqa", "two/nq"):
        project.write_rows(f"{file}.jsonl", [row | {"id": f"{file}{n}"} for n, row in enumerate(questions)])
    project.write_rows("one/popqa.jsonl", questions[:1])
    for file, city in (("corpus", "Rome"), ("other_corpus", "Oslo")):
        names = ("Cy", "Di", "Ed", "Flo", "Gus", "Ann", "Bob", "Hal")
        passages = [{"id": name, "contents": f'"{name}"\n{name} lives in {city}.'} for name in names]
        project.write_rows(f"{file}.jsonl", passages)
    for file, wrong in (("problems", "8"), ("other_problems", "9")):
        rows = [problem("7", wrong, "5", "4", id=f"q{n}", question=f"How many {n}?") for n in range(8)]
        project.write_rows(f"{file}.jsonl", rows)
    write_category(project)
    write_category(project, folder="other_shop")
    lines = (project.path / "shop/train/Toys_5_2016.csv").read_text().splitlines(keepends=True)
    project.write("shop/train/short.csv", "".join(lines[:5]))
    project.write("other_shop/train/Toys_5_2016.csv", "".join(lines[:7]))
    more = [*ITEMS, ["<a_9>", "<b_9>", "<c_9>"]]
    project.write("more.index.json", json.dumps(dict(enumerate(more))))
    project.write("more.txt", "".join(f"{''.join(sid)}\tItem\t{n}\n" for n, sid in enumerate(more)))


@dataclasses.dataclass
class Bench:
    project: Project
    server: str

    def plan(self, context, changes):
        """Plan an arm for the context as it is, and then one for each change, which is also its name."""

        def words(text):
            return text.replace("SERVER", self.server).replace("CATEGORY", list(GENERATED)[1]).split()

        arms = {"plain": [], **{text: words(text) for text in changes}}
        content = {"overrides": words(context.overrides), "arms": arms}
        self.project.write("sweeps/cases.yaml", yaml.safe_dump(content, sort_keys=False))
        with chdir(self.project.path):
            return planner.plan_study(Request(["sweep=cases"], project=self.project.path))

    def outcomes(self, context, changes):
        study = self.plan(context, changes).study
        if context.scripted:
            with chdir(self.project.path):
                return [played(study, run) for run in study.plan.runs]
        execute(study, context.stages)
        return [trained(study, run, "evaluate" in context.stages) for run in study.plan.runs]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("settings"))
    for write in (write_toy_files, write_models, write_task_files):
        write(project)
    with pytest.MonkeyPatch.context() as patch, scripted(serve) as url:
        composer = Composer(project.path)  # one for all plans, so that Hydra composes each option once
        patch.setattr(sweep, "Composer", lambda _: composer)
        patch.setenv("ACCESS", "unused")
        gc.freeze()  # each training collects garbage, which would walk through all that is imported
        yield Bench(project, url)
        gc.unfreeze()


def trained(study, run, evaluated):
    """Return a run's weights, and what its evaluations generated."""
    cells = run.cells if evaluated else []
    traces = [list(study.cell_folder(run, cell).traces()) for cell in cells]
    return load(weights(study.run_folder(run))), traces


# Turns that reach the parts of a protocol which its demonstrations leave out.
SCRIPTS = {
    "search_qa": [["<search>Ann</search>", "<answer>Rome</answer>"]],
    "verify": [["<submit>5</submit>"], ["<explore/>"] * 3 + ["<submit>7</submit>"]],
    "reasoning_gym": [["1"], ["<answer>1</answer>"]],
    "tool_use": [["Thought: no\nAction: nothing", "Thought: done\nAction: FINISH"]],
}


def played(study, run):
    """Return all that the task gives a policy: prompts, replies and rewards, for scripted turns."""
    config = with_task_schema(study.plan.config_of(run))
    task = build_task(config.task)
    scorer, seen = Scorer(task), [task.choices and task.choices.texts]
    scripts = SCRIPTS.get(config.task.target.split(".")[2], [["1"]])
    for split, source in [("train", config.task.data), *(("test", s) for s in benchmarks(config).values())]:
        task.prepare(study.store, split, lambda _: None)
        rows = task.rows(source, split)
        shown = [turns for _, turns in islice(task.demonstrations(rows[:2], 0, random.Random(0)), 2)]
        episodes = [task.replay(row, turns) for row in rows[:3] for turns in (*scripts, *shown)]
        scores = scorer.score(episodes, 1)
        rewards = [total_reward(score, config.reward.weights, config.reward) for score in scores]
        seen += [[row["id"] for row in rows], [(e.prompt, e.turns) for e in episodes], scores, rewards]
    return {}, seen


def are_same(first, second):
    (own, seen), (other, seen_by_other) = first, second
    if seen != seen_by_other or {n: w.shape for n, w in own.items()} != {
        n: w.shape for n, w in other.items()
    }:
        return False
    return all(torch.allclose(own[name], other[name], atol=5e-5, rtol=0) for name in own)


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_setting_is_warned_of_exactly_where_it_has_no_effect(bench, name):
    cases = dict(CONTEXTS[name].cases())
    planned = bench.plan(CONTEXTS[name], cases)
    plain, *runs = planned.study.plan.runs
    wrong = []
    for run in runs:
        warned = any(
            finding.code in ("inert_setting", "inert_curriculum")
            and run.arm in finding.arms
            and finding.message.startswith(run.arm.partition("=")[0])
            for finding in planned.findings
        )
        shares_results = (run.id, run.cells) == (plain.id, plain.cells)
        if warned == cases[run.arm] or (shares_results and not warned):
            wrong.append(run.arm)
    assert not wrong


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, context in CONTEXTS.items() if context.stages])
def test_a_setting_changes_the_run_exactly_where_it_is_not_warned_of(bench, name):
    context = CONTEXTS[name]
    cases = {context.inert: False} if name in TOGETHER else dict(context.cases())
    plain, *changed = bench.outcomes(context, cases)
    assert not [text for text, own in zip(cases, changed, strict=True) if are_same(plain, own) == cases[text]]


def test_the_seed_changes_the_run(bench):
    first, second = execute(bench.project.plan(*TOY.split(), "seed=1,2"))
    assert weights(first) != weights(second)


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("train.trl.loss_type=cispo", "without train.trl.num_iterations above 1"),
        ("train.trl.loss_type=sapo", "sapo trains as grpo does"),
        ("advantage.alpha=0.2", "without advantage.kind=sibling"),
        ("train.trl.lr_scheduler_kwargs={num_cycles:2}", "set a train.trl.lr_scheduler_type"),
    ],
)
def test_one_arm_is_warned_of_too_with_what_would_make_it_count(bench, override, advice):
    (notice,) = bench.project.plan(*TOY.split(), override).plan.warnings
    assert (notice.code, advice in notice.message) == ("inert_setting", True)


def test_a_schedule_that_would_fail_in_the_job_is_refused():
    with pytest.raises(UserError, match=r"lr_scheduler_kwargs does not fit linear: .*num_cycles"):
        check_fields({"lr_scheduler_type": "linear", "lr_scheduler_kwargs": {"num_cycles": 2}})
