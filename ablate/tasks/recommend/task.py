"""The `Recommend` task. Its answer is a semantic ID (SID), and nothing else."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from statistics import fmean
from typing import Any

from ablate.rewards.weights import Scores
from ablate.spec.errors import UserError
from ablate.spec.reader import Row
from ablate.tasks import Choices, Episode, Prompt, Shortcut, Task, Turn
from ablate.tasks.data import find_row
from ablate.tasks.data_cache import once
from ablate.tasks.episode import Demonstration
from ablate.tasks.recommend.catalogue import read_catalogue
from ablate.tasks.recommend.config import PLACEHOLDER, RecommendConfig
from ablate.tasks.recommend.data import HISTORY, TARGET, Shop, checked_row, predicted_ranking, stated_target
from ablate.tasks.recommend.scoring import CUTOFFS, level_tables, ranking_metrics, rewards

REQUEST = f"A user chose these items, oldest first: {PLACEHOLDER}\nWhich item will they choose next?"
_LEADING_CUTOFF = 10


class Recommend(Task):
    Config = RecommendConfig
    config: RecommendConfig

    columns = (HISTORY, TARGET, "history_item_id", "item_id", "predict")
    components = ("rule", "ndcg_rule")
    success = "rule"

    def __init__(self, config: RecommendConfig) -> None:
        super().__init__(config)
        self._shop = Shop(config.category, config.items) if config.generated else None
        files = config.index, config.info
        self.catalogue = (
            self._shop.catalogue if self._shop else once(("catalogue", files), lambda: read_catalogue(*files))
        )
        self.new_tokens = self.catalogue.tokens
        answers = [sid + config.suffix for sid in self.catalogue.sids]
        self.choices = Choices(answers, config.eval_beams, config.sample_beams)
        self._cutoffs = [k for k in CUTOFFS if k <= config.eval_beams]
        leading = max(k for k in self._cutoffs if k <= _LEADING_CUTOFF)
        names = [f"{kind}@{k}" for kind in ("hr", "ndcg") for k in self._cutoffs]
        self.metrics = dict.fromkeys([f"ndcg@{leading}", *names], "higher")

    def generate_rows(self, split: str) -> list[Row] | None:
        shop, config = self._shop, self.config
        if shop is None:
            return None
        own, size = (split, config.train_size) if split == "train" else (config.held_out, config.eval_size)
        return once(("shop", config.category, config.items, own, size), lambda: shop.rows(own, size))

    @classmethod
    def _dev_split(cls, config: RecommendConfig) -> str | None:
        return "valid" if config.generated else None

    def _check_settings(self) -> tuple[Any, ...]:
        config = self.config
        return config.generated, config.category, config.items, config.index, config.info

    def check_row(self, row: Row) -> Row:
        return checked_row(row, self.catalogue)

    def sameness(self, row: Row) -> Any:
        """Return user, history and target. Other users with the same short history are no leak."""
        return [row.get("user_id"), row[HISTORY], row[TARGET]]

    def demonstrations(self, rows: Sequence[Row], mistakes: float, rng: Random) -> Iterable[Demonstration]:
        """Yield each row's target. A mistake is another user's item, which favours what is popular."""
        for row in rows:
            shown = rng.choice(rows) if rng.random() < mistakes else row
            yield row, [shown[TARGET] + self.config.suffix]

    def prompt(self, row: Row) -> Prompt:
        """Return the history in `task.template`, or in a request, or else as the SIDs alone."""
        config = self.config
        template, instructions, separator = config.template, config.instructions, config.separator
        if separator is None:
            separator = ", " if instructions or template else ""
        items = separator.join(row[HISTORY])
        if template:
            return template.replace(PLACEHOLDER, items)
        return [{"role": "user", "content": REQUEST.replace(PLACEHOLDER, items) if instructions else items}]

    def score(self, episode: Episode) -> Scores:
        return self.score_group([episode])[0]

    def score_group(self, episodes: Sequence[Episode]) -> list[Scores]:
        """Score a training group as one ranking, in its order. An evaluation's episode brings its own."""
        target, first = episodes[0].row[TARGET], episodes[0]
        if len(episodes) == 1 and first.ranking:
            ranking, places = self._sids(first.ranking), [first.sample]
        else:
            ranking, places = self._sids(episode.text for episode in episodes), list(range(len(episodes)))
        # A training group says nothing about the ranks below its last beam.
        known = [k for k in self._cutoffs if len(episodes) == 1 or k <= len(episodes)]
        metrics = dict.fromkeys(self.metrics) | ranking_metrics(ranking, target, known)
        return [{**rewards(ranking, place, target), **metrics} for place in places]

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        popular, suffix = _by_popularity(rows)[0], self.config.suffix
        return {
            "the most popular item": lambda row: [popular + suffix],
            "the last item again": lambda row: [row[HISTORY][-1] + suffix],
        }

    def references(self, rows: Sequence[Row]) -> dict[str, Scores]:
        if not (self._shop or self.config.data):
            return {}
        ranking = _by_popularity(self.rows(self.config.data, "train"))[: self.config.eval_beams]
        scores = [ranking_metrics(ranking, row[TARGET], self._cutoffs) for row in rows]
        return {"most popular": {name: fmean(score[name] for score in scores) for name in self.metrics}}

    def tables(self, traces: Iterator[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        return level_tables(((trace["ranking"], trace[TARGET]) for trace in traces), self._cutoffs)

    def eval_settings(self) -> dict[str, Any]:
        return {"beams": self.config.eval_beams}

    def trace(self, episode: Episode) -> dict[str, Any]:
        target, ranking = episode.row[TARGET], self._sids(episode.ranking)
        rank = ranking.index(target) + 1 if target in ranking else None
        title = {"item_title": self.catalogue.titles[target]} if target in self.catalogue.titles else {}
        return {TARGET: target, **title, "rank": rank, "ranking": ranking}

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        """Return the episode of a trace, or of a row with a ranking and its target, as MiniOneRec saves."""
        ranking, target = predicted_ranking(trace) or [""], stated_target(trace)
        if target is None and self._shop:
            raise UserError(f"no column {TARGET}; add the target, or give the rows as task.eval_data=FILE")
        known = rows.get(str(trace["id"]), {}) if target else find_row(trace, "id", rows)
        # The row brings its other columns to the user's components, if it is the one that was predicted.
        row = trace | ({TARGET: target} if target not in (None, known.get(TARGET)) else known)
        place = trace.get("sample", 0) if "turns" in trace else 0
        if not (isinstance(place, int) and 0 <= place < len(ranking)):
            raise UserError(f"sample={place} is not a position in a ranking of {len(ranking)}; count from 0")
        turns = [Turn(ranking[place] + self.config.suffix)]
        return Episode(row, trace.get("prompt") or "", place, turns, ranking=ranking)

    def _sids(self, texts: Iterable[str]) -> list[str]:
        return [text.removesuffix(self.config.suffix) for text in texts]


def _by_popularity(rows: Sequence[Row]) -> list[str]:
    return [sid for sid, _ in Counter(row[TARGET] for row in rows).most_common()]
