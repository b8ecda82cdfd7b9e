"""What a table says, in plain sentences."""

from collections.abc import Iterator

from ablate.report.advice import commands
from ablate.report.budget import budget_findings
from ablate.report.contrasts import STILL_OPEN
from ablate.report.health import reward_rose
from ablate.report.results import grouped
from ablate.report.secondary import cost_findings
from ablate.report.table import Advice, Comparison, Row, Table
from ablate.report.units import counted, listed, p_value, percent
from ablate.report.verdicts import beat_control, beat_start, seeds_ahead
from ablate.stats.power import MOST_SEEDS
from ablate.stats.significance import ALPHA, Verdict

MOST_IN_FULL = 4  # comparisons; more are summed up by verdict
MOST_FLAGS = 12
MOST_ALIKE = 3  # runs of an arm with the same flag; of more, the first stands for all
MOST_COMMANDS = 4
NO_HINT_OF_A_GAIN = 0.5  # a p-value

_SUMMED_UP: dict[Verdict, str] = {
    "better": "Better than {}",
    "worse": "Worse than {}",
    "equivalent": "Equivalent to {}, within the margin",
    "inconclusive": "Inconclusive against {} (this does not mean equal)",
}
_NO_VERDICT = {
    STILL_OPEN: "the runs of the next look have not all ended. Run the study's command to continue them",
    "lost runs": "half of an arm's runs, or more, have failed or diverged",
    "one seed": "one run per arm gives no interval. Run at least 3 seeds",
    "zero variance": "no score varies, so there is no interval",
    "no better direction": "it is not known which way is better for this metric",
    "not held out": "this metric was measured on training data. Choose a held-out one with --metric",
    "different scoring": "the baseline was scored by another function",
    "different inputs": "something that the code reads changed while the runs were made",
    "different scales": "the scores seem to be on different scales",
}


def findings(table: Table) -> list[str]:
    """Return what a table shows, as sentences, with the most important first."""
    first = (_start, _empty_rewards, _controls, coverage_findings)
    comparisons = (_verdicts, budget_findings, cost_findings, _extremes, _effects, _interactions)
    runs = (_gains, _spread, _best_checkpoint, _health, _lack_of_margin, going_on)
    return [sentence for part in (*first, *comparisons, *runs) for sentence in part(table)]


def coverage_findings(table: Table) -> Iterator[str]:
    """Say how much was scored, and why nothing is compared if that is so."""
    cells = table.coverage
    if not cells.planned:
        yield "There are no held-out scores, so no arm is ranked: training rewards are on different scales."
        return
    shape = f"{counted(cells.checkpoints, 'checkpoint')} × {counted(cells.datasets, 'benchmark')}"
    missing = f"{len(cells.missing):,}" if cells.missing else "none"
    yield f"{shape}: {cells.scored:,} of {counted(cells.planned, 'cell')} scored, {missing} missing."
    if not table.scored_rows:
        by = f" by step {table.view.horizon}" if table.view.horizon is not None else ""
        other = next((name for row in table.rows for name in row.scores), None)
        hint = f" Try --metric {other}." if other else ""
        if by and not hint:
            hint = " `ablate eval STUDY eval.every=N` scores earlier checkpoints."
        yield f"No finished run has {table.metric.name}{by}, so nothing is compared.{hint}"
    elif not table.baseline.n and len(table.rows) > 1:
        yield f"The baseline, {table.baseline.name}, has no score. Name another with --baseline."


def remedy(advice: Advice) -> str:
    """Return what it would take to settle an inconclusive comparison, such as `12 seeds`."""
    if advice.seeds is None:
        return f"over {MOST_SEEDS:,} seeds"
    return f"{advice.seeds} seeds" + (f" and {advice.questions:,} questions" if advice.questions else "")


def going_on(table: Table) -> dict[str, str]:
    """Return the cheapest commands that would decide a row, by the sentence that gives each."""
    sentences = {}
    for command, rows in list(commands(table).items())[:MOST_COMMANDS]:
        advice = rows[0].vs_baseline and rows[0].vs_baseline.advice
        files = [f"{file} with {size:,}" for file, size in (advice.rows_for if advice else {}).items()]
        first = f"fill {listed(files)} questions that no run has trained on, and then " if files else ""
        sentences[f"To decide {listed(row.name for row in rows)}, {first}run: {command}"] = command
    return sentences


