"""Digests of play that were taken from the official package, and from its painter at other sizes."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from procgen_hd import ProcgenVectorEnv

CASES = json.loads((Path(__file__).parent / "data/engine_traces.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['game']}-{case['resolution']}-{case['seed']}")
def test_trace(case):
    envs = ProcgenVectorEnv(case["game"], 4, resolution=case["resolution"], **case["options"])
    pixels, logic, episodes = hashlib.sha256(envs.reset(seed=case["seed"])[0]), hashlib.sha256(), 0
    for actions in np.random.RandomState(case["seed"]).randint(15, size=(case["steps"], 4)):
        frames, reward, terminated, truncated, info = envs.step(actions)
        pixels.update(frames)
        for part in (reward, terminated | truncated, info["level_seed"]):
            logic.update(part)
        episodes += (terminated | truncated).sum()
    assert (logic.hexdigest()[:16], pixels.hexdigest()[:16], episodes) == (
        case["logic"],
        case["pixels"],
        case["episodes"],
    )
