"""What the name of a metric, a column or a benchmark says about it. A name that is unclear says nothing."""

import re
from collections.abc import Sequence
from typing import Literal

from ablate.spec.plan import Direction

Split = Literal["train", "dev", "eval", "test"]


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HIGHER = _set("""
    acc accuracy em match f1 precision recall bleu sacrebleu rouge rougel rougelsum meteor chrf bertscore
    pass maj success solved solve resolved correct correctness win winrate hr hit hits ndcg mrr map auc auroc
    auprc mcc spearman pearson iou dice elo helpfulness accuracies
""")
_BENCHMARKS = _set("""
    gsm8k math math500 aime amc mmlu gpqa humaneval mbpp hellaswag arc bbh ifeval truthfulqa winogrande
    nq triviaqa popqa hotpotqa musique bamboogle squad
""")
# With these a benchmark's name still stands for its score. With others it may not, as in `mmlu_ece`.
_EDITIONS = _set("""
    pro redux plus hard easy challenge diamond main extended strict loose flexible extract prompt inst level
    cot mc gen minerva hendrycks olympiad platinum open shot fewshot zero greedy score reward verify v
""")
_SHARES = _set("acc accuracy em f1 pass success")
_LOSSES = _set("loss perplexity ppl mae mse rmse nll")
_LOWER = _LOSSES | _set("error errors err wer cer")
# Words that make a score that of something other than the trained model.
_OF_OTHERS = _set("""
    baseline base initial init start before pre untrained ref reference teacher oracle random chance target
    rm critic discriminator
""")
# Scores that usually stand beside the main one.
_SIDE_SCORES = _set("min max best worst format token precision recall")
# What is spent. Less of it may be a saving or a collapse, so only the user knows the better way.
_COSTS = _set("""
    cost costs usd price latency time seconds secs ms duration memory length len tokens words chars turns
    tries attempts retries guesses calls steps searches explores
""")
# What is seldom wanted, or turns the sense of a word beside it, as in `attack_success_rate`.
_DOUBTS = _set("""
    fail failed fails failure failures toxic toxicity harm harmful harmfulness unsafe hallucination
    hallucinations refusal refusals violation violations repetition repeats penalty regret risk bias wrong
    incorrect invalid mistakes miss missed false timeout timeouts truncated attack jailbreak hack hacking
    leak leakage drop gap diff delta decrease degradation forgetting distance divergence kl entropy brier
""")
_MACHINERY = _set("cache gpu cpu")  # as in `cache_hit_rate` and `gpu_hr`
_NEGATIONS = _set("no non not neg negative without free anti inv inverse")
_REWARDS = _set("reward rewards bonus")
# Words that leave the sense of a name as it is.
_PLAIN = _set("avg average mean median final overall total rate pct percent at k")
_SPLITS: dict[Split, frozenset[str]] = {
    "train": _set("train training"),
    "dev": _set("dev devel development val valid validation"),
    "test": _set("test heldout holdout"),
    "eval": _set("eval evaluation"),
}

# Each kind is matched against a name's words, joined by `_`.
_BOOKKEEPING = {
    "a spread": r"(.*_)?(std|stdev|stddev|stderr|sd|se|sem|var|variance|ci|ci9\d|std_err(or)?|standard_error"
    r"|p_?value)(_.*)?|.*_(lower|upper)_bound|(?!((test|val|valid|dev|eval|train|top_?\d)_)+err$).*_err",
    "a step": r"(.*_)?(step|epochs?|iter|iters|iterations?|checkpoint|ckpt)"
    r"|((max|global|total|train|training|warmup|eval|save|logging)_)?steps",
    "a count": r"(n|num|number|nb|count)(_.*)?|(.*_)?(count|counts|total|n|num|number|size|samples|examples"
    r"|questions|problems|episodes|rows|params|parameters|gpus)|total_(correct|solved|errors)",
    "a date or a timing": r"(.*_)?(date|datetime|timestamp|year|month|day|created|updated|runtime|elapsed"
    r"|flos|flops|throughput)(_.*)?|(start|end|wall|relative)_?time|.*_(at|per_sec(ond)?)",
    "an id": r"(.*_)?(id|idx|index|seed|version|pid|hash)|unnamed(_\d+)?|run|trial|fold|repeat|rank",
    "a setting": r"(.*_)?(lr|learning_rate|batch|bs|beta\d?|alpha|gamma|lambda|epsilon|eps|temperature|temp"
    r"|coef|coeff|coefficient|weight|decay|warmup_ratio|dropout|momentum|shots?|fewshot|threshold|limit"
    r"|scale|factor|cutoff)|top_[pk]|k|(config|args|lora|gradient_accumulation)_.*|max_(.*_)?(length|len|tokens|turns)",
    "a trainer's diagnostic": r"(.*_)?(clip_ratio|clipped_ratio|clipfrac|grad_norm|loss_scale)(_.*)?",
}