def _lack_of_margin(table: Table) -> Iterator[str]:
    if not table.margin and any(
        r.vs_baseline and r.vs_baseline.verdict == "inconclusive" for r in table.rows
    ):
        stages = (
            " With decide.margin=GAP, the study adds seeds until each arm is decided."
            if table.baseline.setups and not table.rule
            else ""
        )
        yield f"To test for equivalence, name the smallest gap that matters with --margin GAP.{stages}"


def _start(table: Table) -> Iterator[str]:
    """Say so if training has not helped, since then it matters little which arm is ahead."""
    rows = [row for row in table.scored_rows if not row.arm.control]
    harm = list(harm_findings(table))
    yield from harm
    if (
        table.metric.direction
        and beat_start(table, rows) == []
        and not any(s.startswith("Every") for s in harm)
    ):
        strictly = ", allowing for the number of arms" if len(rows) > 1 else ""
        yield f"No arm is shown to beat the start policy on {table.metric.name}{strictly}."


def _empty_rewards(table: Table) -> Iterator[str]:
    """Name the arms that learned their reward and gained nothing. No run's score need fall for that."""
    names = []
    for row in table.scored_rows if table.metric.direction else ():
        gain = row.vs_start
        if gain is None or row.arm.control:
            continue
        is_flat = table.metric.sign * gain.delta <= 0 or (gain.p or 0) > NO_HINT_OF_A_GAIN
        if is_flat and reward_rose((results, 0, end.step) for results, end in row.counted.items()):
            names.append(row.name)
    if names:
        yield (
            f"The training reward of {listed(names)} rose, but {table.metric.name} did not improve. "
            "The reward may be gamed: read the completions with `ablate show STUDY --best`."
        )


def _controls(table: Table) -> Iterator[str]:
    rows = [row for row in table.scored_rows if not row.arm.control]
    controls = [row for row in table.scored_rows if row.arm.control]
    for control in controls if rows else ():
        winners = beat_control(table, rows, control)
        if winners == []:
            yield (
                f"No arm is shown to beat the control {control.name}, so the gains may not come from the "
                "reward."
            )
        elif winners:
            rest = [row.name for row in rows if row not in winners]
            who = f"{listed(row.name for row in winners)} beat" if rest else "Every arm beats"
            but = f". That is not shown for {listed(rest)}" if rest else ""
            yield f"{who} the control {control.name}{but}."
        if control.vs_start and beat_start(table, [control]):
            gain = table.units.worded(control.vs_start.delta)
            yield f"The control {control.name} itself beats the start policy ({gain})."


def harm_findings(table: Table) -> Iterator[str]:
    """Say which arms end worse than the start policy. An arm that is "better" may only have lost less."""
    metric, units = table.metric, table.units
    rows = [row for row in table.scored_rows if not row.arm.control]
    changes = {row: row.vs_start.delta for row in rows if row.vs_start}
    losses = [row for row, change in changes.items() if metric.sign * change < 0]
    better = [row for row in losses if row.vs_baseline and row.vs_baseline.verdict == "better"]
    every = len(losses) == len(rows)
    if metric.direction is None or not losses or not (every or better):
        return
    side = "below" if metric.sign > 0 else "above"
    worse = "" if metric.sign > 0 else ", where lower is better"
    gaps = listed(f"{row.name} ({units.worded(changes[row])})" for row in (rows if every else better))
    opening = "Every arm ends" if every else "Although better than the baseline, some arms end"
    meaning = ' So "better" only means a smaller loss.' if every and better else ""
    if not better and all(row.vs_start and (row.vs_start.p or 0) >= ALPHA for row in losses):
        meaning = " That may be noise."
    yield f"{opening} {side} the start policy on {metric.name}{worse}: {gaps}.{meaning}"


