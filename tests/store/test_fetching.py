"""The hub's real client, against a stand-in for the hub."""

import errno
import hashlib
import json
import os
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download

from ablate.planning.hydra.overrides import parse
from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
from ablate.spec.schema import Role
from ablate.store.inputs import Inputs
from ablate.store.models import Hub
from ablate.store.root import Store
from tests.servers import scripted

NAME, COMMIT = "acme/tiny", "c0ffee" * 6 + "0123"


@pytest.fixture
def hub_of(tmp_path, monkeypatch):
    """Return a context in which the hub has one model of these files. `refusals` go by a part of the path."""

    @contextmanager
    def serve(contents, **refusals):
        held = {name: json.dumps(content).encode() for name, content in contents.items()}
        tags = {name: hashlib.sha1(name.encode()).hexdigest() for name in held}

        def answer(target, *_):
            path = unquote(urlsplit(target).path)
            for part, (status, code) in refusals.items():
                if f"/{part}/" in path:
                    return status, {"error": "refused"}, {"X-Error-Code": code}
            if "/tree/" in path:
                return [{"type": "file", "path": n, "size": len(held[n]), "oid": tags[n]} for n in held]
            if "/resolve/" not in path:
                return {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in held]}
            name = path.partition(f"{COMMIT}/")[2]
            headers = {"X-Repo-Commit": COMMIT, "ETag": tags[name], "Content-Length": len(held[name])}
            return 200, held[name], headers

        with scripted(answer) as url:
            template = url + "/{repo_id}/resolve/{revision}/{filename}"
            settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
            for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
                monkeypatch.setattr(constants, name, value)
            yield Hub(Store(tmp_path))

    return serve


@pytest.mark.parametrize(
    "weights",
    [
        {"model.safetensors": 1},
        {
            "model.safetensors.index.json": {
                "weight_map": {"a": "layers-0.safetensors", "b": "x/[1].safetensors"}
            },
            "layers-0.safetensors": 1,
            "x/[1].safetensors": 1,
        },
        {"pytorch_model.bin.index.json": {"weight_map": {"a": "part.bin"}}, "part.bin": 1},
        {"config.json": {"transformers_weights": "own.safetensors"}, "own.safetensors": 1},
    ],
    ids=["whole", "shards", "pickled shards", "named by the config"],
)
def test_all_that_transformers_loads_is_fetched_and_nothing_else(hub_of, weights):
    needed = {
        "config.json": {},
        "chat_template.jinja": 1,
        "additional_chat_templates/tool_use.jinja": 1,
    } | weights
    others = ["onnx/config.json", "original/model.safetensors", "old_model/a.bin", "consolidated.safetensors"]
    with hub_of(needed | dict.fromkeys(others, 1)) as hub:
        folder = hub.model(NAME, hub.pin(NAME), weights=True)
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == set(needed)


@pytest.mark.parametrize(
    ("refusals", "message"),
    [
        ({"resolve": (403, "GatedRepo")}, "acme/tiny is gated; ask for access"),
        ({"revision": (404, "RevisionNotFound")}, "acme/tiny has no revision v2"),
        ({"revision": (404, "RepoNotFound")}, "neither the hub nor its cache has it"),
        ({"revision": (503, "Busy")}, "the hub answered 503"),
    ],
)
def test_a_refusal_is_named(hub_of, refusals, message):
    with hub_of({"config.json": {}}, **refusals) as hub, pytest.raises(UserError, match=message):
        hub.pin(NAME, "v2")


def test_a_full_quota_is_named_with_the_cache(hub_of, monkeypatch, tmp_path):
    def full(*_, **__):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(file_download, "http_get", full)
    with (
        hub_of({"config.json": {}}) as hub,
        pytest.raises(UserError, match=r"quota exceeded.*HF_HOME") as error,
    ):
        hub.pin(NAME)
    assert str(tmp_path / "cache") in str(error.value)


def test_a_split_may_have_slices(tmp_path, monkeypatch):
    """`datasets` takes a folder of the same name for the hub's repository, which stands in for it here."""
    (tmp_path / "acme/sums").mkdir(parents=True)
    (tmp_path / "acme/sums/train.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(10)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    inputs = Inputs(Store(tmp_path), tmp_path / "project")

    def numbers(rest):
        typed = parse(f"task.data=acme/sums:{rest}", {}).choices[0].value
        file = inputs.hub.dataset(inputs.anchor(Role.DATA, typed, "task.data"))
        return [row["n"] for _, row in read_rows(file)]

    assert numbers("train[:3]") == [0, 1, 2]
    assert numbers("default:train[80%:]+train[:1]") == [8, 9, 0]
    with pytest.raises(UserError, match=r"acme/sums:tset\[:3\] cannot be loaded .*Unknown split"):
        numbers("tset[:3]")
