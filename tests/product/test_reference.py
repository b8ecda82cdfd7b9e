"""docs/reference.md is what the docstrings say, and leaves out no public name."""

import re

import ablate.tasks
from docs.make_reference import PAGE, UNDOCUMENTED, page


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make reference`"


def test_every_public_name_has_a_docstring():
    assert not re.findall(rf"(.*)\n\n{re.escape(UNDOCUMENTED)}", page())


def test_every_member_of_task_is_described_in_a_group():
    section = page().partition("### `ablate.tasks.Task`")[2].partition("\n### ")[0].partition("#### ")[2]
    for name in vars(ablate.tasks.Task):
        assert name.startswith("_") or re.search(rf"^\*\*`{name}`|^- `{name}\b.*`: \w", section, re.M), name
