import time
from types import SimpleNamespace

import pytest

from ablate.retrieval.config import Passage
from ablate.spec import endpoint
from ablate.spec.config import EndpointConfig
from ablate.spec.errors import ServiceError, UserError
from tests.servers import scripted

DOCUMENT = {"id": 7, "contents": '"T"\ntext', "title": "T"}


def right(body):
    return {"result": [[{"document": DOCUMENT, "score": 0.5}] for _ in body["queries"]]}


def slow(body):
    time.sleep(3)
    return right(body)


FAULTS = {
    "answered 500 busy": lambda body: (500, b"busy"),
    "answered 429": lambda body: (429, b""),
    "gave no answer in 1.5 s": slow,
    "Expecting value": lambda body: b"<html>",
    "result: Field required": lambda body: {"error": "out of memory"},
    "0 results for 1 queries": lambda body: {"result": []},
    "no passages": lambda body: {"result": [[] for _ in body["queries"]]},
    "document.contents": lambda body: {"result": [[{"document": {"contents": " "}, "score": 1}]]},
}


def test_batch_search(opened):
    requests = []

    def answer(path, body, headers):
        requests.append((path, body))
        return [[DOCUMENT] * 5 for _ in body["query"]]

    with scripted(answer) as url:
        retriever = opened(kind="remote", url=f"{url}/batch_search", api="batch_search")
        assert retriever.search(["a"], 2) == [[Passage("7", '"T"\ntext')] * 2]
        assert len(retriever.search(["a"] * 600, 2)) == 600
    assert requests[1] == ("/batch_search", {"query": ["a"], "top_n": 2, "return_score": False})
    assert [len(body["query"]) for _, body in requests[2:]] == [512, 88]


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_retried_and_then_fails(opened, message):
    faults = []
    with scripted(lambda path, body, headers: (faults.pop() if faults else right)(body)) as url:
        retriever = opened(kind="remote", url=url, retries=1, timeout=1.5 if "1.5" in message else 60)
        faults += [FAULTS[message]]
        assert retriever.search(["a"], 3) == [[Passage("7", '"T"\ntext', 0.5)]]
        faults += [FAULTS[message]] * 3
        with pytest.raises(ServiceError, match=f"{message}.*2 times; once it works, run the command again"):
            retriever.search(["a"], 3)
    with pytest.raises(ServiceError, match="cannot be reached"):
        retriever.search(["a"], 3)


def test_the_pause_between_attempts_doubles_up_to_a_limit(monkeypatch):
    pauses = []
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 1)
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    with scripted(lambda *_: (503, b"busy")) as url, pytest.raises(ServiceError, match="busy, 8 times"):
        endpoint.Endpoint("the server", EndpointConfig(url=url, retries=7)).ask(url, {}, dict)
    assert pauses == [1, 2, 4, 8, 16, 30, 30]


def test_a_working_lexical_server_may_have_nothing_for_a_query(opened):
    def answer(path, body, headers):
        return {"result": [[] if q == "zzz" else right(body)["result"][0] for q in body["queries"]]}

    with scripted(answer) as url:
        assert opened(kind="remote", url=url).search(["zzz"], 3) == [[]]


def test_a_key_is_sent_from_the_environment_and_never_shown(opened, monkeypatch):
    seen = []

    def refuse(path, body, headers):
        seen.append(headers["Authorization"])
        return 401, {"error": f"bad key {seen[-1]}"}

    with scripted(refuse) as url:
        with pytest.raises(UserError, match="set the variable WIKI_KEY"):
            opened(kind="remote", url=url, api_key_env="WIKI_KEY")
        monkeypatch.setenv("WIKI_KEY", "s3cret")
        with pytest.raises(ServiceError, match=r"401 .*Bearer \*\*\*"):
            opened(kind="remote", url=url, api_key_env="WIKI_KEY")
    assert seen == ["Bearer s3cret"]  # a refusal is not retried


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=taken.append, time=lambda: 1_700_000_000))
    return taken


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "45"},
        {"Retry-After": "Tue, 14 Nov 2023 22:14:05 GMT"},
        {"Retry-After": "Sun, 06 Nov 1994 08:00:45 GMT", "Date": "Sun, 06 Nov 1994 08:00:00 GMT"},
    ],
    ids=["seconds", "a date", "a date by another clock"],
)
def test_the_wait_that_a_server_asks_for_is_kept_and_costs_no_attempt(pauses, headers):
    replies = [{"ok": 1}, (503, b"", headers), (429, b"", headers), (429, b"", headers)]
    with scripted(lambda *_: replies.pop()) as url:
        assert endpoint.Endpoint("it", EndpointConfig(url=url, retries=1)).ask(url, {}, dict) == {"ok": 1}
    assert pauses == [45] * 3


@pytest.mark.parametrize(
    ("asked", "retries", "waited", "message"),
    [
        ("250", 5, [250, 250], "asks to wait 750 s"),
        ("86400", 5, [], "asks to wait 86,400 s"),
        ("soon", 1, [], "2 times"),
        ("45", 0, [], "answered 429"),
    ],
)
def test_waiting_for_a_server_has_an_end(pauses, asked, retries, waited, message):
    with (
        scripted(lambda *_: (429, b"", {"Retry-After": asked})) as url,
        pytest.raises(ServiceError, match=message),
    ):
        endpoint.Endpoint("it", EndpointConfig(url=url, retries=retries)).ask(url, {}, dict)
    assert pauses == waited


def test_a_web_search_server_gives_no_scores_and_ignores_topk(opened):
    hits = [{"document": {"contents": f'"Page {number}"\nsnippet'}} for number in range(5)]
    with scripted(lambda path, body, headers: {"result": [hits for _ in body["queries"]]}) as url:
        (found,) = opened(kind="remote", url=url).search(["a"], 2)
    assert [passage.contents for passage in found] == ['"Page 0"\nsnippet', '"Page 1"\nsnippet']
