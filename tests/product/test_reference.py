"""docs/reference.md and docs/settings.md are what the source says, and leave out no public name or key."""

import re
from fnmatch import fnmatchcase

import ablate.tasks
from ablate.planning.identity.ids import evaluation_identity, run_identity
from ablate.spec.config import Config
from ablate.spec.schema import flatten
from docs import make_settings
from docs.make_reference import PAGE, UNDOCUMENTED, page


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make reference`"


def test_every_public_name_has_a_docstring():
    assert not re.findall(rf"(.*)\n\n{re.escape(UNDOCUMENTED)}", page())


def test_every_member_of_task_is_described_in_a_group():
    section = page().partition("### `ablate.tasks.Task`")[2].partition("\n### ")[0].partition("#### ")[2]
    for name in vars(ablate.tasks.Task):
        assert name.startswith("_") or re.search(rf"^\*\*`{name}`|^- `{name}\b.*`: \w", section, re.M), name


def settings():
    return [row for _, rows in make_settings.sections().values() for row in rows]


def a_config():
    task = {"_target_": "ablate.tasks.prompts.Prompts"}
    model = {"scratch": {}, "lora": True}
    return Config(task=task, model=model, warm_start={"steps": 1}, train={"refill_groups": True})


def test_the_page_of_settings_is_up_to_date():
    assert make_settings.PAGE.read_text(encoding="utf-8") == make_settings.page(), "run `make reference`"


def test_every_key_has_a_meaning():
    assert [row.key for row in settings() if not row.meaning] == [], "add a comment to each of these fields"
    assert [title for title, (summary, _) in make_settings.sections().items() if not summary] == []


def test_every_key_is_listed_and_every_special_case_names_one():
    keys = {row.key for row in settings()}
    assert flatten(a_config().model_dump()).keys() <= keys
    for pattern in make_settings.INDIRECT:
        assert any(fnmatchcase(key, pattern) for key in keys), pattern


def changed(section, path):
    """Return a copy in which the number or Boolean at `path` has another value."""
    old = getattr(section, path[0])
    if path[1:]:
        return section.model_copy(update={path[0]: changed(old, path[1:])})
    return section.model_copy(update={path[0]: not old if isinstance(old, bool) else old + 1})


def test_the_column_trains_again_agrees_with_the_ids():
    config, effects = a_config(), {row.key: row.effect for row in settings()}
    inputs, seen = {f"code:{config.task.target}": "its source"}, set()
    for key, value in flatten(config.model_dump()).items():
        is_special = any(fnmatchcase(key, pattern) for pattern in make_settings.INDIRECT)
        if is_special or not isinstance(value, int | float):
            continue
        other = changed(config, key.split("."))
        if run_identity(other, inputs, False) != run_identity(config, inputs, False):
            effect = "Yes"
        elif evaluation_identity(other, inputs) != evaluation_identity(config, inputs):
            effect = "Evaluates"
        else:
            effect = "No"
        assert effects[key] == effect, key
        seen.add(effect)
    assert seen == {"Yes", "Evaluates", "No"}
