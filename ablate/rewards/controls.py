"""Control rewards, which say nothing about an episode: seeded noise, or the group's rewards in any order."""

import random
from collections.abc import Mapping, Sequence

from ablate.rewards.weights import Scores, gated
from ablate.spec.config import Config
from ablate.spec.ids import derive_seed


def paid_scores(
    config: Config, scores: Sequence[Scores], weights: Mapping[str, float], step: int
) -> tuple[Sequence[Scores], Mapping[str, float]]:
    """Return the scores that a batch of whole groups is paid for after `step` updates, and their weights.

    Without a control they are the episodes' own, behind their gates. A control replaces all of an episode's
    scores, also those that are None, so that no advantage can follow from what the episode did.
    """
    scores = [gated(score, config.reward) for score in scores]
    if config.reward.control is None:
        return scores, weights
    noise = _noise(config.seed, step, len(scores))
    if config.reward.control == "random":
        # Every score is the noise, since a cap or a user's advantage may read any. So one is the reward.
        names = dict.fromkeys(name for score in scores for name in score)
        return [dict.fromkeys(names, value) for value in noise], {min(weights): 1.0}
    size = config.train.num_generations
    places = sorted(range(len(scores)), key=lambda place: (place // size, noise[place]))
    return [scores[place] for place in places], weights


def counted_weights(config: Config, weights: Mapping[str, float]) -> Mapping[str, float]:
    """Return how much each real component counts in what is paid. Under noise, none does."""
    return dict.fromkeys(weights, 0.0) if config.reward.control == "random" else weights


def _noise(seed: int, step: int, count: int) -> list[float]:
    """Return a number in [0, 1) for each place of a batch. It draws on no state that the sampler uses."""
    generator = random.Random(derive_seed("control", seed, step))
    return [generator.random() for _ in range(count)]
