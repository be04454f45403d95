import copy
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
from test_env_play import assert_same_play, play, random_options, sticky_actions

from procgen_hd import GAMES, ProcgenSingleEnv, ProcgenVectorEnv
from procgen_hd.env import state


@pytest.mark.parametrize("game", GAMES)
def test_a_restored_env_goes_on_exactly_at_any_resolution(game):
    rng = np.random.default_rng(GAMES.index(game))
    options = random_options(game, rng) | {"use_generated_assets": False}
    small, large, restored = (ProcgenVectorEnv(game, 3, resolution=size, **options) for size in (20, 45, 45))
    before, after = sticky_actions(rng, 200, 3), sticky_actions(rng, 400, 3)
    for envs in (small, large):
        envs.reset(seed=1)
        history = play(envs, before)
    assert np.array_equal(restored.set_state(small.get_state())[0], history[-1][0])
    assert_same_play(play(restored, after), play(large, after))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_copy_is_exact_and_separate_even_between_episodes(clone, mode):
    envs = ProcgenVectorEnv("starpilot", 2, resolution=16, levels=range(50), autoreset_mode=mode)
    assert np.array_equal(clone(envs).reset(seed=0)[0], envs.reset(seed=0)[0])
    while not envs.step([7, 7])[2].any():
        pass
    twin, actions = clone(envs), sticky_actions(np.random.default_rng(0), 400, 2)
    assert_same_play(play(twin, actions), play(envs, actions))


def test_single_env_copies_and_takes_a_vector_envs_state():
    envs, env = ProcgenVectorEnv("ninja", 2), ProcgenSingleEnv("ninja")
    frames, info = envs.reset(seed=0)
    frame, single_info = env.set_state(envs.get_state()[1])
    assert np.array_equal(frame, frames[1]) and single_info["level_seed"] == info["level_seed"][1]
    assert np.array_equal(copy.deepcopy(env).step(7)[0], envs.step([7, 7])[0][1])


def test_a_state_of_format_1_still_opens():
    saved = lzma.decompress((Path(__file__).parent / "data/state-format-1.xz").read_bytes())
    env, fresh = ProcgenSingleEnv("starpilot"), ProcgenSingleEnv("starpilot")
    fresh.reset(seed=1)
    assert np.array_equal(env.set_state(saved)[0], [fresh.step(5)[0] for _ in range(10)][-1])


def test_bad_states_are_refused_and_change_nothing(monkeypatch):
    def state_of(game, **options):
        env = ProcgenSingleEnv(game, **options)
        env.reset(seed=0)
        return env.get_state()

    envs, good = ProcgenVectorEnv("maze", 2), state_of("maze")
    envs.reset(seed=1)
    before = envs.get_state()
    with monkeypatch.context() as patch:
        patch.setattr(state, "FORMAT_VERSION", 2)
        future = state_of("maze")
    cases = [(b"", "not a"), (b"x" * 9999, "not a"), (good[:-1], "cut"), (good + b"0", "cut"), ("text", "bytes")]
    cases += [(state_of("heist"), "game is 'heist'"), (state_of("maze", restrict_themes=True), "restrict_themes")]
    cases += [(good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :], "altered") for i in range(4, len(good), 499)]
    for bad, message in [*cases, (future, "upgrade")]:
        with pytest.raises((ValueError, TypeError), match=message):
            envs.set_state([good, bad])
    with pytest.raises(ValueError, match="needs 2 states"):
        envs.set_state([good])
    assert envs.get_state() == before
    with pytest.raises(ValueError, match="use_generated_assets"):
        state_of("maze", use_generated_assets=True)