def _verdicts(table: Table) -> Iterator[str]:
    compared = [(row, row.vs_baseline) for row in table.rows if row.vs_baseline]
    if len(compared) <= MOST_IN_FULL:
        yield from (_verdict(table, row, c) for row, c in compared if not table.obstacle(row, table.baseline))
    else:
        gaps = grouped((c.verdict, f"{row.name} ({table.units.worded(c.delta)})") for row, c in compared)
        for verdict, opening in _SUMMED_UP.items():
            if verdict in gaps:
                yield f"{opening.format(table.baseline.name)}: {listed(gaps[verdict], most=12)}."
    reasons = [(c.no_verdict, row.name) for row, c in compared]
    reasons += [("lost runs", row.name) for row in table.rows if table.has_only_lost_runs(row)]
    for reason, names in grouped(reasons).items():
        yield f"No verdict for {listed(names)}: {_NO_VERDICT[reason]}."


def _verdict(table: Table, row: Row, comparison: Comparison) -> str:
    units, baseline = table.units, table.baseline.name
    gap = units.worded(comparison.delta)
    if comparison.relative is not None:
        gap += f" ({percent(comparison.relative)})"
    if comparison.verdict is None:
        return f"{row.name} is {gap} against {baseline} on {table.metric.name}."
    evidence = f"{gap}, 95% CI {units.interval(comparison.ci)}"
    if comparison.p_holm is not None:
        evidence += f", Holm p {p_value(comparison.p_holm)}"
    if comparison.seeds_shared and comparison.delta:
        ahead = table.metric.sign * comparison.delta > 0
        side = "higher" if comparison.delta > 0 else "lower"
        seeds = comparison.seeds_won if ahead else comparison.seeds_lost
        evidence += f", {side} at {seeds} of {counted(comparison.seeds_shared, 'seed')}"
    if comparison.verdict == "equivalent" and table.margin:
        return f"{row.name} is equivalent to {baseline}, within {units.given(table.margin)}: {evidence}."
    if comparison.verdict != "inconclusive":
        return f"{row.name} is {comparison.verdict} than {baseline}: {evidence}."
    advice, needs = comparison.advice, ""
    if table.margin and comparison.ci and max(map(abs, comparison.ci)) <= table.margin:
        needs = " That is within the margin, but not once it is widened for the number of arms."
    if advice:
        gap = units.given(advice.gap) if table.margin else units.worded(advice.gap, signed=False)
        needs += f" A gap of {gap} needs {remedy(advice)}."
    return f"{row.name} against {baseline} is inconclusive: {evidence}.{needs}"


def _extremes(table: Table) -> Iterator[str]:
    rows = table.scored_rows
    if len(rows) < 3 or table.metric.direction is None:
        return
    best = table.best(table.metric)
    if best:
        score = table.units.score(table.score(best[0]).mean)
        verb = "has" if len(best) == 1 else "share"
        yield f"{listed(row.name for row in best)} {verb} the best mean {table.metric.name}, {score}."
    seeds = set(rows[0].steps)
    if len(seeds) < 2 or any(set(row.steps) != seeds for row in rows):
        return
    ranked = sorted(rows, key=lambda row: table.score(row).mean)
    for row, place, sign in ((ranked[-1], "highest", 1), (ranked[0], "lowest", -1)):
        wins = sign == table.metric.sign
        pairs = [(row, other) if wins else (other, row) for other in rows if other is not row]
        # The means may hide it: an arm can be last at every seed, by margins too unequal for a verdict.
        if all(seeds <= set(seeds_ahead(table, *pair)) for pair in pairs):
            undecided = row.vs_baseline and row.vs_baseline.verdict == "inconclusive"
            yet = ", yet inconclusive" if undecided else ""
            yield f"{row.name} is {place} at {len(seeds)} of {len(seeds)} seeds{yet}."


def _effects(table: Table) -> Iterator[str]:
    units = table.units
    for effect in table.effects:
        if effect.verdict in ("better", "worse", "equivalent"):
            others = listed(key for key in table.keys if key != effect.key)
            gap = f"{units.worded(effect.delta)}, 95% CI {units.interval(effect.ci)}"
            link = "to" if effect.verdict == "equivalent" else "than"
            claim = f"{effect.key}={effect.value} is {effect.verdict} {link} {effect.reference}"
            yield f"Averaged over {others}, {claim}: {gap}."


