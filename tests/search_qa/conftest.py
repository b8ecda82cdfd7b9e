import pytest

from ablate.store.root import Store
from ablate.tasks.search_qa import SearchQA


@pytest.fixture
def make_task(tmp_path):
    """A task that is ready to play, over the built-in corpus unless told otherwise."""

    def make(split="test", **options):
        task = SearchQA(SearchQA.Config(target="search_qa", **{"max_completion_length": 4096} | options))
        task.prepare(Store(tmp_path / "root"), split, lambda _: None)
        return task

    return make
