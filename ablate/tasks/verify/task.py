"""The `Verify` task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from random import Random
from statistics import fmean
from typing import Any

from ablate.rewards.weights import Scores
from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.plan import Stage, Trait
from ablate.spec.reader import Row
from ablate.spec.schema import validate
from ablate.store.root import Store
from ablate.tasks import Chart, Episode, Prompt, Reply, Shortcut, Task
from ablate.tasks.data import NO_HELD_OUT_PART, count_system_messages, find_row, one_side
from ablate.tasks.data_cache import once
from ablate.tasks.episode import OUT_OF_TOKENS, OUT_OF_TURNS, Demonstration, Message, StoredTrace
from ablate.tasks.verify import data, demonstrations, protocol, scoring
from ablate.tasks.verify.answers import needs_strict_rules, same_answer
from ablate.tasks.verify.config import VerifyConfig, Weights
from ablate.tasks.verify.data import checked_row, position_warnings, question_of
from ablate.tasks.verify.judge import Case, Judge
from ablate.tasks.verify.protocol import CONTEXT, EXPLORE, NO_CALL, SUBMIT, SYSTEM_PROMPTS, TOOLS, Call
from ablate.tasks.verify.scoring import FIRST, MAJORITY, ORACLE, Attempt, baselines, winner

_SCRIPTED = "scripted prompt"  # a demonstration's row holds its own here


class Verify(Task):
    Config = VerifyConfig
    config: VerifyConfig

    columns = ("question", "prompt", "ground_truth", "cached_candidates", "reward_model", "extra_info")
    components = ("correct", "per_explore", "per_usd", "row_per_explore", "row_per_usd")
    metrics = {
        "accuracy": "higher",
        "explores": None,
        "cost": None,
        "cost_usd": None,
        "accuracy_disagree": "higher",
        "follows_first": None,
        "follows_vote": None,
        "submit_rate": "higher",
        "no_call_rate": "lower",
        "context_rate": "lower",
    }
    ends_when_cut = False  # a call counts, whatever the model runs on to write after it
    words = demonstrations.WORDS

    def __init__(self, config: VerifyConfig) -> None:
        super().__init__(config)
        if config.stated and not config.stated_weights:
            raise UserError(
                "task.stated needs the prices; set task.stated_weights to the same values as reward.weights"
            )
        self._plain = config.protocol == "text"
        self.tools, self.observation_role = ((), "user") if self._plain else (TOOLS, "tool")
        self._judge: Judge | None = None

    # Data

    def generate_rows(self, split: str) -> list[Row]:
        if self.config.data:
            return self._split(self.config.data, held_out=True) if self.config.hold_out else []
        problems = data.generate_problems(split if split == "train" else self.config.held_out)
        return [self._arranged(problem) for problem in problems]

    def iter_rows(self, source: str | None, split: str) -> Iterator[Row]:
        if source and split == "train" and self.config.hold_out:
            return iter(self._split(source, held_out=False))
        return super().iter_rows(source, split)

    @classmethod
    def _dev_split(cls, config: VerifyConfig) -> str | None:
        return None if config.data else "dev"

    def _check_settings(self) -> tuple[Any, ...]:
        config = self.config
        return config.shuffle, config.shuffle_seed, config.max_explores, self._decides_price

    def check_row(self, row: Row) -> Row:
        return self._arranged(checked_row(row))

    def check_split(self, rows: Sequence[Row], source: str | None, split: str) -> None:
        if not rows:
            raise UserError(NO_HELD_OUT_PART)

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        if not self.config.shuffle:
            yield from position_warnings(rows)
        system = self.config.system_prompt
        used = 1 if system is None else 0
        lost = sum(count_system_messages(row.get("prompt") or []) > used for row in rows)
        if lost:
            yield (
                f"only the first of several system messages is used in {lost:,} of the rows; join them"
                if system is None
                else f"task.system_prompt replaces the system message in {lost:,} of the rows; unset the key"
            )
        replaced = sum(map(self._replaces_prompt, rows))
        if replaced:
            yield (
                f"the prompts of {replaced} rows state their own price, but the config sets the price or "
                "whether it is stated, so these prompts are rebuilt from `question` and task.system_prompt"
            )

    def demonstrations(self, rows: Sequence[Row], mistakes: float, rng: Random) -> Iterator[Demonstration]:
        write = demonstrations.from_grades if self.config.data else demonstrations.checking
        shown = rows if self.config.data else map(self._arranged, demonstrations.fresh_problems(rows, rng))
        for row in shown:
            per_explore = rng.choice(demonstrations.PRICES)
            price = protocol.price_statement(1, per_explore, 0) if rng.random() < 0.5 else ""
            prompt = self._messages(rng.choice(list(SYSTEM_PROMPTS)), self._asked(row), price)
            yield row | {_SCRIPTED: prompt}, write(row, self._plain, mistakes, rng)

    def _arranged(self, row: Row) -> Row:
        """Return the row with `candidates`: those that explores can reach, in their order."""
        config, candidates = self.config, list(row["cached_candidates"])
        if config.shuffle:
            Random(derive_seed("candidates", config.shuffle_seed, question_of(row))).shuffle(candidates)
        return row | {"candidates": candidates[: config.max_explores or row.get("max_explores")]}

    def _split(self, source: str, held_out: bool) -> list[Row]:
        rows = list(super().iter_rows(source, "test" if held_out else "train"))
        return one_side(rows, question_of, self.config.hold_out, source, held_out)

    # Protocol

    def prepare(self, store: Store, split: str, report: Callable[[str], None]) -> None:
        if self.config.judge.model:
            self._judge = Judge(self.config.judge, store)

    def prompt(self, row: Row) -> Prompt:
        if _SCRIPTED in row:
            return list(row[_SCRIPTED])
        weights, cost = self.config.stated_weights, scoring.own_cost(row)
        stated = cost["stated"] if self.config.stated is None else self.config.stated
        price = (
            protocol.price_statement(weights.correct, *scoring.prices(row, weights))
            if weights and stated
            else ""
        )
        messages, system = row.get("prompt"), self.config.system_prompt
        if self._replaces_prompt(row):
            messages = None
        elif _states_price(row) and system is None:
            shown = any(f"{cost['per_explore']:g}" in message["content"] for message in row["prompt"])
            price = "" if shown else price
        return self._messages(system, messages or self._asked(row), price)

    def max_turns(self, row: Row) -> int:
        return len(row["candidates"]) + self.config.max_turns

    def step(self, episode: Episode) -> Reply:
        call, candidates = self._call(episode.text), episode.row["candidates"]
        if call != EXPLORE:
            return Reply(ending=SUBMIT if call else NO_CALL)
        explores = len(episode.turns)  # any other turn would have ended the episode
        if explores > len(candidates):
            return Reply(protocol.NONE_LEFT)
        return Reply(protocol.revelation(candidates[explores - 1], left=len(candidates) - explores))

    def step_batch(self, episodes: Sequence[Episode]) -> list[Reply]:
        if self._judge:  # all at once; scoring then finds the verdicts, one group at a time
            self._right(episodes)
        return super().step_batch(episodes)

    def _replaces_prompt(self, row: Row) -> bool:
        """Return whether a row's own prompt is written anew, since the price in it cannot be changed.

        That holds also for a price that happens to agree, or its arm would differ in more than the price.
        """
        return _states_price(row) and self._decides_price

    @property
    def _decides_price(self) -> bool:
        return self.config.stated is not None or self.config.stated_weights != Weights()

    def _asked(self, row: Row) -> list[Message]:
        if not row["question"]:
            raise UserError(f"row {row['id']} needs `question`, since its prompt cannot be used as it is")
        return [{"role": "user", "content": row["question"]}]

    def _messages(self, system: str | None, messages: list[Message], price: str) -> list[Message]:
        """Return the prompt. `system` is a name or a text; None keeps the one that `messages` may have."""
        own = next((message["content"] for message in messages if message["role"] == "system"), None)
        text = (own or SYSTEM_PROMPTS["plain"]) if system is None else SYSTEM_PROMPTS.get(system, system)
        text = (text + price + (f"\n\n{TOOLS.text}" if self._plain else "")).strip()
        rest = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": text}, *rest] if text else rest

    def _call(self, text: str) -> Call | None:
        return protocol.first_call(text, self.config.template_opens_think)

    # Scoring

    def score(self, episode: Episode) -> Scores:
        (right,) = self._right([episode])
        return scoring.score_attempt(self._attempt(episode), episode.row, right, self.config.charged_weights)

    def _scoring_traits(self, rows: Sequence[Row], stages: list[Stage]) -> list[Trait]:
        cases = [(row["ground_truth"], [c["answer"] for c in row["candidates"]]) for row in rows]
        if not once(("strict answers", cases), lambda: any(needs_strict_rules(*case) for case in cases)):
            return []
        reason = "units, dates, names and tiny numbers in answers are compared strictly"
        return [Trait(name=f"strict_answers_to_{stages[0]}", stages=stages, reason=reason)]

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        commonest = winner([row["ground_truth"] for row in rows]) or ""

        def after(explores: int, answer: str) -> list[str]:
            return [protocol.write_call(call, self._plain) for call in [*[EXPLORE] * explores, Call(answer)]]

        def answers(row: Row) -> list[str]:
            return ["" if c["timed_out"] else c["answer"] for c in row["candidates"]]

        def vote(row: Row) -> str:
            return winner([answer for answer in answers(row) if answer]) or ""

        return {
            **super().shortcuts(rows),
            "submit without looking": lambda row: after(0, commonest),
            "submit the first candidate": lambda row: after(1, answers(row)[0]),
            "submit the vote": lambda row: after(len(answers(row)), vote(row)),
            "submit every answer": lambda row: after(len(answers(row)), " or ".join(answers(row))),
        }

    def trace(self, episode: Episode) -> dict[str, Any]:
        attempt, row = self._attempt(episode), episode.row
        return {
            "ending": attempt.ending,
            "answer": attempt.answer,
            "ground_truth": row["ground_truth"],
            "candidates": len(row["candidates"]),
        }

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        """Return the episode of a trace, played again. It may have been made under any prompt or price."""
        if "turns" not in trace:
            return super().episode_from(trace, rows)
        stored, row = validate(StoredTrace, trace), find_row(trace, "id", rows)
        episode = self.replay(row, (turn.text for turn in stored.turns))
        pairs = zip(stored.turns, episode.turns, strict=False)
        if any(then.observation not in (None, now.observation) for then, now in pairs):
            raise UserError(
                f"row {row['id']} has different candidates from those in this trace; check task.eval_data, "
                "task.shuffle and task.max_explores"
            )
        episode.ending = stored.ending or episode.ending or CONTEXT
        return episode

    def _attempt(self, episode: Episode) -> Attempt:
        last = self._call(episode.text)
        explores = episode.turns if last == EXPLORE else episode.turns[:-1]
        revealed = episode.row["candidates"][: len(explores)]
        if last and last.answer is not None:
            return Attempt(revealed, last.answer, SUBMIT)
        cut = episode.truncated or episode.ending in (CONTEXT, OUT_OF_TOKENS, OUT_OF_TURNS)
        return Attempt(revealed, None, CONTEXT if cut or last else NO_CALL)

    def _right(self, episodes: Sequence[Episode]) -> list[bool]:
        """Return whether each episode's answer is right. The judge hears only those that the rules reject."""
        pairs = [(self._attempt(episode).answer or "", episode.row) for episode in episodes]
        right = [bool(answer) and same_answer(answer, row["ground_truth"]) for answer, row in pairs]
        if not self.config.judge.model:
            return right
        self._judge = self._judge or Judge(self.config.judge, None)
        cases = {
            index: Case(question_of(row), row["ground_truth"], answer)
            for index, (answer, row) in enumerate(pairs)
            if answer and not right[index]
        }
        verdicts = dict(zip(cases, self._judge.verdicts(cases.values()), strict=True))
        return [verdicts.get(index, ruled) for index, ruled in enumerate(right)]

    # The report

    def references(self, rows: Sequence[Row]) -> dict[str, Scores]:
        whole = baselines(rows)[-1]
        return {
            name: {"accuracy": whole[name], "explores": 1.0 if name == FIRST else whole["explores"]}
            for name in scoring.NAMES
        }

    def charts(self, traces: Iterator[dict[str, Any]], rows: Sequence[Row]) -> dict[str, Chart]:
        played = Counter((trace["metrics"]["explores"], trace["metrics"]["accuracy"]) for trace in traces)
        by_n = baselines(rows)
        lines = {name: [(line["explores"], line[name]) for line in by_n] for name in (ORACLE, MAJORITY)}
        chart = Chart(
            title="Accuracy against explores. The baselines read the first n candidates",
            x="explores an episode",
            y="accuracy",
            points=[(fmean(n for n, _ in played.elements()), fmean(right for _, right in played.elements()))],
            references=lines | {FIRST: [(1, by_n[0][FIRST])]},
        )
        return {"accuracy_by_explores": chart}

    def tables(self, traces: Iterator[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        groups: dict[int, Counter[float]] = defaultdict(Counter)
        most = 0
        for trace in traces:
            groups[int(trace["metrics"]["explores"])][trace["metrics"]["accuracy"]] += 1
            most = max(most, trace["candidates"])
        total = sum(group.total() for group in groups.values())
        rows = [
            {
                "explores": n,
                "share": groups[n].total() / total,
                "accuracy": fmean(groups[n].elements()) if groups[n] else None,
            }
            for n in range(most + 1)  # also the counts that no episode has, or seeds' shares would not add up
        ]
        return {"By number of explores": rows}

    def eval_settings(self) -> dict[str, Any]:
        return {"judge": self.config.judge.model or "none"}


def _states_price(row: Row) -> bool:
    return bool(row.get("prompt") and row["cost"] and row["cost"]["stated"])
