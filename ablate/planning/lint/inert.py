"""Settings that are legal and change nothing: why not, and what would make each count."""

import math
from collections.abc import Collection, Iterator

from ablate.planning.preflight.client import Facts
from ablate.spec.config import Config
from ablate.spec.schema import flatten
from ablate.tasks.prompts import PromptsConfig
from ablate.trainers.trl.inert_fields import Inert, idle_trl_fields, speed_only_fields

# Why arms that differ in one of these keys share their runs and evaluations. The first match counts.
_SHARED_RESULTS: dict[tuple[str, ...], str] = {
    ("train.save_steps", "train.keep_optimizer", "train.keep_trajectories", "eval.compress_intermediate"): (
        "it only sets what is kept on disk; give it one value"
    ),
    ("train.micro_batch", "train.micro_batch_tokens"): (
        "this loss gives the same gradient for any split of a step; give it one value"
    ),
    ("train.device", "train.threads", "train.fast", "eval.batch_size", "warm_start.micro_batch"): (
        "it changes how a result is computed, but not the result; to compare speeds, use a separate root= "
        "for each value"
    ),
    ("eval.metric", "eval.lower_is_better", "eval.higher_is_better", "eval.used_for_choosing"): (
        "the table is ranked by the baseline's value alone; give it one value"
    ),
    ("eval.limit", "eval.intermediate_limit"): "no evaluation has more questions than that; lower it",
    ("reward.default_weight",): "reward.weights lists every component; leave one out there",
    ("task.late_components",): "the curriculum does not read it; set curriculum=jump or curriculum=ramp",
    ("task.presets",): "another option is chosen for that group; sweep the group itself",
    ("task.data_to_split",): "planning sets it from task.data; sweep that",
    ("task.library_version",): "planning sets it to the installed version; leave it out",
    ("task.stated_weights", "task.charged_weights"): "planning sets it from reward.weights; sweep those",
    ("model.follows_instructions",): "only a task's YAML reads it, and this one does not; sweep the prompt",
    ("model.trust_remote_code",): "it only allows a model's own code to run; give it one value",
    ("model.revision",): "these revisions are the same files; it picks a commit of a model on the hub",
}
# The last parts of keys that say how a component or a server is called.
_OF_CALLS = ("timeout", "retries", "concurrency", "cache", "trial", "api_key_env", "api")
_CALLED = ("task.components", "task.retriever", "task.eval_retriever", "task.judge", "eval.server")

_OWN_TASKS = "ablate.tasks."
_GENERATED_ROWS = "with data from a file; it is for the generated rows"


def inert_settings(
    config: Config, facts: Facts, typed: Collection[str], swept: Collection[str], trains: bool
) -> list[str]:
    """Return a sentence for each setting that the arm's other settings leave without effect.

    `typed` are the keys of the arm's overrides, and `swept` those of them in which arms differ. What a
    shipped preset may leave idle is named only if it is typed, and what is merely harmless only if swept.
    """
    changed: Collection[str] = flatten(config.model_dump(mode="json", exclude_defaults=True))
    found = [(changed, _of_evaluation(config, trains)), (changed, _of_task(config))]
    found += [(typed, _left_by_presets(config, facts)), (swept, _harmless(config, facts))]
    if trains:
        found += [(changed, _of_training(config, facts)), (typed, _of_typed_training(config))]
    causes: dict[str, str] = {}
    for keys, idle in found:
        for prefixes, cause in idle:
            for key in keys:
                if _is_below(key, prefixes):
                    causes.setdefault(key, cause)
    for key in swept:
        if _is_below(key, _CALLED) and ".args." not in key and key.rpartition(".")[2] in _OF_CALLS:
            causes.setdefault(key, "on an answer, only on how it is asked for; give it one value")
    return [f"{key} has no effect {cause}" for key, cause in causes.items()]


def why_shared(key: str) -> str | None:
    """Return why the values of `key` can give the same run and evaluations, if that is known."""
    if key.endswith(".url"):
        return "these servers report the same content, or are not used; sweep what they serve"
    return next((why for prefixes, why in _SHARED_RESULTS.items() if _is_below(key, prefixes)), None)


