"""The client against each manner of server. `tests/search_qa/test_study.py` runs it against a real one."""

import json
import threading
from contextlib import contextmanager

import pytest
from tokenizers.processors import TemplateProcessing

from ablate.rollout.backends.base import TurnRequest
from ablate.rollout.backends.openai import ModelServer, ServedBackend
from ablate.spec import endpoint
from ablate.spec.config import EvalConfig
from ablate.spec.errors import ServiceError, UserError
from tests.servers import scripted
from tests.tiny_models import byte_codec

STOP = ("</search>", "</answer>")
CONTINUATIONS = {"a": "<search>x</search> and on", "b": "<answer>never closed", "c": "too long " * 9}
MANNERS = ("vllm", "sglang", "transformers", "openai")


class Completions:
    """Continues a prompt by its last letter, and treats stop strings and extra fields as `manner` does."""

    def __init__(self, manner, codec):
        self.manner, self.codec, self.bodies = manner, codec, []
        self.listed = {"id": "policy", "root": "owner/model"} if manner == "vllm" else {"id": "owner/model"}

    def __call__(self, path, body, headers):
        if path == "/v1/models":
            return {"data": [self.listed]}
        as_ids = isinstance(body["prompt"], list)
        if (as_ids and self.manner in MANNERS[2:]) or (
            "generation_config" in body and self.manner == "openai"
        ):
            return 422, {"detail": "unexpected field"}
        assert (path, body["model"]) == ("/v1/completions", self.listed["id"])
        self.bodies.append(body)
        ids = body["prompt"] if as_ids else self.codec.prompt_ids(body["prompt"])
        whole = CONTINUATIONS.get(self.codec.decode(ids[-1:]), "")
        text = whole[: body["max_tokens"]]
        met = next((stop for stop in body.get("stop", ()) if stop in text), None)
        choice = {"text": text, "finish_reason": "stop" if met or text == whole else "length"}
        if met:
            choice["text"] = text.partition(met)[0] + met * (self.manner == "transformers")
        choice |= {"vllm": {"stop_reason": met}, "sglang": {"matched_stop": met}}.get(self.manner, {})
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}


@contextmanager
def backend_of(answer, codec, name="owner/model", **settings):
    with scripted(answer) as url:
        settings = EvalConfig(
            **settings | {"server": {"url": url, "retries": 1} | settings.get("server", {})}
        )
        yield ServedBackend(ModelServer(settings.server, [name]), codec, settings)


def generate(backend, codec, letters, first_seed=0):
    requests = [
        TurnRequest(codec.prompt_ids(f"<|user|>é . <|end|>{letter}"), 30, seed)
        for seed, letter in enumerate(letters, first_seed)
    ]
    turns = backend.generate(requests, codec.end_ids(""), STOP)
    return [codec.tokenizer.decode(ids) for ids in turns]


@pytest.mark.parametrize("manner", MANNERS)
def test_a_stop_string_is_restored_where_one_was_met_and_nowhere_else(manner):
    codec = byte_codec()
    with backend_of(Completions(manner, byte_codec()), codec, server={"concurrency": 1}) as backend:
        assert generate(backend, codec, "babcd") == [
            "<answer>never closed<|end|>",
            "<search>x</search>",
            "<answer>never closed<|end|>",
            CONTINUATIONS["c"][:30],
            "<|end|>",
        ]


@pytest.mark.parametrize("manner", ["vllm", "transformers"])
def test_the_server_reads_the_tokens_that_training_would(manner):
    codec = byte_codec()
    codec.tokenizer.bos_token = "<|system|>"
    start = ("<|system|>", codec.tokenizer.bos_token_id)
    codec.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|system|> $A", None, [start])
    server = Completions(manner, codec)
    with backend_of(server, codec) as backend:
        generate(backend, codec, "a")
    sent = server.bodies[-1]["prompt"]
    ids = sent if manner == "vllm" else codec.prompt_ids(sent)
    assert codec.tokenizer.decode(ids) == "<|system|><|user|>é . <|end|>a"


def test_sampling_is_spelled_out_and_seeded_for_each_request():
    def bodies(manner, seed):
        codec, server = byte_codec(), Completions(manner, byte_codec())
        with backend_of(server, codec, temperature=0.7, top_k=5) as backend:
            generate(backend, codec, "aaa", seed)
        return server.bodies[1:]

    seeds = [{body["seed"] for body in bodies("vllm", seed)} for seed in (1, 1, 2)]
    assert len(seeds[0]) == 3 and seeds[0] == seeds[1] != seeds[2]
    assert bodies("vllm", 1)[0].items() >= {"temperature": 0.7, "top_p": 1, "top_k": 5}.items()
    assert json.loads(bodies("transformers", 1)[0]["generation_config"])["do_sample"]
    with pytest.raises(UserError, match="does not accept top_k"):
        bodies("openai", 1)


def test_requests_are_concurrent_and_retried(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0)
    codec, server = byte_codec(), Completions("vllm", byte_codec())
    together, failed, one_at_a_time = threading.Barrier(4, timeout=60), set(), threading.Lock()

    def overloaded(path, body, headers):
        if body and "stop" in body and body["seed"] not in failed:
            failed.add(body["seed"])
            together.wait()
            return 503, b""
        with one_at_a_time:
            return server(path, body, headers)

    with backend_of(overloaded, codec) as backend:
        assert generate(backend, codec, "adad") == ["<search>x</search>", "<|end|>"] * 2
    assert not together.broken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"usage": {"prompt_tokens": 99}}, "read 99 tokens in a prompt of 5"),
        ({"choices": []}, "answered wrongly"),
        ({"choices": [{"text": "", "finish_reason": "abort"}]}, "answered wrongly"),
    ],
)
def test_a_wrong_reply_is_no_answer(monkeypatch, change, message):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0)
    codec, server = byte_codec(), Completions("vllm", byte_codec())
    wrong = backend_of(lambda *request: server(*request) | change, codec)
    with wrong as backend, pytest.raises(ServiceError, match=message):
        generate(backend, codec, "a")


def test_a_server_that_holds_another_model_is_refused(tmp_path):
    codec, server = byte_codec(), Completions("vllm", byte_codec())
    (tmp_path / "link").symlink_to(tmp_path / "final")
    server.listed = {"id": str(tmp_path / "step_10"), "root": str(tmp_path / "link")}
    with backend_of(server, codec, str(tmp_path / "final")) as backend:
        assert generate(backend, codec, "d") == ["<|end|>"]
    refusal = pytest.raises(UserError, match=r"holds \S+/link, and not \S+/step_10")
    with refusal, backend_of(server, codec, str(tmp_path / "step_10")):
        pass


def test_a_servers_context_never_changes_an_answer():
    codec, server = byte_codec(), Completions("vllm", byte_codec())
    server.listed["max_model_len"] = 32
    with backend_of(server, codec) as backend:
        assert generate(backend, codec, "a") == ["<search>x</search>"]
        assert all(len(body["prompt"]) + body["max_tokens"] <= 32 for body in server.bodies)
        with pytest.raises(UserError, match=r"needs up to 38 tokens, and the server .* holds 32"):
            generate(backend, codec, "c")
