"""Compares the CPU time of three ways to apply each arm's overrides: ablate's, OmegaConf's and Hydra's.

python benchmarks/override_speed.py
"""

import time
from collections.abc import Callable
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change

CHECKOUT = Path(__file__).resolve().parents[1]
KEY = "reward.weights.tool"


def on_plain_data(arms: int) -> None:
    composer = Composer(CHECKOUT)
    for weight in range(arms):
        composer.settings([Change(KEY, weight)])


def by_omegaconf(arms: int) -> None:
    composed = Composer(CHECKOUT).settings([])
    for weight in range(arms):
        config = OmegaConf.create(composed)
        OmegaConf.update(config, KEY, weight)
        OmegaConf.to_container(config)


def by_hydra(arms: int) -> None:
    with initialize_config_dir(str(CHECKOUT / "conf"), version_base=None):
        for weight in range(arms):
            OmegaConf.to_container(compose("ablate", ["reward=baseline", f"{KEY}={weight}"]))


def cpu_seconds(way: Callable[[int], None], arms: int) -> float:
    began = time.process_time()
    way(arms)
    return time.process_time() - began


def main() -> None:
    ways = (on_plain_data, by_omegaconf, by_hydra)
    for way in ways:
        way(1)  # Hydra finds its plugins on first use
    for arms, seeds in ((3, 3), (20, 5), (200, 5)):
        seconds = ", ".join(f"{way.__name__} {cpu_seconds(way, arms):.2f} s" for way in ways)
        print(f"{arms * seeds:,} runs of {arms} arms: {seconds}", flush=True)


if __name__ == "__main__":
    main()
