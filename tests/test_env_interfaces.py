"""Gymnasium, Stable-Baselines3, and code written for `procgen`."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import vector
from unmodified import UnmodifiedEnv

from procgen_hd import GAMES, ProcgenEnv, ProcgenGym3Env, ProcgenVectorEnv


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("game", GAMES)
def test_check_env(game):
    env = gymnasium.make(f"procgen_hd:ProcgenHD/{game}-v0", resolution=24, render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.observation_space.shape == (24, 24, 3)


def test_rendering_gives_the_agents_view_or_the_smooth_one_and_changes_nothing():
    plain, smooth = (ProcgenVectorEnv("fruitbot", 2, render_mode="rgb_array", smooth_render=s) for s in (False, True))
    plain.reset(seed=0)
    smooth.reset(seed=0)
    for _ in range(10):
        frames, large = plain.step([7, 1])[0], np.array(smooth.render())
        assert np.array_equal(frames, smooth.step([7, 1])[0]) and np.array_equal(frames, plain.render())
    assert large.shape == (2, 512, 512, 3) and np.abs(large.mean((1, 2)) - frames.mean((1, 2))).max() < 5


def test_vector_wrappers():
    envs = gymnasium.make_vec("ProcgenHD/starpilot-v0", 3, resolution=24, autoreset_mode="NextStep")
    assert isinstance(envs, ProcgenVectorEnv)
    envs = vector.NormalizeObservation(vector.GrayscaleObservation(vector.RecordEpisodeStatistics(envs)))
    envs = vector.DictInfoToList(vector.NormalizeReward(envs))
    envs.reset(seed=0)
    infos = [info for _ in range(300) for info in envs.step([7] * 3)[4]]
    assert envs.step([0] * 3)[0].shape == (3, 24, 24) and all("level_seed" in info for info in infos)
    assert any(info["episode"]["l"] > 5 for info in infos if "episode" in info)


def test_same_step_infos_split_into_a_list():
    envs = vector.DictInfoToList(ProcgenVectorEnv("starpilot", 3, resolution=16))
    envs.reset(seed=0)
    *_, terminated, _, infos = next(result for result in map(envs.step, [[7] * 3] * 999) if result[2].any())
    assert ["final_obs" in info for info in infos] == ["final_info" in info for info in infos] == terminated.tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_async_vector_env(context):
    name = "procgen_hd:ProcgenHD/starpilot-v0"
    remote, local = gymnasium.make_vec(name, 2, "async", {"context": context}), gymnasium.make_vec(name, 2, "sync")
    assert np.array_equal(remote.reset(seed=1)[0], local.reset(seed=1)[0])
    for _ in range(150):
        np.testing.assert_equal(remote.step([7, 8])[:4], local.step([7, 8])[:4])
    remote.close()


def test_stable_baselines3_trains():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env("procgen_hd:ProcgenHD/starpilot-v0", 2, env_kwargs={"resolution": 40})
    model = PPO("CnnPolicy", envs, n_steps=256, n_epochs=1, seed=0, device="cpu")
    before = model.policy.parameters_to_vector()
    model.learn(512)
    assert model.ep_info_buffer and (model.policy.parameters_to_vector() != before).any()


def test_gym3_adapter_gives_what_procgen_does():
    env, official = ProcgenGym3Env(3, "bigfish", rand_seed=4, num_threads=0), UnmodifiedEnv("bigfish", 3, 4)
    assert (env.num, env.ac_space.eltype.n, env.ob_space["rgb"].shape) == (3, 15, (64, 64, 3))
    for actions in np.random.default_rng(0).integers(15, size=(200, 3)):
        np.testing.assert_equal(env.observe(), (official.reward, {"rgb": official.frames}, official.first))
        assert env.get_info() == [{key: values[i] for key, values in official.info.items()} for i in range(3)]
        if official.first.any():
            twin = ProcgenGym3Env(3, "bigfish")
            twin.callmethod("set_state", env.callmethod("get_state"))
            np.testing.assert_equal(twin.observe(), env.observe())
        env.act(actions)
        official.step(actions)
    assert [int(a[0]) for a in env.keys_to_act([["LEFT", "UP"], [], ["D"], ["RIGHT", "X"]])] == [2, 4, 9, 7]


def test_baselines_adapter():
    envs = ProcgenEnv(num_envs=2, env_name="maze", obs_width=96, obs_height=96, render_mode="rgb_array")
    assert envs.reset()["rgb"].shape == (2, *envs.observation_space["rgb"].shape) == (2, 96, 96, 3)
    observation, reward, done, infos = envs.step(np.zeros(2))
    assert (observation["rgb"].dtype, reward.dtype, done.dtype) == (np.uint8, np.float32, bool)
    assert np.array_equal(infos[0]["rgb"], envs.render("rgb_array")) and infos[0]["rgb"].shape == (512, 512, 3)
    with pytest.warns(UserWarning, match="restarts nothing"):
        envs.reset()
    for sizes in ({"obs_width": 96, "obs_height": 64}, {"obs_width": 96}):
        with pytest.raises(ValueError, match="square"):
            ProcgenEnv(2, "maze", **sizes)