def words(name: str) -> list[str]:
    """Return `["pass", "at", "1"]` for `pass_at_1`, `passAt 1` and the like."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name).lower())


def bookkeeping(name: str) -> str | None:
    """Return what a column holds if that is no measure of a model, such as "a count"; otherwise None."""
    text = "_".join(words(name))
    kind = next((kind for kind, form in _BOOKKEEPING.items() if re.fullmatch(form, text)), None)
    # `pass@k`, `acc_best_of_n` and `acc_5_shot` are scores.
    if kind != "a spread" and re.search(r"_(k|at_n|of_n|shot|fewshot)$", text) and direction_of(name):
        return None
    return kind


def direction_of(name: str) -> Direction | None:
    """Return the better direction of a score with a well-known name, such as `accuracy` or `perplexity`."""
    text = "_".join(words(name))
    lower, higher = ("↓" in name or "lower_is_better" in text), ("↑" in name or "higher_is_better" in text)
    if lower != higher:  # as in `FID ↓`
        return "lower" if lower else "higher"
    parts = _telling_words(name)
    found = {*parts, *(word.rstrip("0123456789") for word in parts)}
    if found & (_COSTS | _DOUBTS | _NEGATIONS | _MACHINERY) or {"self", "bleu"} <= found:
        return None
    if found & _LOWER:  # `gsm8k_error` is an error, and `error_recovery` is not
        is_error_bar = found & _HIGHER  # as `acc_error` may be
        is_main = parts[-1] in _LOWER or found <= _LOWER | _BENCHMARKS
        return "lower" if is_main and not is_error_bar else None
    return "higher" if found & _HIGHER or parts == ["score"] or is_benchmark(name) else None


def is_benchmark(name: str) -> bool:
    """Whether it is the name of a well-known benchmark and no more, as `gpqa_diamond` and `aime24` are."""
    parts = {word if word in _BENCHMARKS else word.strip("0123456789") for word in _telling_words(name)}
    return bool(parts & _BENCHMARKS) and parts <= _BENCHMARKS | _EDITIONS


def is_of_another(name: str) -> bool:
    """Whether it seems to measure something other than the trained model, as `baseline_acc` does."""
    found = words(name)
    return bool(_OF_OTHERS.intersection(found)) or "reward_model" in "_".join(found)


def is_share(name: str) -> bool:
    """Whether it is a share of right answers, which cannot be negative."""
    parts = set(_telling_words(name))
    return bool(parts & _SHARES) and parts <= _SHARES | _BENCHMARKS  # unlike `gain_acc`


def is_loss(name: str) -> bool:
    """Whether it is a loss, which is no rate even where it lies between 0 and 1."""
    return bool(_LOSSES.intersection(words(name))) and "rate" not in words(name)


def is_plain_score(name: str) -> bool:
    """Whether it ends in the name of a score, as `nq_acc` does, and is no variant such as `acc_hard`."""
    parts = _telling_words(name)
    return bool(parts) and direction_of(parts[-1]) is not None and not _SIDE_SCORES.intersection(parts)


def _telling_words(name: str) -> list[str]:
    return [word for word in words(name) if not (word in _PLAIN or word.isdigit() or split_of(word))]


def is_cost(name: str) -> bool:
    """Whether it names something that is spent, such as `avg_tries` or `latency`."""
    return bool(_COSTS.intersection(words(name)))


def may_be_unwanted(name: str) -> bool:
    """Whether a reward component's name casts doubt on higher being better, as `toxicity` does."""
    found = set(words(name))
    return bool(found & (_COSTS | _DOUBTS | _LOWER)) and not found & (_NEGATIONS | _REWARDS)


def split_of(name: str) -> Split | None:
    """Return the part of the data that a benchmark or a score is named for, as `train_acc` is."""
    found = words(name)
    return next((split for split, marks in _SPLITS.items() if marks.intersection(found)), None)


def is_training_score(name: str) -> bool:
    """Whether it was measured on training data, as `train_acc` was and `post_training_acc` was not."""
    found = words(name)
    return split_of(name) == "train" and not {"pre", "post", "before", "after", "test"}.intersection(found)


def held_out(datasets: Sequence[str], used_for_choosing: Sequence[str] | None) -> list[str]:
    """Return the benchmarks that a verdict rests on: all of them, if `used_for_choosing` is empty."""
    if used_for_choosing is not None and not used_for_choosing:
        return list(datasets)
    untrained = [name for name in datasets if not is_training_score(name)]
    if used_for_choosing:
        return [name for name in untrained if name not in used_for_choosing]
    return [name for name in untrained if split_of(name) != "dev"] or untrained or list(datasets)
