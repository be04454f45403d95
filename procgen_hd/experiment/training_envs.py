"""The envs that a script trains on, with the reward scaling and episode statistics that every method shares."""

from typing import Any

import numpy as np
import torch

from procgen_hd.env.vector import ProcgenVectorEnv
from procgen_hd.experiment.settings import RunSettings


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return, and clips them to 10."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.gamma = gamma
        self.returns = np.zeros(num_envs)
        self.moments = np.array([0.0, 1.0, 1e-4])  # mean, variance, count

    def __call__(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        self.returns = self.gamma * self.returns + rewards
        mean, variance, count = self.moments
        share = len(rewards) / (count + len(rewards))
        shift = self.returns.mean() - mean
        variance = (1 - share) * variance + share * self.returns.var() + share * (1 - share) * shift**2
        self.moments = np.array([mean + share * shift, variance, count + len(rewards)])
        self.returns[ended] = 0
        return (rewards / np.sqrt(variance + 1e-8)).clip(-10, 10).astype(np.float32)


class TrainingEnvs:
    """`frames` is always the current observation: uint8 (envs, R, R, 3) on the CPU, overwritten by each step."""

    def __init__(self, args: RunSettings, gamma: float, device: torch.device) -> None:
        self.envs = ProcgenVectorEnv(
            args.env_id,
            args.num_envs,
            resolution=args.resolution,
            distribution_mode=args.distribution_mode,
            num_levels=args.num_levels,
            num_threads=args.num_threads,
        )
        self.frames = torch.from_numpy(self.envs.reset(seed=args.seed)[0])
        if device.type == "cuda":
            self.frames = self.frames.pin_memory()
        self.scaler = RewardScaler(args.num_envs, gamma)
        self.episodes = np.zeros((args.num_envs, 2))  # raw return and length so far
        self.finished: list[np.ndarray] = []

    def step(self, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Scaled rewards, and which episodes ended. As in the published results, a time-out is an ending."""
        rewards, terminated, truncated, _ = self.envs.step_into(actions.cpu().numpy(), self.frames.numpy())
        ended = terminated | truncated
        self.episodes[:, 0] += rewards
        self.episodes[:, 1] += 1
        self.finished.extend(self.episodes[ended])
        self.episodes[ended] = 0
        return torch.from_numpy(self.scaler(rewards, ended)), torch.from_numpy(ended)

    def pop_statistics(self) -> dict[str, float]:
        """Means over every episode that finished since the last call."""
        finished, self.finished = self.finished, []
        statistics: dict[str, float] = {"charts/episodes": len(finished)}
        if finished:
            statistics["charts/episodic_return"], statistics["charts/episodic_length"] = np.mean(finished, 0).tolist()
        return statistics

    def state_dict(self) -> dict[str, Any]:
        return {
            "games": [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in self.envs.get_state()],
            "episodes": torch.from_numpy(self.episodes),
            "discounted_returns": torch.from_numpy(self.scaler.returns),
            "return_moments": torch.from_numpy(self.scaler.moments),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames.numpy()[:] = self.envs.set_state([game.numpy().tobytes() for game in state["games"]])[0]
        self.episodes[:] = state["episodes"].numpy()
        self.scaler.returns[:] = state["discounted_returns"].numpy()
        self.scaler.moments[:] = state["return_moments"].numpy()
