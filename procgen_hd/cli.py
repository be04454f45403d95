"""`procgen-hd SUBCOMMAND`. Each subcommand imports what it needs, so that help and errors are quick."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from procgen_hd.analysis.scores import CONSTANTS
from procgen_hd.env import options
from procgen_hd.experiment.errors import blame, clear_errors, require

if TYPE_CHECKING:
    from procgen_hd.experiment.trained import Trained

MAX_LISTED = 1_000_000


def bounded(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return integer


def words(items: Sequence[str]) -> list[str]:
    """Lists may be typed with spaces or commas."""
    return " ".join(items).replace(",", " ").split()


def numbers(flag: str, items: Sequence[str]) -> list[int]:
    """`1 2 5-9`."""
    listed: list[int] = []
    for word in words(items):
        require(re.fullmatch(r"[0-9]+(-[0-9]+)?", word), f"{flag} takes numbers and ranges such as 1-5, not {word!r}")
        first, last = int(word.split("-")[0]), int(word.split("-")[-1])
        require(first <= last < options.LEVEL_LIMIT, f"{flag} {word} must rise, and stay below {options.LEVEL_LIMIT}")
        require(len(listed) + last - first < MAX_LISTED, f"{flag} lists more than {MAX_LISTED:,} numbers")
        listed += range(first, last + 1)
    require(listed, f"{flag} lists nothing")
    return listed


def games(items: Sequence[str]) -> tuple[str, ...]:
    with blame("--games"):
        return options.GAMES if words(items) == ["all"] else options.check_games(words(items))


def sweep(args: argparse.Namespace) -> int:
    from procgen_hd.experiment.scripts import find_script
    from procgen_hd.experiment.sweep import command, plan

    names, seeds = games(args.games), numbers("--seeds", args.seeds)
    jobs = plan.plan_jobs(find_script(args.script), args.out, names, seeds, args.grid, args.script_flags)
    return command.sweep(
        jobs,
        args.out,
        dry_run=args.dry_run,
        status=args.status,
        at_once=args.jobs,
        runs_per_gpu=args.runs_per_gpu,
        sbatch=args.slurm,
    )


def report(args: argparse.Namespace) -> None:
    from procgen_hd.analysis.report import write_report

    write_report(args.paths, args.out, args.constants, args.csv_mode, args.pool_scripts)


def open_run(args: argparse.Namespace, **changes: Any) -> "Trained":
    from procgen_hd.experiment import trained

    changes |= {key: vars(args).get(key) for key in ("cuda", "resolution", "distribution_mode")}
    return trained.open_run(args.run, args.script, **changes)


def evaluate(args: argparse.Namespace) -> None:
    from procgen_hd.analysis import tools

    if args.levels:
        require(
            not args.out and not args.episodes, "--levels prints a CSV row for each; leave out --out and --episodes"
        )
        levels = numbers("--levels", args.levels)
        tools.evaluate_levels(open_run(args), levels)
    else:
        tools.evaluate(open_run(args), args.episodes, args.out)


def saliency(args: argparse.Namespace) -> None:
    from procgen_hd.analysis import tools

    tools.measure_saliency(open_run(args, precision="fp32"), args.episodes, args.out or args.run)


def video(args: argparse.Namespace) -> None:
    from procgen_hd.analysis import tools

    require(not (args.levels and (args.split or args.episodes)), "give --levels, or --split and --episodes, not both")
    levels = args.levels and numbers("--levels", args.levels)
    out = args.out or args.run / "videos" / f"{args.view}.mp4"
    tools.record_video(open_run(args), levels, args.split or "test", args.episodes or 1, args.view, out)


def frames(args: argparse.Namespace) -> None:
    from procgen_hd.analysis.pictures import save_sheet, scene

    names, sizes = games(args.games), numbers("--resolutions", args.resolutions)
    require(len(sizes) <= 32, "--resolutions takes at most 32")
    with blame("--resolutions"):
        sizes = [options.check_resolution(size) for size in sizes]
    with blame("--distribution-mode"):
        rows = [scene(name, args.distribution_mode, args.level, args.steps, sizes) for name in names]
    save_sheet(args.out, rows, names, [f"{size} px" for size in sizes])
    print(f"wrote {args.out}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("procgen-hd", description="Sweeps, reports and tools for Procgen-HD runs.")
    subcommands = parser.add_subparsers(required=True, metavar="SUBCOMMAND")
    count = bounded(1, MAX_LISTED)

    def add(action: Callable[..., Any], summary: str, on_run: bool = False) -> Callable[..., Any]:
        sub = subcommands.add_parser(action.__name__, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(action=action)
        if on_run:
            sub.add_argument("run", type=Path, help="a run folder")
            sub.add_argument("--script", help="the script that trained it, if that is not a shipped one")
            sub.add_argument("--cuda", action=argparse.BooleanOptionalAction, help="default: as in training")
        if action in (evaluate, video):
            sub.add_argument("--levels", nargs="+", help="play these level seeds, such as 7 200-299")
            sub.add_argument("--resolution", type=int, help="play at another resolution (Impoola only)")
            sub.add_argument("--distribution-mode", help="play in another mode")
        return sub.add_argument

    flag = add(sweep, "run a script over games, seeds and a grid; other flags go to the script")
    flag("script", help="a path, or the name of a shipped script")
    flag("--out", type=Path, default=Path("runs/sweep"), help="where the run folders go (default: %(default)s)")
    flag("--games", nargs="+", default=["all"], help="default: all")
    flag("--seeds", nargs="+", default=["1"], help="such as 1-5 (default: 1)")
    flag("--grid", nargs="+", action="extend", default=[], metavar="NAME=A,B", help="flags to vary")
    flag("--jobs", type=count, help="runs at once (default: one a GPU, or one to four cores; no limit on Slurm)")
    flag("--runs-per-gpu", type=bounded(1, 64), help="runs that share a GPU")
    flag("--slurm", nargs="*", action="extend", metavar="NAME=VALUE", help="submit to Slurm, with these sbatch options")
    flag("--dry-run", action="store_true", help="check the flags, and list each run's state and command")
    flag("--status", action="store_true", help="count the runs in each state, and launch nothing")

    flag = add(report, "write tables, figures and a page from run folders and CSV files")
    flag("paths", nargs="+", type=Path, metavar="PATH", help="a folder to search for runs, or a CSV file")
    flag("--out", type=Path, default=Path("report"), help="the folder to write (default: %(default)s)")
    flag("--constants", choices=list(CONSTANTS), default="procgen-hd", help="for normalising (default: %(default)s)")
    flag("--csv-mode", choices=list(options.MODES), default="easy", help="the mode of CSV rows (default: %(default)s)")
    flag("--pool-scripts", action="store_true", help="treat versions of a script with one name as one method")

    flag = add(evaluate, "repeat a run's final evaluation, or play other levels, modes or resolutions", on_run=True)
    flag("--episodes", type=count, help="episodes a split (default: the run's)")
    flag("--out", type=Path, help="a new .json file for every episode's return")

    flag = add(saliency, "measure mask sparsity, and draw what the policy and the value attend to", on_run=True)
    flag("--episodes", type=count, default=5, help="episodes a split (default: %(default)s)")
    flag("--out", type=Path, help="the folder to write (default: the run's, where reports look)")

    flag = add(video, "record the agent playing", on_run=True)
    flag("--view", choices=["agent", "smooth", "saliency"], default="agent", help="default: %(default)s")
    flag("--split", choices=["train", "test"], help="default: test")
    flag("--episodes", type=count, help="default: 1")
    flag("--out", type=Path, help="an .mp4 or .gif file (default: RUN/videos/VIEW.mp4)")

    flag = add(frames, "draw one scene at several resolutions")
    flag("--games", nargs="+", default=["starpilot"], help="a row for each, or all (default: starpilot)")
    flag("--resolutions", nargs="+", default=["48,64,80,96,112,192"], help="default: 48 64 80 96 112 192")
    flag("--distribution-mode", default="easy", help="default: %(default)s")
    flag("--level", type=bounded(0, options.LEVEL_LIMIT - 1), default=0, help="default: %(default)s")
    flag("--steps", type=bounded(0, MAX_LISTED), default=40, help="random steps to play first (default: %(default)s)")
    flag("--out", type=Path, default=Path("frames.png"), help="a .png or .pdf file (default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args, rest = parser.parse_known_args(argv)
    if rest and args.action is not sweep:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.script_flags = [flag for flag in rest if flag != "--"]
    with clear_errors():
        if status := args.action(args):
            sys.exit(status)


if __name__ == "__main__":
    main()
