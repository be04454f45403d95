"""Times the env through its public calls, beside the unmodified engine at 64 px and EnvPool where it is installed."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import itertools
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
import tyro
from unmodified import UnmodifiedEnv

from procgen_hd import GAMES, ProcgenEnv, ProcgenGym3Env, ProcgenSingleEnv, ProcgenVectorEnv
from procgen_hd.env.games import usable_cores

RESOLUTIONS = (48, 64, 112, 256)
WARM_STEPS = 40
CORES = usable_cores()
Part = Literal["games", "sizes", "calls", "memory"]


@dataclasses.dataclass
class Options:
    parts: tuple[Part, ...] = ("games", "sizes", "calls", "memory")
    games: tuple[str, ...] = GAMES


def ours(game: str, num_envs: int, mode: str = "easy", **options: Any) -> ProcgenVectorEnv:
    envs = ProcgenVectorEnv(game, num_envs, distribution_mode=mode, **options)
    envs.reset(seed=1)
    return envs


def official(game: str, num_envs: int, mode: str = "easy", num_threads: int = 1) -> UnmodifiedEnv:
    return UnmodifiedEnv(game, num_envs, 1, num_threads if num_threads > 1 else 0, distribution_mode=mode)


def envpool(game: str, num_envs: int, num_threads: int = 1) -> Any:
    name = f"{game.title()}Easy-v0"
    envs = importlib.import_module("envpool").make_gymnasium(name, num_envs=num_envs, num_threads=num_threads, seed=1)
    envs.reset()
    return envs


def rates(contenders: Iterable[Any], num_envs: int) -> list[float]:
    """Steps a second over the same random play. Contenders take turns, so that a noisy machine slows all alike."""
    turns, steps = 5, {1: 600, 64: 80}.get(num_envs, 4)
    actions = np.random.default_rng(0).integers(15, size=(WARM_STEPS + turns * steps, num_envs), dtype=np.int32)
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(contextlib.closing(env)) for env in contenders]
        seconds = np.zeros(len(envs))
        for turn, chunk in enumerate([actions[:WARM_STEPS], *np.split(actions[WARM_STEPS:], turns)]):
            for index, env in enumerate(envs):
                start = time.perf_counter()
                for action in chunk:
                    env.step(action)
                seconds[index] += (time.perf_counter() - start) * (turn > 0)
    return list(turns * steps * num_envs / seconds)


def geometric_mean(rows: Iterable[Iterable[float]]) -> np.ndarray:
    return np.exp(np.log(np.array(list(rows))).mean(0))


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def time_games(games: tuple[str, ...]) -> None:
    columns = ["unmodified, steps/s", "64 px", "112 px", f"64 px, {CORES} threads against 1", "hard, 64 px"]
    print_header("64 envs, easy, one thread, as ratios to the unmodified engine at 64 px", "game", *columns)
    rows = {}
    for game in games:
        contenders = [official(game, 64), *(ours(game, 64, resolution=size, num_threads=1) for size in (64, 112))]
        contenders += [ours(game, 64), official(game, 64, "hard"), ours(game, 64, "hard", num_threads=1)]
        base, small, large, threaded, hard_base, hard = rates(contenders, 64)
        rows[game] = [base, small / base, large / base, threaded / small, hard / hard_base]
    for name, (base, *ratios) in (rows | {"geometric mean": geometric_mean(rows.values())}).items():
        print_row(name, f"{base:,.0f}", *(f"{ratio:.2f}" for ratio in ratios))


def time_sizes(games: tuple[str, ...]) -> None:
    makers: dict[str, Callable[..., Any]] = {"unmodified": official}
    makers |= {"EnvPool": envpool} if importlib.util.find_spec("envpool") else {}
    makers |= {f"{size} px": functools.partial(ours, resolution=size) for size in RESOLUTIONS}
    print_header("Steps/s, easy, geometric mean of the games", "envs", "threads", *makers)
    for num_envs, threads in itertools.product((1, 64, 1024), sorted({1, CORES})):
        each = (
            rates((make(game, num_envs, num_threads=threads) for make in makers.values()), num_envs) for game in games
        )
        print_row(num_envs, threads, *(f"{rate:,.0f}" for rate in geometric_mean(each)))


def seconds_for(call: Callable[[], object], repeats: int) -> float:
    call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def call_times(game: str) -> dict[str, float]:
    rng, options = np.random.default_rng(0), dict[str, Any](distribution_mode="easy", num_threads=1)
    single, envs = ProcgenSingleEnv(game, distribution_mode="easy"), ours(game, 64, num_threads=1)
    gym3, baselines = ProcgenGym3Env(64, game, rand_seed=1, **options), ProcgenEnv(64, game, rand_seed=1, **options)
    one, many = itertools.cycle(rng.integers(15, size=999).tolist()), itertools.cycle(rng.integers(15, size=(200, 64)))
    single.reset(seed=1)
    states = envs.get_state()

    def gym3_step() -> object:
        gym3.act(next(many))
        return gym3.observe()

    calls: dict[str, tuple[Callable[[], object], int]] = {
        "single env: step": (lambda: any(single.step(next(one))[2:4]) and single.reset(), 2000),
        "single env: reset(seed)": (lambda: single.reset(seed=1), 20),
        "64 envs: step": (lambda: envs.step(next(many)), 200),
        "64 envs: ProcgenGym3Env act and observe": (gym3_step, 200),
        "64 envs: ProcgenEnv step": (lambda: baselines.step(next(many)), 200),
        "64 envs: reset()": (envs.reset, 3),
        "64 envs: reset(seed)": (lambda: envs.reset(seed=1), 3),
        "64 envs: making the unmodified engine": (lambda: official(game, 64).close(), 2),
        "64 envs: get_state": (envs.get_state, 3),
        "64 envs: set_state": (lambda: envs.set_state(states), 3),
    }
    return {name: seconds_for(*call) for name, call in calls.items()}


def time_calls(games: tuple[str, ...]) -> None:
    print_header("Other calls: 64 px, one thread, geometric mean of the games", "call", "ms")
    times = [call_times(game) for game in games]
    for name, seconds in zip(times[0], geometric_mean(list(each.values()) for each in times), strict=True):
        print_row(name, f"{seconds * 1e3:.3g}")
    for name, code in (
        ("start-up, to the first frame", "import procgen_hd; procgen_hd.ProcgenVectorEnv('coinrun', 64).reset()"),
        ("start-up of the unmodified engine", "import unmodified; unmodified.UnmodifiedEnv('coinrun', 64, 1)"),
    ):
        run = functools.partial(subprocess.check_call, [sys.executable, "-c", code], cwd=Path(__file__).parent)
        print_row(name, f"{seconds_for(run, 2) * 1e3:,.0f}")


def resident_megabytes(game: str, unmodified: bool) -> list[float]:
    envs, sizes = official(game, 64) if unmodified else ours(game, 64, resolution=112), []
    for actions in np.random.default_rng(0).integers(15, size=(2, 1500, 64), dtype=np.int8):
        for action in actions:
            envs.step(action)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes


def measure_memory(games: tuple[str, ...]) -> None:
    columns = ("unmodified", "112 px, half way", "112 px")
    print_header("The process's MB after 192,000 steps of 64 envs on unlimited levels", "game", *columns)
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {game: [pool.submit(resident_megabytes, game, plain) for plain in (True, False)] for game in games}
        for game, (theirs, mine) in jobs.items():
            print_row(game, *(f"{size:.0f}" for size in (theirs.result()[1], *mine.result())))


if __name__ == "__main__":
    chosen = tyro.cli(Options, description=__doc__)
    for part in chosen.parts:
        {"games": time_games, "sizes": time_sizes, "calls": time_calls, "memory": measure_memory}[part](chosen.games)
