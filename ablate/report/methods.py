"""The methods paragraph: how a table came about, from what the study has recorded and nothing else."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from ablate.report.budget import seconds_by_step
from ablate.report.cost import Cost, costs, rounded
from ablate.report.names import Names
from ablate.report.results import RunResults, grouped
from ablate.report.table import Table
from ablate.report.units import counted, listed
from ablate.rewards.weights import weights_at
from ablate.spec.config import LOOKS, CurriculumConfig
from ablate.spec.version import __version__
from ablate.stats.sequential import LEVELS
from ablate.stats.significance import ALPHA
from ablate.store.study import Study

Config = dict[str, Any]

_LIBRARIES = {
    "torch": "PyTorch",
    "transformers": "Transformers",
    "trl": "TRL",
    "peft": "PEFT",
    "vllm": "vLLM",
}
TRL_DEFAULTS = {"loss_type": "dapo", "beta": 0.0, "temperature": 1.0}  # named even where they are not set
_MOST_REWARDS = 6  # arms whose weights are listed
_MOST_VALUES = 4  # of a setting in which the arms differ


def methods(study: Study, tables: list[Table]) -> dict[Table, str]:
    """Return a paragraph for each table. It names no fact that the study lacks, as an imported one may."""
    spent = costs(study)
    paragraphs = {}
    for table in tables:
        names = Names.of(study.plan.display_names, table)
        own_costs = [cost for cost in spent if cost.block == table.block.label]
        parts = [_training(table), _rewards(table, names), _seeds(table), _evaluation(table, names)]
        parts += [_tests(table, names), _software(table)]
        sentences = [sentence for part in (*parts, _compute(table, own_costs)) for sentence in part]
        smoke = (
            ["This was a smoke test, which shows only that the study runs."] if study.plan.quick_test else []
        )
        paragraphs[table] = " ".join([*smoke, *sentences])
    return paragraphs


def _either(values: Iterable[object]) -> str:
    """Return a setting's value, or all of its values where the arms differ in it."""
    distinct = list(dict.fromkeys(map(_written, (value for value in values if value is not None))))
    if len(distinct) > _MOST_VALUES:
        return f"{', '.join(distinct[:_MOST_VALUES])} or {len(distinct) - _MOST_VALUES} other values"
    return " or ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def _some(counts: Iterable[object], noun: str) -> str:
    """Return `1 step`, `100 steps`, or `40 or 100 steps`."""
    text = _either(counts)
    return f"{text} {noun}" if text == "1" else f"{text} {noun}s"


def _written(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}".replace("e-0", "e-")
    return f"{value:,}" if isinstance(value, int) else str(value)


def _configs(table: Table) -> list[Config]:
    return [setup.config for row in table.rows for setup in row.setups]


def _sections(table: Table, name: str) -> list[Config]:
    return [config[name] for config in _configs(table) if config.get(name)]


def _in_some(having: int, arms: int) -> str:
    return "" if having == arms else " in some arms"


