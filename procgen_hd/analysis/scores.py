"""Normalised scores: (mean return - Rmin) / (Rmax - Rmin), with the constants of Cobbe et al. (2020)."""

from collections.abc import Iterable, Mapping
from typing import Any

# game: (easy, hard), each (Rmin, Rmax)
_PROCGEN_HD = {
    "bigfish": ((1, 40), (0, 40)),
    "bossfight": ((0.5, 13), (0.5, 13)),
    "caveflyer": ((3.5, 12), (2, 13.4)),
    "chaser": ((0.5, 13), (0.5, 14.2)),
    "climber": ((2, 12.6), (1, 12.6)),
    "coinrun": ((5, 10), (5, 10)),
    "dodgeball": ((1.5, 19), (1.5, 19)),
    "fruitbot": ((-1.5, 32.4), (-0.5, 27.2)),
    "heist": ((3.5, 10), (2, 10)),
    "jumper": ((3, 10), (1, 10)),
    "leaper": ((3, 10), (1.5, 10)),
    "maze": ((5, 10), (4, 10)),
    "miner": ((1.5, 13), (1.5, 20)),
    "ninja": ((3.5, 10), (2, 10)),
    "plunder": ((4.5, 30), (3, 30)),
    "starpilot": ((2.5, 64), (1.5, 35)),
}
CONSTANTS = {
    "procgen-hd": _PROCGEN_HD,
    "train-procgen": _PROCGEN_HD | {"jumper": ((1, 10), (1, 10)), "leaper": ((1.5, 10), (1.5, 10))},
}
SCORED_MODES = ("easy", "hard")


def normalised_score(mean_return: float, game: str, mode: str, constants: str = "procgen-hd") -> float | None:
    """None in the modes that have no constants."""
    if mode not in SCORED_MODES:
        return None
    low, high = CONSTANTS[constants][game][SCORED_MODES.index(mode)]
    return (mean_return - low) / (high - low)


def print_scores(rows: Iterable[Mapping[str, Any]], game: str, mode: str) -> None:
    """A line for each of an evaluation's rows."""
    for row in rows:
        score = normalised_score(row["mean_return"], game, mode)
        scored = "" if score is None else f", normalised score {score:.3f}"
        print(f"{row['split']}: mean return {row['mean_return']:.2f} over {len(row['returns'])} episodes{scored}")