def _interactions(table: Table) -> Iterator[str]:
    units = table.units
    for found in table.interactions:
        if found.verdict == "interact":
            gap = f"{units.worded(found.delta)}, 95% CI {units.interval(found.ci)}"
            yield (
                f"{listed(found.settings)} interact: their joint effect differs from the sum of their "
                f"separate effects by {gap}."
            )


def _gains(table: Table) -> Iterator[str]:
    units = table.units
    gains = sorted(((row.vs_start, row.name) for row in table.rows if row.vs_start), key=lambda g: g[0].delta)
    if not gains:
        return
    ends = [gains[0], gains[-1]] if len(gains) > 1 else gains
    parts = []
    for gain, name in ends:
        interval = f"95% CI {units.interval(gain.ci)}" if gain.ci else "no interval"
        parts.append(f"{units.worded(gain.delta)} ({name}, {interval})")
    span = f"between {parts[0]} and {parts[1]}" if len(parts) > 1 else parts[0]
    caveat = ""
    if any(gain.covers == ["questions"] for gain, _ in gains):
        caveat = " With one seed, an interval covers the noise of the questions only."
    elif not any(gain.ci for gain, _ in gains):
        caveat = " An interval needs several seeds, or a score for each question, and these must vary."
    yield f"Change in {table.metric.name} from the start policy: {span}.{caveat}"


def _spread(table: Table) -> Iterator[str]:
    spreads = sorted((table.score(row).spread, row.name) for row in table.rows if row.n > 1)
    ends = dict.fromkeys(spreads[:1] + spreads[-1:])
    if spreads and spreads[-1][0]:
        parts = [f"{table.units.worded(spread, signed=False)} for {name}" for spread, name in ends]
        span = f"from {parts[0]} to {parts[1]}" if len(parts) > 1 else parts[0]
        yield f"The gap between the best and the worst seed is {span}."


def _best_checkpoint(table: Table) -> Iterator[str]:
    """Name the best single checkpoint, if the table leaves it out for its larger budget."""
    metric, horizon = table.metric, table.selection.horizon
    finished = {r: metric.curve(r.checkpoints) for r in table.runs if r.state == "done"}
    curves = {results: curve for results, curve in finished.items() if curve}
    if horizon is None or not curves or metric.direction is None:
        return
    longest = max(map(max, curves.values()))
    if longest > horizon:
        beyond = sum(max(curve) > horizon for curve in curves.values())
        yield f"{beyond} of {counted(len(curves), 'run')} went on past step {horizon}, as far as {longest}."
    points = ((score, step, r) for r, curve in curves.items() for step, score in curve.items())
    score, step, results = max(points, key=lambda point: (metric.sign * point[0], -point[1]))
    shorter = sum(max(curve) < step for curve in curves.values())
    if step > horizon and shorter:
        where = f"{score:.4g}, {results.run.arm} seed {results.run.seed}, step {step}"
        rivals = f"{shorter} of {len(curves)} runs"
        yield f"The best single checkpoint ({where}) had a larger budget than {rivals}."


def _health(table: Table) -> Iterator[str]:
    flags = [(row, r.run, flag) for row in table.rows for r in row.runs for flag in table.flags[r]]
    sentences = []
    for code, alike in grouped((flag.code, (row, run, flag)) for row, run, flag in flags).items():
        if len(table.rows) > 1 and len({run.path for _, run, _ in alike}) == len(table.runs) > MOST_ALIKE:
            row, run, flag = alike[0]
            example = f"{row.name} seed {run.seed} {flag.message}"
            sentences.append(f"All {len(table.runs)} runs have the flag {code}. For example, {example}.")
            flags = [found for found in flags if found[2].code != code]
    for (row, code), of_arm in grouped(((row, flag.code), (run, flag)) for row, run, flag in flags).items():
        more = f", and {len(of_arm) - 1} more of its seeds have that flag" if len(of_arm) > MOST_ALIKE else ""
        for run, flag in of_arm[:1] if more else of_arm:
            seed = f" seed {run.seed}" if len(row.runs) > 1 else ""
            sentences.append(f"{row.name}{seed} {flag.message} ({code}){more}.")
    yield from sentences[:MOST_FLAGS]
    if len(sentences) > MOST_FLAGS:
        yield "The run health table has more flags."