def _training(table: Table) -> Iterator[str]:
    arms, trains = counted(len(table.rows), "arm"), _sections(table, "train")
    controls = sum(bool(row.arm.control) for row in table.rows)
    arms += f", {controls} of them {'a control' if controls == 1 else 'controls'}" if controls else ""
    if not _configs(table):
        yield f"We compared {arms}, from results that were made elsewhere and imported."
        return
    yield f"We {'compared' if len(table.rows) > 1 else 'ran'} {arms}."
    yield from _start_policy(table)
    steps = [results.run.steps for results in table.runs if results.run.steps]
    if not steps:
        yield "Nothing was trained with reinforcement learning."
        return
    if not trains or any(train.get("command") or train.get("trainer") for train in trains):
        # What the user's own trainer does with the settings cannot be seen from here.
        yield f"Each run was trained for {_some(sorted(steps), 'step')}."
        return
    prompts = _some((train.get("prompts_per_step") for train in trains), "prompt")
    group = _either(train.get("num_generations") for train in trains)
    rate = _either(train.get("learning_rate") for train in trains)
    yield (
        f"Each run was trained with GRPO for {_some(sorted(steps), 'step')}, with {prompts} a step, "
        f"{group} completions a prompt, and a learning rate of {rate}."
    )
    rows = _either(setup.train_rows for row in table.rows for setup in row.setups)
    if rows:
        yield f"The training data had {rows} prompts."
    settings = [train.get("trl") or {} for train in trains]
    loss, beta, temperature = (
        _either(own.get(key, default) for own in settings) for key, default in TRL_DEFAULTS.items()
    )
    yield f"We used TRL's loss type {loss}, with {'no KL term' if beta == '0' else f'a KL weight of {beta}'}."
    if not any(setup.has_choices for row in table.rows for setup in row.setups):
        limit = _either(task.get("max_completion_length") for task in _sections(table, "task"))
        length = f", with up to {limit} tokens" if limit else ""
        yield f"Completions were sampled at temperature {temperature}{length}."
    changed = dict.fromkeys(key for own in settings for key in own if key not in TRL_DEFAULTS)
    if changed:
        values = (f"{key} = {_either(own.get(key, 'its default') for own in settings)}" for key in changed)
        yield f"Further settings of TRL's trainer: {listed(values, most=12)}."
    refilling = sum(bool(train.get("refill_groups")) for train in trains)
    if refilling:
        yield f"Groups without reward variance were sampled again{_in_some(refilling, len(trains))}."
    forks = sum(row.is_fork for row in table.rows)
    if forks:
        yield f"{counted(forks, 'arm')} went on from a checkpoint of another."


def _rewards(table: Table, names: Names) -> Iterator[str]:
    """Yield the weights that each arm trained with, if there are few arms and each has one reward."""
    if len(table.rows) > _MOST_REWARDS:
        return
    clauses, is_plain = [], True
    for row in table.rows:
        configs = [setup.config for setup in row.setups]
        steps = max((results.run.steps or 0 for results in row.runs), default=0)
        reward = configs[0].get("reward") if configs else None
        if not (reward and steps) or any(config.get("reward") != reward for config in configs):
            return
        weights = {name: weight for name, weight in reward.get("weights", {}).items() if weight}
        paid = listed((f"{_written(w)} for {names.score(name)}" for name, w in weights.items()), most=12)
        paid = f"a {reward['control']} reward" if reward.get("control") else paid or "none"
        clauses.append(f"{names.arm(row.name)}: {paid}")
        curriculum = CurriculumConfig.model_validate(configs[0].get("curriculum", {}))
        is_steady = all(weights_at(weights, curriculum, step) == weights for step in range(steps))
        is_plain &= is_steady and not any(reward.get(key) for key in ("gates", "caps", "normalize"))
    caveat = "" if is_plain else ", before curricula, gates, caps or normalization"
    yield f"The reward weights were as follows{caveat}. {'; '.join(clauses)}."


def _start_policy(table: Table) -> Iterator[str]:
    models = _sections(table, "model")
    if not models:
        return
    text = f"The start policy was {_either(map(_model, models))}"
    warm = [start for start in _sections(table, "warm_start") if start.get("steps")]
    if warm:
        most = "up to " if any(start.get("max_epochs") or start.get("max_tokens") for start in warm) else ""
        steps = _some((start["steps"] for start in warm), "step")
        text += f", after {most}{steps} of supervised training{_in_some(len(warm), len(models))}"
    yield f"{text}."
    if any(start.get("mistakes") for start in warm):
        shares = _either(f"{start.get('mistakes', 0):.0%}" for start in warm)
        yield f"About {shares} of its demonstrations were wrong on purpose."
    ranks = [model["lora"]["rank"] for model in models if model.get("lora")]
    if ranks and any(results.run.steps for results in table.runs):
        yield f"Training used LoRA of rank {_either(ranks)}{_in_some(len(ranks), len(models))}."


def _model(model: Config) -> str:
    scratch = model.get("scratch")
    if scratch:
        return f"a Llama made from scratch ({counted(scratch['layers'], 'layer')}, width {scratch['width']})"
    details = [
        f"revision {model['revision']}" if model.get("revision") else "",
        f"with the adapter {_without_folders(model['adapter'])}" if model.get("adapter") else "",
        "in 4 bits" if model.get("load_in_4bit") else "",
    ]
    name = _without_folders(str(model.get("name")))
    return f"{name} ({', '.join(filter(None, details))})" if any(details) else name