def _is_below(key: str, prefixes: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def _of_training(config: Config, facts: Facts) -> Iterator[Inert]:
    advantage, curriculum = config.advantage, config.curriculum
    yield from idle_trl_fields(config)
    if advantage.kind != "sibling":
        yield ["advantage.alpha"], "without advantage.kind=sibling"
    elif advantage.alpha == 1:
        yield ["advantage.kind"], "with advantage.alpha=1, which leaves the siblings no share; lower that"
    elif advantage.alpha == 0:
        keys = ["advantage.scale", "advantage.function", "advantage.args"]
        yield keys, "with advantage.alpha=0, which leaves the group no share; raise that"
    if advantage.scale == "batch" and config.train.prompts_per_step == 1:
        yield ["advantage.scale"], "with one group in a batch; raise train.prompts_per_step"
    idle_gates = (name for name in config.reward.gates if not config.reward.weights.get(name))
    if not config.design.kind:
        yield (
            [f"reward.gates.{name}" for name in idle_gates],
            "on a component of weight 0; give that component a weight",
        )
    if not curriculum.order_by:
        yield ["curriculum.levels"], "without curriculum.order_by"
    if curriculum.points:
        yield ["curriculum.factor", "curriculum.steps"], "together with curriculum.points; change the points"
    elif curriculum.components and not curriculum.steps:
        keys = ["curriculum.components", "curriculum.factor", "curriculum.interpolation"]
        yield keys, "with curriculum.steps=0; raise that"
    if facts.choices:
        yield ["train.trl.mask_truncated_completions"], "on beams, which are never cut off; leave it out"


def _of_typed_training(config: Config) -> Iterator[Inert]:
    train, advantage, reward = config.train, config.advantage, config.reward
    if advantage.function:
        yield (
            ["advantage.scale"],
            "together with advantage.function, which does its own scaling; remove one of the two",
        )
    if train.scales_each_component:
        yield ["reward.normalize"], "with normalize_then_sum, which forms no total reward; drop one"
    elif advantage.scale != "none" and not (reward.caps or advantage.function):
        cause = "unless a component returns None, since the advantage divides the reward's scale out"
        yield ["reward.normalize"], f"{cause}; it has an effect with advantage=unscaled"
    if train.trl.get("sync_ref_model") and train.trl.get("ref_model_sync_steps", 512) >= train.max_steps:
        keys = [f"train.trl.{n}" for n in ("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps")]
        yield keys, "in a run that ends before the first sync; lower train.trl.ref_model_sync_steps"


def _of_evaluation(config: Config, trains: bool) -> Iterator[Inert]:
    evaluation = config.eval
    if not evaluation.temperature:
        yield ["eval.seed"], "on greedy decoding; set eval.temperature above 0"
    elif not trains:
        yield ["eval.seed"], "in a probe, which samples with the study's seeds; set seed"
    if not evaluation.every:
        yield ["eval.intermediate_limit", "eval.compress_intermediate"], "without eval.every"
    if not evaluation.server.url:
        yield ["eval.server"], "without eval.server.url"


def _of_task(config: Config) -> Iterator[Inert]:
    task, name = config.task, _built_in(config)
    own = task.model_dump()
    from_files = bool(task.eval_data or config.eval.benchmarks) and all(config.eval.benchmarks.values())
    if _is_agent(config):
        yield ["task.max_turns"], "with tools; set task.max_tool_calling_iterations"
        yield ["task.chat"], "with tools, where every prompt is a chat; leave it out"
    elif name in ("prompts", "recommend", "reasoning_gym"):
        yield ["task.max_turns"], "in this task, whose episodes have one turn; leave it out"
        yield ["task.max_tool_calling_iterations"], "without task.tools or task.environment"
    if name == "prompts" and own["system_prompt"]:
        yield (
            ["task.chat"],
            "together with task.system_prompt, which makes every prompt a chat; remove one of the two",
        )
    if name == "tool_use" and task.data:
        yield ["task.train_size"], _GENERATED_ROWS
    if name and (from_files or (name == "verify" and task.data)):
        yield ["task.eval_size", "task.held_out"], _GENERATED_ROWS
    if name == "reasoning_gym" and all(entry["levels"] is not None for entry in own["generators"].values()):
        yield ["task.levels", "task.eval_levels"], "where every generator has levels of its own; change those"
    if name == "verify" and not own["shuffle"]:
        yield ["task.shuffle_seed"], "without task.shuffle=true"
    if name == "verify" and not own["judge"]["model"]:
        yield ["task.judge"], "without task.judge.url and task.judge.model"


def _left_by_presets(config: Config, facts: Facts) -> Iterator[Inert]:
    if not config.has_warm_start:
        keys = [f"warm_start.{name}" for name in type(config.warm_start).model_fields if name != "steps"]
        yield keys, "without a warm start; set warm_start.steps above 0"
    if _built_in(config) == "recommend" and config.task.model_dump()["template"]:
        yield (
            ["task.instructions"],
            "together with task.template, which is the whole prompt; remove one of the two",
        )
    if facts.choices:
        keys = ["task.max_turn_length"]
        if config.train.trl.get("loss_type") != "dr_grpo":  # which divides by it
            keys.append("task.max_completion_length")
        yield keys, "on beams, which are as long as the task's choices; leave it out"


def _harmless(config: Config, facts: Facts) -> Iterator[Inert]:
    task, name, warm_start = config.task, _built_in(config), config.warm_start
    yield from speed_only_fields(config)
    yield ["task.files"], "by itself, since it only declares what your code reads; sweep what the code reads"
    if not facts.choices and (task.max_turn_length or 0) >= task.max_completion_length:
        yield ["task.max_turn_length"], "from task.max_completion_length upwards; raise that"
    divides = config.train.trl.get("loss_type") == "dr_grpo"
    one_turn = name == "prompts" and not _is_agent(config)
    if one_turn and task.max_completion_length >= (task.max_turn_length or math.inf) and not divides:
        yield ["task.max_completion_length"], "from task.max_turn_length upwards; raise that"
    if (config.eval.every or 0) >= config.train.max_steps:
        yield ["eval.every"], "from train.max_steps upwards; lower it"
    if name == "prompts" and not config.has_warm_start:
        yield ["task.completion_field"], "without a warm start; set warm_start.steps above 0"
    if name in ("prompts", "tool_use", "recommend") and config.has_warm_start and warm_start.max_epochs:
        # These tasks give at most one demonstration for each row.
        most = math.ceil(warm_start.max_epochs * facts.train_rows / warm_start.batch_size)
        if most < warm_start.steps:
            yield ["warm_start.steps"], f"above {most}, where warm_start.max_epochs ends it; raise that"
        elif name != "prompts":
            yield ["warm_start.max_epochs"], "where warm_start.steps ends it sooner; raise that"
    if name == "search_qa":
        yield from _of_retrievers(config)


def _of_retrievers(config: Config) -> Iterator[Inert]:
    own = config.task.model_dump()
    for section in ("retriever", "eval_retriever"):
        kind = own[section]["kind"] or own["retriever"]["kind"]
        names = ["label", "corpus", "encoder"] if kind == "remote" else ["label"]
        keys = [f"task.{section}.{name}" for name in names]
        yield keys, f"on what is retrieved, since it only describes the index; sweep task.{section}.url"
        if kind in ("bm25", "unrelated"):
            yield [f"task.{section}.encoder"], f"with task.{section}.kind={kind}; set that to dense"


def _is_agent(config: Config) -> bool:
    return isinstance(config.task, PromptsConfig) and config.task.has_agent


def _built_in(config: Config) -> str | None:
    """Return the name of the arm's task if it is one of ablate's own. A subclass may read any key."""
    target = config.task.target
    return target.removeprefix(_OWN_TASKS).partition(".")[0] if target.startswith(_OWN_TASKS) else None
