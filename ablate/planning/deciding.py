"""Plans how a study is decided: the seeds of its stages and of its tuning, and what these need."""

from collections.abc import Sequence
from dataclasses import dataclass

from ablate.planning.hydra.overrides import Change
from ablate.planning.hydra.tree import Tree
from ablate.report.definitions import ONE_FUNCTION, scoring_differences
from ablate.report.units import listed
from ablate.scores.metrics import block_metrics, choosing_metric, planned_metric
from ablate.scores.vocabulary import held_out, is_share, words
from ablate.spec.config import LOOKS, Config, DecideConfig
from ablate.spec.errors import UserError
from ablate.spec.plan import Block, Plan, Setup, more_seeds
from ablate.tasks.loading import DEFAULT_BENCHMARK, DEV_BENCHMARK, has_own_dev_split


@dataclass(frozen=True)
class Seeds:
    counted: list[int]  # those of the verdicts; with a margin, all that may be needed
    tuning: list[int]

    @property
    def all(self) -> list[int]:
        return [*self.counted, *self.tuning]


def seeds_of(config: Config, changes: Sequence[Change], quick_test: bool, trains: bool) -> Seeds:
    """Return the seeds that a study's config comes to. `changes` are the overrides behind it."""
    decide, given, default = config.decide, list(dict.fromkeys(config.seeds)), DecideConfig()
    if not trains and decide.margin:
        raise UserError("decide.margin is for a study that trains; for a probe, use `ablate report --margin`")
    if not trains and config.tune:
        raise UserError("tune is for a study that trains; for a probe, leave it out and sweep the key")
    is_turned_off = any(change.key == "decide.margin" for change in changes)
    if decide.max_seeds != default.max_seeds and not (decide.margin or is_turned_off):
        raise UserError("decide.max_seeds has no effect without a margin; add one, as in decide.margin=0.03")
    if decide.tuning_seeds != default.tuning_seeds and not config.tune:
        raise UserError("decide.tuning_seeds has no effect without tune; add tune=[KEY]")
    tuning = list(dict.fromkeys(decide.tuning_seeds)) if config.tune else []
    shared = [seed for seed in given if seed in tuning]
    if shared:
        raise UserError(
            f"seed {shared[0]} is also in decide.tuning_seeds, and a seed that is used for tuning cannot "
            "also count in a verdict; give decide.tuning_seeds other numbers"
        )
    if not decide.margin:
        return Seeds(given, tuning)
    if len(given) > decide.max_seeds:
        raise UserError(
            f"decide.max_seeds={decide.max_seeds}, and {len(given)} seeds are given; raise it, or give "
            "fewer seeds"
        )
    return Seeds(more_seeds(given, LOOKS[0] if quick_test else decide.max_seeds, tuning), tuning)


def add_tuning_benchmarks(settings: Tree, config: Config) -> None:
    """Give `tune` the task's own rows for whichever of choosing and ranking the user names no benchmark."""
    named = config.eval.benchmarks or ({DEV_BENCHMARK: None} if has_own_dev_split(config) else {})
    ranked_on = held_out([*named, DEFAULT_BENCHMARK], config.eval.used_for_choosing)
    if named:
        is_missing = ranked_on == [DEFAULT_BENCHMARK] and not config.task.eval_data
        given = settings["eval"]["benchmarks"]
        of_harness = {name: given[name] for name in config.eval.lm_eval if name in given}
        settings["eval"]["benchmarks"] = (
            ({DEFAULT_BENCHMARK: None} if is_missing else {}) | named | of_harness
        )


def require_decidable(plan: Plan) -> None:
    """Raise `UserError` if the study would spend runs on a choice or a verdict that it cannot come to."""
    for block in plan.blocks:
        if plan.tuning_seeds:
            _require_development_benchmark(block)
        if plan.margin:
            _require_comparisons(plan, block, plan.margin)


def _require_development_benchmark(block: Block) -> None:
    choosing, main = choosing_metric(block), planned_metric(block, block_metrics(block))
    if not choosing.datasets:
        raise UserError(
            "tune needs a development benchmark beside the one that the arms are ranked on; "
            "add eval.benchmarks.dev=FILE, or name one in eval.used_for_choosing"
        )
    if set(choosing.datasets) & set(main.datasets):
        raise UserError(
            f"eval.metric={main.name} is measured on the benchmark that is used for tuning; set eval.metric "
            "to a metric of another benchmark"
        )
    if choosing.direction is None:
        raise UserError(
            f"tune needs to know which way is better for {choosing.base}; "
            f"set eval.lower_is_better=[{choosing.base}] or eval.higher_is_better=[{choosing.base}]"
        )


def _require_comparisons(plan: Plan, block: Block, margin: float) -> None:
    metric, rows = block.columns[0], plan.candidates(block.label)
    if len(rows) < 2:
        raise UserError(
            f"decide.margin needs two arms to compare, and {block.label or 'this study'} has one; "
            "sweep a key, or set decide.margin=null"
        )
    baseline = rows[plan.baseline_row(block)][0].setup
    assert baseline
    if block.is_ranked_by_harness:  # it scores all arms alike, on a scale that planning cannot know
        return
    if margin >= 1 and _is_known_rate(metric, baseline):
        raise UserError(
            f"decide.margin={margin:g} is larger than any possible gap in {metric}, which lies between 0 "
            f"and 1; for {margin:g} points, give {margin / 100:g}"
        )
    for arm in (arm for candidates in rows.values() for arm in candidates):
        keys = scoring_differences(arm.setup, baseline, metric) if arm.setup else []
        if keys:
            raise UserError(
                f"decide.margin: no number of seeds would give {arm.name} a verdict, since its {metric} "
                f"differs from the baseline's in {listed(keys)}; {ONE_FUNCTION}"
            )


def _is_known_rate(metric: str, setup: Setup) -> bool:
    """Return whether a metric is a built-in task's rate. One of the user's own may be in percent."""
    is_built_in = setup.config["task"]["_target_"].startswith("ablate.")
    is_ours = is_built_in and metric not in (setup.component_code or ())
    return is_ours and (is_share(metric) or words(metric)[-1] in ("rate", "accuracy"))
