"""The evaluation protocol. Episodes are chosen beforehand and each is played to its end, with sampled actions."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from procgen_hd.env.options import EXPLORATION_LEVELS, LEVEL_LIMIT
from procgen_hd.env.vector import ProcgenVectorEnv
from procgen_hd.experiment.frame_stack import FrameStack

Config = Mapping[str, Any]
INTERIM_EPISODES = 1000
SPLITS = ("train", "test")


def evaluation_plan(num_iterations: int, num_evals: int, episodes: int) -> dict[int, int]:
    """The iterations after which a run is evaluated, and the episodes a split at each."""
    points = min(num_evals, num_iterations)
    plan = {-(-num_iterations * k // points): min(episodes, INTERIM_EPISODES) for k in range(1, points)}
    return plan | {num_iterations: episodes}


def training_levels(config: Config) -> range:
    """Empty for the efficiency track, which holds nothing out."""
    if config["distribution_mode"] == "exploration":
        return range(level := EXPLORATION_LEVELS[config["env_id"]], level + 1)
    return range(config["num_levels"])


def splits_of(config: Config) -> tuple[str, ...]:
    return SPLITS if training_levels(config) else ("test",)


def choose_levels(config: Config, split: str, episodes: int) -> np.ndarray:
    """Training levels in a random order, repeated as evenly as the count allows; or distinct levels outside them."""
    rng = np.random.default_rng([config["seed"], SPLITS.index(split)])
    trained = training_levels(config)
    if split == "train":
        return trained.start + np.resize(rng.choice(len(trained), min(episodes, len(trained)), replace=False), episodes)
    levels = rng.choice(LEVEL_LIMIT - len(trained), episodes, replace=False)
    return np.where(levels >= trained.start, levels + len(trained), levels)


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


def chunk_size(config: Config, device: torch.device) -> int:
    """Observations to a forward pass: what stays in a CPU's cache, or fits any GPU."""
    pixels = config["resolution"] ** 2 * config.get("num_frames", 1)
    return max(1, (2**24 if device.type == "cuda" else 2**17) // pixels)


@contextlib.contextmanager
def evaluating(agent: nn.Module) -> Iterator[None]:
    """Eval mode and repeatable arithmetic, with training's modes and random streams left as they were."""
    device, modes = device_of(agent), {module: module.training for module in agent.modules()}
    precision = torch.get_float32_matmul_precision()
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        # Batches shrink as envs finish, and benchmarking would start again for each size.
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True),
    ):
        agent.eval()
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(precision)
            for module, training in modes.items():
                module.training = training


@dataclasses.dataclass
class Moment:
    """What the agent is about to act on."""

    envs: ProcgenVectorEnv
    stack: FrameStack
    active: np.ndarray  # the envs that still have an episode to play


class Episodes:
    """One episode on each level. Iterate, inside `evaluating`, to play them; `returns` and `lengths` fill up.

    Env i plays entries i, i + n, ... of the list, so no episode's chance of counting depends on its length.
    """

    def __init__(
        self, agent: nn.Module, config: Config, levels: Sequence[int] | np.ndarray, label: str, **env_options: Any
    ) -> None:
        self.agent, self.config, self.label, self.env_options = agent, config, label, env_options
        self.levels = np.asarray(levels)
        self.returns = np.zeros(len(levels))
        self.lengths = np.zeros(len(levels), int)

    def make_envs(self) -> ProcgenVectorEnv:
        config = self.config
        return ProcgenVectorEnv(
            config["env_id"],
            min(config["eval_envs"], len(self.levels)),
            resolution=config["resolution"],
            distribution_mode=config["distribution_mode"],
            levels=self.levels.tolist(),
            num_threads=config["num_threads"],
            **self.env_options,
        )

    @torch.no_grad()
    def act(self, stack: FrameStack, playing: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        device = stack.ring.device
        chunks = torch.from_numpy(playing).to(device).split(chunk_size(self.config, device))
        logits = torch.cat([self.agent(stack.get(chunk))[0] for chunk in chunks])
        cumulative = logits.float().softmax(1).cpu().numpy().cumsum(1)
        return (cumulative[:, :-1] <= uniforms[:, None]).sum(1)

    def __iter__(self) -> Iterator[Moment]:
        device, total = device_of(self.agent), len(self.levels)
        rng = np.random.default_rng([self.config["seed"], len(SPLITS), int(self.levels[0])])
        with (
            contextlib.closing(self.make_envs()) as envs,
            tqdm(total=total, desc=self.label, unit="episode", leave=False, disable=None) as progress,
        ):
            frames = torch.from_numpy(envs.reset(seed=self.config["seed"])[0])
            frames = frames.pin_memory() if device.type == "cuda" else frames
            stack = FrameStack.for_config(frames.to(device), self.config)
            episode, actions = np.arange(envs.num_envs), np.zeros(envs.num_envs, int)
            while (active := episode < total).any():
                yield Moment(envs, stack, active)
                playing = active.nonzero()[0]
                actions[playing] = self.act(stack, playing, rng.random(envs.num_envs)[playing])
                rewards, terminated, truncated, _ = envs.step_into(actions, frames.numpy(), active)
                ended = terminated | truncated
                stack.push(frames, torch.from_numpy(ended))
                self.returns[episode[playing]] += rewards[playing]
                self.lengths[episode[playing]] += 1
                episode[ended] += envs.num_envs
                progress.update(int(ended.sum()))

    def play(self) -> "Episodes":
        with evaluating(self.agent):
            for _ in self:
                pass
        return self


def evaluate(agent: nn.Module, config: Config, episodes: int, global_step: int) -> list[dict[str, Any]]:
    """The rows of eval.jsonl for one evaluation."""
    rows = []
    for split in splits_of(config):
        played = Episodes(agent, config, choose_levels(config, split, episodes), f"evaluating on {split} levels").play()
        rows.append(
            {
                "global_step": global_step,
                "split": split,
                "mean_return": float(played.returns.mean()),
                "mean_length": float(played.lengths.mean()),
                "returns": played.returns.tolist(),
                "level_seeds": played.levels.tolist(),
            }
        )
    return rows
