"""Define the `ebmlab plan` command."""

import math
import time
from argparse import ArgumentParser, Namespace

from ebmlab.cli.arguments import add_config_dir
from ebmlab.errors import InputError

HELP = "say what a study or a sweep lacks, how long that takes, and what its seeds can detect"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="study | key=value", help="such as table1 budget=standard"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="plan a sweep, as `train -m` takes it")
    parser.add_argument(
        "-j", "--jobs", type=int, help="a study's runs at a time (default: one for each core)"
    )
    parser.add_argument("--effect", type=float, help="say how many seeds a gain of this size needs")
    add_config_dir(parser)


def run(given: Namespace) -> int:
    began = time.monotonic()  # The real command spends as long on imports and checks as this one.
    if given.effect is not None and not 0 < given.effect < math.inf:
        raise InputError(f"--effect is the size of a gain, so it must be positive, not {given.effect}")
    names_a_study = bool(given.words) and "=" not in given.words[0] and not given.words[0].startswith("~")
    if given.multirun and names_a_study:
        raise InputError(
            f"-m plans a sweep, which takes only key=value. For the study {given.words[0]}, drop -m"
        )
    if given.multirun and given.jobs is not None:
        raise InputError("a sweep takes no --jobs: add hydra/launcher=joblib hydra.launcher.n_jobs=N")
    if not (given.multirun or names_a_study):
        raise InputError("name a study first, as in `ebmlab plan table1`, or plan a sweep with -m")

    from ebmlab.studies.plan import plan_study, plan_sweep
    from ebmlab.studies.plan_text import print_plan

    if given.multirun:
        plan = plan_sweep(given.words, given.config_dir, began)
    else:
        plan = plan_study(given.words[0], given.words[1:], given.config_dir, given.jobs, began)
    print_plan(plan, given.effect)
    return 0
