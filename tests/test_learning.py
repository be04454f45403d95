"""The real training loop of each script, on a task small enough to solve in seconds."""

import numpy as np
import pytest
from support import rows, train

from procgen_hd.experiment import training_envs


class CueTask:
    """A red or a green frame says whether action 0 or 1 pays. With a delay, it pays only on the black frame after."""

    def __init__(self, num_envs, delay):
        self.num_envs, self.delay, self.rng = num_envs, delay, np.random.default_rng(0)

    def show_cue(self, out):
        self.cues, self.age = self.rng.integers(2, size=self.num_envs), 0
        out[:] = 255 * np.eye(3, dtype=np.uint8)[self.cues, None, None]
        return out

    def reset(self, seed):
        return self.show_cue(np.empty((self.num_envs, 16, 16, 3), np.uint8)), {}

    def step_into(self, actions, out):
        ended = np.full(self.num_envs, self.age == self.delay)
        reward = (ended & (actions == self.cues)).astype(np.float32)
        self.age, out[:] = self.age + 1, 0
        if ended[0]:
            self.show_cue(out)
        return reward, ended, np.zeros_like(ended), {}

    def get_state(self):
        return []

    def close(self):
        pass


def final_return(monkeypatch, run_dir, name, flags, delay):
    monkeypatch.setattr(training_envs, "ProcgenVectorEnv", lambda _, num_envs, **__: CueTask(num_envs, delay))
    train(
        name, run_dir, f"--num-envs 32 --num-steps 4 --total-timesteps 5120 --learning-rate 1e-3 --num-evals 1 {flags}"
    )
    return np.mean([row["charts/episodic_return"] for row in rows(run_dir)[-4:]])


@pytest.mark.parametrize(
    ("name", "flags"), [("ppo_procgen_hd", ""), ("softmoe_procgen", ""), ("vsop_3d", "--preset vsop")]
)
def test_each_script_learns_to_read_a_cue(monkeypatch, tmp_path, name, flags):
    assert final_return(monkeypatch, tmp_path, name, flags, delay=0) > 0.9


def test_only_a_stack_can_remember_a_cue(monkeypatch, tmp_path):
    assert final_return(monkeypatch, tmp_path / "stack", "vsop_3d", "--num-frames 2", delay=1) > 0.9
    assert final_return(monkeypatch, tmp_path / "single", "vsop_3d", "--num-frames 1", delay=1) < 0.6
