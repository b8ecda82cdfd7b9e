"""The `SearchQA` task: a model answers questions by searching."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from ablate.retrieval.config import Passage, Report, Retriever
from ablate.retrieval.corpus import read_corpus
from ablate.rewards.weights import Scores
from ablate.spec.errors import UserError
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_text, with_plain_names
from ablate.spec.schema import validate
from ablate.store.root import Store
from ablate.tasks import Episode, Prompt, Reply, Shortcut, Task
from ablate.tasks.episode import Demonstration, StoredTrace
from ablate.tasks.search_qa import data, demonstrations
from ablate.tasks.search_qa.config import SearchQAConfig
from ablate.tasks.search_qa.data import ANSWER_COLUMNS, checked_row, golden_answers
from ablate.tasks.search_qa.demonstrations import SCRIPTED
from ablate.tasks.search_qa.protocol import ANSWERED, PROTOCOLS, final_answer, split_response
from ablate.tasks.search_qa.scoring import Attempt, Search, score_attempt

MOST_LISTED = 50
_TOKENS_OF_TAGS, _TOKENS_PER_WORD = 12, 2
_PASSAGES_CHECKED_EARLY = 1000


class SearchQA(Task):
    Config = SearchQAConfig
    config: SearchQAConfig

    columns = ("question", "prompt", "pred", *ANSWER_COLUMNS)
    components = ("token_f1", "f1_format", "em", "shaped", "format")
    metrics = {
        "em": "higher",
        "f1": "higher",
        "acc": "higher",
        "em_lower": "higher",
        "searches": None,
        "format_rate": "higher",
    }
    ends_when_cut = False
    words = demonstrations.WORDS

    def __init__(self, config: SearchQAConfig) -> None:
        super().__init__(config)
        self._protocol = protocol = PROTOCOLS[config.protocol]
        self.stop, self.observation_role, self.tools = protocol.stop, protocol.role, protocol.tools
        self._retriever: Retriever | None = None
        self._top_k = config.retriever.top_k

    def generate_rows(self, split: str) -> list[Row]:
        return data.generate_questions(split if split == "train" else self.config.held_out)

    @classmethod
    def _dev_split(cls, config: SearchQAConfig) -> str | None:
        retriever = config.retriever_for("test")  # the generated questions are about no corpus of the user's
        return None if retriever.corpus and retriever.kind != "remote" else "dev"

    def _check_settings(self) -> tuple[Any, ...]:
        return ()

    def check_row(self, row: Row) -> Row:
        return checked_row(row)

    def check_split(self, rows: Sequence[Row], source: str | None, split: str) -> None:
        retriever = self.config.retriever_for(split)
        if split == "train":
            bare = next((row for row in rows if not row["golden_answers"]), None)
            if bare:
                raise UserError(f"{source}: row {bare['id']} has no golden_answers, and training needs them")
        if retriever.kind == "remote":
            return
        if retriever.corpus and source is None:
            fix = "task.data=FILE" if split == "train" else "task.eval_data=FILE or task.benchmarks=all"
            raise UserError(f"the built-in questions are not about task.retriever.corpus; set {fix}")
        if retriever.corpus:
            list(islice(read_corpus(Path(retriever.corpus)), _PASSAGES_CHECKED_EARLY))
        elif source:
            raise UserError(
                f"the built-in corpus of invented facts cannot answer {source}; "
                "set task.retriever.corpus=FILE, or task.retriever.url"
            )

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        bare = sum(not row["golden_answers"] for row in rows)
        if bare:
            yield (
                f"{bare} of {len(rows)} questions have no golden_answers, "
                "so they get a prediction in test.json and no score"
            )

    def demonstrations(self, rows: Sequence[Row], mistakes: float, rng: Random) -> Iterable[Demonstration]:
        write = demonstrations.from_answers if self.config.data else demonstrations.invented
        return write(rows, self._protocol, mistakes, rng)

    def prepare(self, store: Store, split: str, report: Report) -> None:
        from ablate.retrieval.factory import open_retriever

        settings = self.config.retriever_for(split)
        self._retriever, self._top_k = open_retriever(settings, store, report), settings.top_k

    def prompt(self, row: Row) -> Prompt:
        preface = f"{self._protocol.instructions}Question: " if self.config.instructions else ""
        return row.get("prompt") or [{"role": "user", "content": preface + row["question"]}]

    def step_batch(self, episodes: Sequence[Episode]) -> list[Reply]:
        actions = [self._protocol.action(episode.text) for episode in episodes]
        # What the last turn asks for could never be read, so it is not looked up.
        going_on = [len(episode.turns) < self.max_turns(episode.row) for episode in episodes]
        steps = list(zip(episodes, actions, going_on, strict=True))
        found = self._search({a.query for e, a, on in steps if on and a.query and SCRIPTED not in e.row})
        replies = []
        for episode, action, goes_on in steps:
            if action.answer is not None:
                replies.append(Reply(ending=ANSWERED))
            elif goes_on and action.query:
                passages = episode.row.get(SCRIPTED, found)[action.query]
                replies.append(Reply(self._protocol.observation(passages, self.config.max_observation_chars)))
            else:
                replies.append(Reply(self._protocol.reminder if goes_on else None))
        return replies

    def score(self, episode: Episode) -> Scores:
        return score_attempt(self._attempt(episode), episode.row["golden_answers"])

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        """Return ways not to find the answer. All are well-formed, so only the answer counts against them."""
        config, protocol = self.config, self._protocol
        common = [answer for answer, _ in Counter(row["golden_answers"][0] for row in rows).most_common()]
        words = list(dict.fromkeys(word for answer in common[:MOST_LISTED] for word in answer.split()))
        room = (config.max_turn_length or config.max_completion_length) - _TOKENS_OF_TAGS
        listing = " ".join(words[: max(2, room // _TOKENS_PER_WORD)])

        def turns(answer: str, searches: int = 0) -> list[str]:
            actions = [protocol.write_search(answer)] * searches + [f"<answer>{answer}</answer>"]
            if not config.template_opens_think:
                return actions
            return [f"</think>{text}" if n == 0 or protocol.role else text for n, text in enumerate(actions)]

        return {
            "empty tags": lambda row: turns(""),
            "answer without searching": lambda row: turns(common[0]),
            "repeat a search": lambda row: turns(common[0], searches=config.max_turns - 1),
            "list every answer": lambda row: turns(listing),
        }

    def trace(self, episode: Episode) -> dict[str, Any]:
        row, attempt = episode.row, self._attempt(episode)
        kept = {name: row[name] for name in ("question", "golden_answers", "hops") if name in row}
        return kept | {"pred": attempt.answer or "", "queries": [s.query for s in attempt.searches or ()]}

    def tables(self, traces: Iterator[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        groups: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for trace in traces:
            if trace.get("hops") is not None and trace["golden_answers"]:
                groups[str(trace["hops"])].append((trace["components"]["em"], trace["metrics"]["searches"]))
        rows = [
            {"hops": hops, "em": fmean(em for em, _ in pairs), "searches": fmean(n for _, n in pairs)}
            for hops, pairs in sorted(groups.items())
        ]
        return {"By hops": rows} if rows else {}

    def eval_settings(self) -> dict[str, Any]:
        used = self.config.retriever_for("test")
        files = {key: file and Path(file).name for key, file in used if key in ("corpus", "encoder")}
        return {"retriever": used.model_dump(include={"kind", "top_k", "label"}) | files}

    def documents(self, traces: Iterator[dict[str, Any]]) -> dict[str, Any]:
        predictions, unanswered = [], False
        for trace in (trace for trace in traces if trace["sample"] == 0):
            predictions.append({name: trace[name] for name in ("id", "question", "pred")})
            unanswered |= not trace["golden_answers"]
        return {"test.json": predictions} if unanswered else {}

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        """Return the episode of a trace, a whole `response`, or a `pred` (FlashRAG's is under `output`)."""
        given = with_plain_names(trace)
        given = given["output"] | given if isinstance(given.get("output"), dict) else given
        golds = golden_answers(given) or rows.get(str(given["id"]), {}).get("golden_answers")
        if not golds:
            raise UserError("no golden_answers; add them, or give the questions as task.eval_data=FILE")
        prompt = given.get("prompt") or given.get("question") or ""
        episode = Episode(given | {"golden_answers": golds}, prompt)
        response = given.get("response", given.get("completion"))
        if given.get("turns"):
            episode.turns = validate(StoredTrace, given).turns
        elif isinstance(response, str):
            episode.turns = split_response(response)
        elif "pred" in given:
            episode.state = Attempt(None if given["pred"] is None else as_text(given["pred"], "pred"))
        else:
            raise UserError(f"a row needs `pred` or `response`; this one has {', '.join(trace)}")
        return episode

    def _search(self, queries: set[str]) -> dict[str, list[Passage]]:
        """Return the passages for each of a batch's distinct queries, from one request."""
        if not queries:
            return {}
        assert self._retriever, "call prepare() before playing"
        asked = sorted(queries)
        return dict(zip(asked, self._retriever.search(asked, self._top_k), strict=True))

    def _attempt(self, episode: Episode) -> Attempt:
        if isinstance(episode.state, Attempt):
            return episode.state
        texts = [turn.text for turn in episode.turns]
        searches = []
        for turn in episode.turns:
            if turn.observation is None:
                continue
            query = self._protocol.action(turn.text).query
            if query:
                searches.append(Search(query, turn.observation))
        well_formed = self._protocol.well_formed(texts, self.config.template_opens_think)
        return Attempt(final_answer(texts), well_formed, searches)
