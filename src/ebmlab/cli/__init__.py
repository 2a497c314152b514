"""The `ebmlab` command. It only dispatches, and imports late so that `--help` is instant."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ebmlab import __version__
from ebmlab.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, InputError, plain_warnings


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="ebmlab", description="Test claims about energy-based models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train one run, or a sweep with -m (a Hydra app)")
    train.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    train.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config, and stop")
    train.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    train.add_argument("-p", "--package", help="with --cfg: show only this package")
    train.add_argument("-i", "--info", nargs="?", const="all", help="show Hydra's information, and stop")
    reproduce = commands.add_parser("reproduce", help="run what a study lacks, then report on it")
    reproduce.add_argument("study", help="such as table1")
    reproduce.add_argument("-j", "--jobs", type=int, help="runs at a time (default: one for each core)")
    fetch = commands.add_parser("fetch", help="get a study's data and weights, for nodes with no network")
    fetch.add_argument("study", help="such as table1")
    evaluate = commands.add_parser("evaluate", help="score a finished run again, more thoroughly")
    sample = commands.add_parser("sample", help="draw a grid of samples and the chains' strips from a run")
    sample.add_argument("-o", "--output", type=Path, help="a folder (default: samples in the run's folder)")
    restoring = sample.add_mutually_exclusive_group()
    restoring.add_argument("--denoise", type=Path, metavar="IMAGES", help="clean a file or a folder instead")
    restoring.add_argument(
        "--inpaint", type=Path, nargs=2, metavar=("IMAGE", "MASK"), help="fill in where the mask is white"
    )
    for command in (evaluate, sample):
        command.add_argument("run", type=Path, help="a run's folder")
        command.add_argument("overrides", nargs="*", metavar="evaluation.key=value")
    predict = commands.add_parser("predict", help="write a run's labels or energies for new rows or images")
    predict.add_argument("run", type=Path, help="a run's folder")
    predict.add_argument("input", type=Path, help="a table, an image, a folder of images, or an array file")
    predict.add_argument("overrides", nargs="*", metavar="key=value", help="such as device=cpu")
    predict.add_argument("-o", "--output", type=Path, help="a CSV file (default: standard output)")
    predict.add_argument("--scores", action="store_true", help="labels' probabilities, or classes' energies")
    for command in (predict, sample):
        command.add_argument("--pixel-range", nargs=2, type=float, metavar=("BLACK", "WHITE"))
    predict.add_argument("--frames", choices=["first", "all"], help="of files with several images")
    predict.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="where a CSV does not show it")
    for command in (train, reproduce, fetch):
        command.add_argument("overrides", nargs="*", metavar="key=value")
        command.add_argument("-cd", "--config-dir", help="a folder with your own configs")
    report = commands.add_parser("report", help="rebuild the studies' tables and figures from their records")
    report.add_argument("runs_dirs", nargs="*", default=[Path("runs")], type=Path, metavar="runs_dir")
    report.add_argument(
        "--metric",
        action="append",
        default=[],
        help="for sweeps to show, in place of the main one; repeatable",
    )
    verdict = commands.add_parser(
        "verdict", help="judge whether one method beats another, from a CSV of scores"
    )
    verdict.add_argument("scores", type=Path, help="a table with a line for each method and seed")
    verdict.add_argument("--baseline", required=True, help="the method to beat")
    verdict.add_argument("--candidate", required=True, help="the method that is claimed to beat it")
    verdict.add_argument("--claimed", type=float, help="the size of the claimed gain, in the score's unit")
    verdict.add_argument("--planned", type=int, help="the number of seeds that was fixed in advance")
    verdict.add_argument("--better", choices=["higher", "lower"], default="higher", help="default: higher")
    for name in ("method", "seed", "score"):
        verdict.add_argument(
            f"--{name}", f"--{name}-column", default=name, metavar="COLUMN", help=f"default: {name}"
        )
    listing = commands.add_parser("list", help="show the choices, and the runs by the settings that vary")
    clean = commands.add_parser("clean", help="list the runs that no study uses, with their size")
    clean.add_argument("--delete", action="store_true", help="delete them, for good")
    for command in (listing, clean):
        command.add_argument(
            "words", nargs="*", metavar="runs_dir | key=value", help="filters, such as energy=spen,unary"
        )
    listing.add_argument("-cd", "--config-dir", help="a folder with your own configs")
    dashboard = commands.add_parser("dashboard", help="publish a study's dashboard to your wandb account")
    dashboard.add_argument("study", help="one that has been run")
    dashboard.add_argument("runs_dir", nargs="?", default="runs", type=Path)
    dashboard.add_argument("--entity", required=True, help="your wandb team or user")
    dashboard.add_argument("--project", default="ebmlab")
    return parser, commands.choices


def _dispatch(command: str, given: argparse.Namespace) -> int:
    if command == "train":
        from ebmlab.launch.sweeps import train

        flags = [
            f"--{name}={value}" for name in ("cfg", "package", "info") if (value := getattr(given, name))
        ]
        return train(given.overrides, given.multirun, given.config_dir, flags + ["--resolve"] * given.resolve)
    if command == "reproduce":
        from ebmlab.studies.reproduce import reproduce

        return reproduce(given.study, given.overrides, given.config_dir, given.jobs)
    if command == "fetch":
        from ebmlab.studies.fetch import fetch

        return fetch(given.study, given.overrides, given.config_dir)
    if command == "evaluate":
        from ebmlab.inference.revisit import evaluate

        return evaluate(given.run, given.overrides)
    if command == "sample":
        from ebmlab.inference.revisit import sample

        return sample(
            given.run, given.overrides, given.output, given.denoise, given.inpaint, given.pixel_range
        )
    if command == "predict":
        from ebmlab.inference.models import predict

        reading = {"pixel_range": given.pixel_range, "frames": given.frames, "decimal": given.decimal}
        return predict(given.run, given.input, given.overrides, given.output, given.scores, **reading)
    if command == "list":
        from ebmlab.store.listing import show_list

        return show_list(given.words, given.config_dir)
    if command == "clean":
        from ebmlab.store.cleaning import clean

        return clean(given.words, given.delete)
    if command == "verdict":
        from ebmlab.reports.scores import show_verdict

        columns, methods = (given.method, given.seed, given.score), (given.baseline, given.candidate)
        return show_verdict(given.scores, columns, methods, given.claimed, given.planned, given.better)
    if command == "dashboard":
        from ebmlab.tracking.studies import publish

        return publish(given.study, given.runs_dir, given.entity, given.project)
    from ebmlab.reports.report import report_all

    return report_all(*given.runs_dirs, metrics=[name for text in given.metric for name in text.split(",")])


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = parsers()
    command = words[0] if words and words[0] in commands else parser.parse_args(words[:1]).command
    given = commands[command].parse_intermixed_args(words[1:])

    plain_warnings()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.path.append(str(Path.cwd()))  # for a user's own `_target_` classes
    try:
        return _dispatch(command, given)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except OSError as error:  # such as a full disk
        print(f"error: {error}", file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return EXIT_INTERRUPTED
