import http.client
import signal

import httpx
import psutil
import pytest

from ablate.cli.main import main
from ablate.retrieval.server import MAX_BODY_BYTES, MAX_QUERIES, RetrievalServer
from tests.servers import serving


@pytest.fixture
def url(opened):
    with serving(RetrievalServer("127.0.0.1", 0, opened(), 2)) as address:
        yield address


def post(url, **request):
    return httpx.post(f"{url}/retrieve", trust_env=False, **request)


def test_the_command_serves_on_loopback_what_the_index_finds(project, corpus, opened):
    server = project.start("retriever", f"corpus={corpus}", "--port", "0")
    address = next(line for line in server.stdout if line.startswith("Serving")).split()[1]
    assert [c.laddr.ip for c in psutil.Process(server.pid).net_connections()] == ["127.0.0.1"]
    queries = ["mice", "Paris, É?"]
    assert opened(kind="remote", url=address).search(queries, 3) == opened().search(queries, 3)
    server.send_signal(signal.SIGTERM)
    assert server.wait() == 130


def test_index_only_builds_what_runs_then_use(corpus, opened, reports, tmp_path, capsys):
    assert main(["retriever", f"corpus={corpus}", "--index_only", f"root={tmp_path}/artifacts"]) == 0
    assert "Indexed 4 of 4 passages." in capsys.readouterr().out
    opened()
    assert not reports


def test_without_scores_the_reply_holds_bare_documents(url):
    (found,) = post(url, json={"queries": ["mice"]}).json()["result"]
    assert [document["id"] for document in found] == ["cat", "louvre"]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"content": b"{"}, "JSONDecodeError"),
        ({"json": []}, "dictionary"),
        ({"json": {"query": ["a"]}}, "queries is required"),
        ({"json": {"queries": ["a"], "topk": 101}}, "less than or equal to 100"),
        ({"json": {"queries": ["a"] * (MAX_QUERIES + 1)}}, "at most 4096 items"),
        ({"json": {"queries": ["a" * 2001]}}, "at most 2000 characters"),
    ],
)
def test_a_bad_request_is_refused_briefly(url, request_, message):
    reply = post(url, **request_)
    assert reply.status_code == 400 and message in reply.json()["error"] and len(reply.text) < 300
    assert post(url, json={"queries": []}).json() == {"result": []}


def test_a_large_body_is_refused_unread(url):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", "/retrieve", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert connection.getresponse().status == 413


def test_mistakes_in_the_command(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for words, message in [
        (["corpus.jsonl"], "as in corpus=corpus.jsonl"),
        (["corpus=corpsu.jsonl"], "did you mean corpus.jsonl?"),
        (["topk=3"], "did you mean top_k?"),
        (["--port", url.rpartition(":")[2]], "cannot listen on 127.0.0.1"),
    ]:
        assert main(["retriever", *words]) == 2
        assert message in capsys.readouterr().err