def _without_folders(name: str) -> str:
    """Return a hub name as it is, and only the end of a path, which may name its owner."""
    return PurePath(name).name if name.startswith(("/", "~", "…", ".")) else name


def _seeds(table: Table) -> Iterator[str]:
    by_arm = [sorted({results.run.seed for results in row.runs}) for row in table.rows]
    if table.rule:
        looks = [count for count in LOOKS if count <= len(table.rule.seeds)]
        yield (
            f"Seeds were added in stages, with a look at the results after {listed(looks, most=7)} seeds. "
            "A comparison stopped when its interval left out 0, when it lay within the margin, when more "
            "seeds could not decide it on these questions, or at the last look. "
            f"The arms had {_some(sorted(map(len, by_arm)), 'seed')}."
        )
    elif all(seeds == by_arm[0] for seeds in by_arm):
        yield f"Each arm had {counted(len(by_arm[0]), 'seed')} ({listed(by_arm[0], most=8)})."
    else:
        yield f"The arms had {_some(sorted(map(len, by_arm)), 'seed')}."
    if not table.rule and _configs(table):
        yield "No sequential stopping rule was used."
    tried = [row.tuning for row in table.rows if row.tuning]
    keys = dict.fromkeys(key for row in table.rows for key in row.arm.tuned)
    if tried:
        yield (
            f"For each arm, {listed(keys)} was chosen among {_either(len(own.scores) for own in tried)} "
            f"settings, on development data and at other seeds ({listed(table.tuning_seeds)})."
        )
    words = {"done": "had no score", "pending": "had not ended", "running": "had not ended"}
    words["cancelled"] = "had been cancelled"
    left_out = Counter(
        words.get(r.state, r.state) for row in table.rows for r in row.runs if r not in row.counted
    )
    if left_out and table.metric.datasets:
        fates = listed(f"{count} {fate}" for fate, count in left_out.items())
        yield f"Of {counted(len(table.runs), 'run')}, {fates}; the results leave these out."


def _evaluation(table: Table, names: Names) -> Iterator[str]:
    metric = table.metric
    cells = [e for row in table.rows for c in row.checkpoints for e in metric.evaluations(c)]
    if not cells:
        return
    sizes = grouped((names.benchmark(e.cell.dataset), e.summary.n) for e in cells)
    benchmarks = [f"{name} ({_some(own, 'question')})" if any(own) else name for name, own in sizes.items()]
    where = (
        f"as the unweighted mean over {listed(benchmarks, most=12)},"
        if len(sizes) > 1
        else f"on {benchmarks[0]}"
    )
    yield (
        f"We measured the metric {names.score(metric.base)} {where} {table.checkpoint_in_words}".rstrip(", ")
        + "."
    )
    shares = [task.get("hold_out") for task in _sections(table, "task")]
    has_files = any(task.get("eval_data") for task in _sections(table, "task")) or any(
        own.get("benchmarks") for own in _sections(table, "eval")
    )
    if shares and all(shares) and not has_files:
        size = _either(f"{share:.0%}" for share in shares)
        yield f"These questions are about {size} of the data, and were held out from training."
    settings = [] if metric.by_harness else _sections(table, "eval")
    if metric.by_harness:
        yield "The scores are those of lm-evaluation-harness."
    elif any(setup.has_choices for row in table.rows for setup in row.setups):
        yield "Answers were ranked by beam search over the task's choices."
    elif any(own.get("temperature") for own in settings):
        samples = _some((own.get("samples") for own in settings), "answer")
        temperature = _either(own.get("temperature") for own in settings)
        yield f"For each question, we sampled {samples} at temperature {temperature}."
    elif settings:
        yield "Decoding was greedy."
    if metric.on_training_data:
        yield "This data was not held out."
    if table.view.select == "best" and not table.view.select_on:
        yield "The checkpoints were picked on the data that scores them."
    if _configs(table) and not table.view.ranks_as_planned:
        yield "The metric, the baseline or the checkpoint was chosen after training."


