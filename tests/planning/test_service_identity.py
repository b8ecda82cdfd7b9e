"""What a server holds counts in ids, and where it listens does not."""

import json
import uuid

import pytest

from ablate.planning.identity.servers import describe_services
from ablate.spec.config import Config
from ablate.spec.secrets import is_key_variable
from ablate.store.root import Store
from ablate.tasks.loading import with_task_schema
from tests.servers import scripted

SEARCH = {"_target_": "ablate.tasks.search_qa.SearchQA"}
VERIFY = {"_target_": "ablate.tasks.verify.Verify"}


@pytest.fixture
def traits(project):
    def describe(task, **sections):
        config = Config.model_validate({"task": task, "model": {"name": "m"}} | sections)
        return describe_services(with_task_schema(config), Store(project.root), project.path)

    return describe


def listing(root):
    """A reply as vLLM gives it, with fields that differ each time."""
    return lambda *_: {
        "data": [
            {"id": "j", "root": root, "created": uuid.uuid4().int, "permission": [{"id": uuid.uuid4().hex}]},
            {"id": uuid.uuid4().hex},
        ]
    }


@pytest.fixture
def judge(traits):
    return lambda url: traits(VERIFY | {"judge": {"url": url, "model": "j"}})[0].value


def test_a_judge_is_its_model_on_any_port_and_while_it_is_down(judge):
    with scripted(listing("a")) as one, scripted(listing("a")) as same, scripted(listing("b")) as other:
        assert judge(one) == judge(f"{same}/v1") == [{"id": "j", "root": "a"}]
        assert judge(other) == [{"id": "j", "root": "b"}]
    assert judge(one) == [{"id": "j", "root": "a"}]


def test_a_server_that_was_still_starting_keeps_the_id_of_its_queued_jobs(judge):
    replies = [lambda: (503, b""), listing("a"), listing("a"), listing("b")]
    with scripted(lambda *_: replies.pop(0)()) as url:
        assert [judge(url) for _ in range(4)] == [url, url, url, [{"id": "j", "root": "b"}]]


def test_a_server_that_says_nothing_is_its_url_unless_the_user_names_it(traits):
    with scripted(lambda *_: (404, b"")) as url:
        (trait,) = traits(SEARCH | {"retriever": {"url": url}})
        assert (trait.name, trait.stages, trait.value) == ("task.retriever.url", ["train", "evaluate"], url)
        assert traits(SEARCH | {"retriever": {"url": url, "label": "wiki18"}}) == []
        assert traits(SEARCH | {"retriever": {"url": url, "kind": "bm25"}}) == []
        (trait,) = traits(SEARCH | {"eval_retriever": {"url": url}})
        assert (trait.name, trait.stages) == ("task.eval_retriever.url", ["evaluate"])


def test_a_command_asks_each_url_once(project):
    asked, store = [], Store(project.root)
    with scripted(lambda path, *_: asked.append(path) or {"data": [{"id": "m"}]}) as url:
        settings = {"task": SEARCH, "model": {"name": "m"}, "eval": {"server": {"url": url}}}
        for seed in (1, 2):
            (trait,) = describe_services(Config(**settings, seed=seed), store, project.path)
    assert (asked, trait.stages, trait.value) == (["/v1/models"], ["evaluate"], [{"id": "m"}])


def test_our_retriever_is_its_corpus_wherever_that_lies(project, traits):
    servers = []
    for name, text in {"a": "cats", "copy": "cats", "b": "dogs"}.items():
        project.write(f"{name}.jsonl", json.dumps({"id": "1", "contents": f"T\n{text}"}))
        servers.append(project.start("retriever", f"corpus={name}.jsonl", "--port", "0"))
    urls = [next(line for line in s.stdout if line.startswith("Serving")).split()[1] for s in servers]
    one, copy, other = (traits(SEARCH | {"retriever": {"url": url}})[0].value for url in urls)
    assert one == copy != other
    assert one["kind"] == "bm25"


def test_a_started_service_is_its_command_and_files_without_ports_and_gpus(project, traits):
    def value(command, **options):
        launcher = {"services": {"wiki": {"command": command, **options}}}
        return traits(SEARCH | {"retriever": {"url": "service:wiki"}}, launcher=launcher)[0].value

    project.write("serve.py", "import helper")
    command = "{python} serve.py corpus=train.jsonl --faiss_gpu index --port {port} --log-file x.log ."
    values = []
    for name in ("helper.py", "train.jsonl", "index/part"):
        values.append(value(command))
        project.write(name, "x = 1")
    values += [value(f"{command} --max-output-tokens 9"), value(f"{command} --data-root a"), value(command)]
    assert len({tuple(words) for words in values}) == 6
    project.write("x.log", "started")
    assert value(f"{command} --host=127.0.0.1 --tensor-parallel-size 2", gpus=2) == values[-1]


def test_which_variables_are_keys():
    keys = ["AZURE_OPENAI_KEY=x", "HF_TOKEN=x", "A_API_KEY=", "A_SECRET=1", "DB_PASSWORD=a b"]
    keys += ["JUDGE_KEY=made-up-0123456789", "ANY=sk-" + "a" * 30]
    others = ["MAX_TOKENS=100", "STOP_TOKEN=</s>", "ANSWER_KEY=solution", "ANSWER_KEY=answers_2024_v2.json"]
    others += ["EOS_TOKEN=<|endoftext|>", "KEY_FILE=/data/run12345678901/keys", "SCALE=0.12345678901"]
    assert [pair for pair in keys + others if is_key_variable(*pair.split("="))] == keys


def test_arms_share_a_run_only_if_their_judges_are_the_same(project, preflight_in_process):
    with scripted(listing("a")) as one, scripted(listing("a")) as same, scripted(listing("b")) as other:
        sweep = ("task=verify", "task.judge.model=j", f"task.judge.url='{one}','{same}','{other}'")
        runs = project.plan(*sweep).plan.runs
    assert runs[0].id == runs[1].id != runs[2].id
    assert runs[0].start_cells[0].id != runs[2].start_cells[0].id
