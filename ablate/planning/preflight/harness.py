"""Asks a subprocess about each benchmark of lm-eval. An answer is kept while all that it read stays the same.

Each benchmark has a process of its own, so that an edit to one's files evaluates no other again.
"""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from ablate.dependencies.present import Present
from ablate.planning.preflight.client import Facts, ask_process
from ablate.spec.config import Config, EvalConfig
from ablate.spec.errors import UserError, errors_at
from ablate.spec.ids import digest, unseal
from ablate.spec.plan import HARNESS_MEMO, HarnessFacts
from ablate.spec.version import require_extra
from ablate.store.claims import Claims
from ablate.store.files import remove
from ablate.tasks.loading import benchmarks

_NOT_ASKED = {"limit", "batch_size"}  # no answer depends on them


def check_harness_settings(config: Config) -> None:
    """Raise `UserError` for what is wrong with a config's benchmarks of lm-eval before they are loaded."""
    for name in config.eval.lm_eval:
        key = f"eval.benchmarks.{name}"
        require_extra("lm-eval", key)
        if name in (*benchmarks(config), "avg"):
            raise UserError(
                f"{key}: the task's own scores already have that name; give the lm-eval "
                "benchmark another name"
            )
        if config.eval.server.url:
            raise UserError(
                f"eval.server.url is refused: lm-eval runs {key} in ablate's own process; leave one out"
            )


def with_harness(facts: Facts, config: Config, present: Present) -> Facts:
    """Return `facts` with those about the config's benchmarks of lm-eval."""
    scratch, architecture = config.model.scratch, facts.architecture
    context = scratch.context if scratch else architecture and architecture.context
    found = {}
    for name, settings in config.eval.lm_eval.items():
        with errors_at(f"eval.benchmarks.{name}"):
            found[name] = _facts(name, unseal(settings), present)
            if context and found[name].longest_answer >= context:
                raise UserError(
                    f"its answers of up to {found[name].longest_answer:,} tokens leave no room in the "
                    f"model's context of {context:,}; lower eval.lm_eval.{name}.gen_kwargs.max_gen_toks"
                )
    return facts.model_copy(update={"harness": found})


def _facts(name: str, settings: EvalConfig.Harness, present: Present) -> HarnessFacts:
    store, asked = present.store, settings.model_dump(mode="json", exclude=_NOT_ASKED)
    # A new file beside a group may join it by a tag.
    beside = sorted(map(str, Path(settings.file).parent.glob("*.yaml"))) if settings.file else []
    key = digest([asked, beside, str(present.project), version("lm_eval"), list(HarnessFacts.model_fields)])

    def recalled() -> HarnessFacts | None:
        known = store.recall(HARNESS_MEMO, key)
        return None if known is None or present.differs_from(known["used"]) else HarnessFacts(**known)

    if facts := recalled():
        return facts
    with Claims(store.path / "saving" / f".{HARNESS_MEMO}-{key}").held():  # the two would share a cache
        if facts := recalled():
            return facts
        remove(store.datasets / key)
        answer = _ask({"name": name, "settings": asked, "key": key}, present)
        store.remember(HARNESS_MEMO, key, answer)
    return HarnessFacts(**answer)


def _ask(question: dict[str, Any], present: Present) -> dict[str, Any]:
    facts, used = ask_process("harness_process", question, present, is_watched=True, what="it")
    return dict(facts, used=used)