def _tests(table: Table, names: Names) -> Iterator[str]:
    compared = [row for row in table.rows if row.vs_baseline]
    tested = [row for row in compared if row.vs_baseline and row.vs_baseline.ci]
    if not tested:
        if compared:
            causes = _either(row.vs_baseline.no_verdict for row in compared if row.vs_baseline)
            yield f"No difference was tested ({causes})."
        return
    baseline = table.baseline
    paired = [row for row in tested if table.questions.terms([row.checkpoints], [baseline.checkpoints])]
    untested = [names.arm(row.name) for row in table.rows if row is not baseline and row not in tested]
    which = f"Each arm except {listed(untested)}" if untested else "Each arm"
    text = f"{which} was compared with {names.arm(baseline.name)} by Welch's two-sided t-test over seeds"
    if paired:
        text += f", extended{_in_some(len(paired), len(tested))} to allow for the noise of the questions"
    yield f"{text}."
    if any(len(ours) != len(theirs) for ours, theirs in map(table.compared, tested)):
        yield "Where two arms had different numbers of seeds, the smaller gave the degrees of freedom."
    if table.rule:
        levels = [f"{level:g}" for count, level in LEVELS.items() if count <= len(table.rule.seeds)]
        shared = (
            f", each divided by the {table.rule.comparisons} comparisons"
            if table.rule.comparisons > 1
            else ""
        )
        yield f"The looks had the levels {listed(levels, most=7)}{shared} (Bonferroni)."
    elif len(tested) > 1:
        yield f"The level was {ALPHA:g}, with Holm's correction for {len(tested)} comparisons."
    else:
        yield f"The level was {ALPHA:g}; one comparison needs no correction."
    if table.margin:
        late = " This margin was chosen after training." if table.view.margin and _configs(table) else ""
        margin = table.units.given(table.margin)
        yield f"An arm is called equivalent if its corrected interval lies within ±{margin}.{late}"


def _numerics(table: Table) -> list[Config]:
    """Return the conditions that each run has recorded: of its training, or else of its evaluation."""
    found = []
    for row in table.rows:
        for results, checkpoint in row.counted.items():
            trained = results.provenance.get("numerics")
            found += (
                [trained]
                if trained
                else [e.summary.environment for e in table.metric.evaluations(checkpoint)]
            )
    return found


def _software(table: Table) -> Iterator[str]:
    numerics = _numerics(table)
    recorded = [own["versions"] for own in numerics if isinstance(own.get("versions"), dict)]
    libraries = {"ablate": "ablate"} | _LIBRARIES
    if not any(model.get("lora") or model.get("adapter") for model in _sections(table, "model")):
        del libraries["peft"]
    versions = {name: _either(own.get(key) for own in recorded) for key, name in libraries.items()}
    used = [f"{name} {version}" for name, version in versions.items() if version]
    precision = _either(own.get("precision") for own in numerics)
    if used:
        yield f"The runs used {listed(used)}" + (f", in {precision}." if precision else ".")
    if versions["ablate"] != __version__:
        yield f"The analysis used ablate {__version__}."


def _compute(table: Table, spent: list[Cost]) -> Iterator[str]:
    hardware = _either(own.get("hardware") for own in _numerics(table))
    on = f" on {hardware}" if hardware else ""
    gpu_hours = sum(cost.gpu_hours for cost in spent)
    hours = sum(map(_own_step_seconds, table.runs)) / 3600
    if gpu_hours:
        yield f"Training and evaluation took {rounded(gpu_hours)} GPU-hours{on}, restarts included."
    elif hours:
        amount, unit = (hours, "hours") if hours >= 1 else (hours * 60, "minutes")
        if amount < 1:
            amount, unit = hours * 3600, "seconds"
        took = f"{rounded(amount)} {unit}"
        yield f"The steps of reinforcement learning took {took} in total{on}."
    elif hardware:
        yield f"The hardware was {hardware}."


def _own_step_seconds(results: RunResults) -> float:
    """Return the time of a run's steps. A fork's log begins with its parent's, which are left out."""
    first = results.run.fork.step if results.run.fork else 0
    seconds = seconds_by_step(results)
    return max(seconds.values(), default=0.0) - seconds.get(first, 0.0)
