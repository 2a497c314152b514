"""Print a plan, with a table of its runs, the time that they will take, and each comparison's power."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text
from scipy.special import chdtri

from ebmlab.reports.claims import CANNOT_ACT
from ebmlab.reports.console import make_console
from ebmlab.reports.statistics import FIRM_PAIRS, MAX_SEEDS
from ebmlab.studies.comparisons import Comparison
from ebmlab.studies.forecast import State, kind_of
from ebmlab.studies.plan import Forecast, Plan
from ebmlab.studies.power import POWER, detectable_effect, power, seeds_needed
from ebmlab.studies.spreads import Spread

WIDTH = 100


def print_plan(plan: Plan, effect: float | None = None) -> None:
    """Print the plan. With `effect`, count the seeds for a gain of that size in place of the claimed one."""
    console = make_console()
    width = min(WIDTH, console.width)
    console.print(f"\n{plan.title}", style="bold", width=width)
    console.print(_table(plan), width=width)
    console.print()
    for line in (*_time_lines(plan), *plan.notes):
        console.print(line, width=width)

    for comparison in plan.comparisons:
        console.print(f"\n{comparison.name}", style="bold", width=width)
        for line in _power_lines(comparison, effect or comparison.claimed):
            console.print(textwrap.fill(line, width, initial_indent="  ", subsequent_indent="  "))
    if not plan.comparisons:
        console.print(
            "\nNo claim or comparison will be judged, so there is no power to compute.", width=width
        )
    pilots = (comparison.pilot for comparison in plan.comparisons if comparison.spread is None)
    if pilot := next(filter(None, pilots), ""):
        console.print(
            "\nThis pilot would show the spread, and its runs count towards the whole:", width=width
        )
        console.print(pilot, soft_wrap=True)


def duration(seconds: float) -> str:
    """Write a time in the unit that suits it."""
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    if seconds < 600:
        return f"{seconds / 60:.1f} min"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _table(plan: Plan) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("", overflow="fold")
    for state in State:
        table.add_column(state.value.capitalize(), justify="right")
    if plan.forecast:
        table.add_column("Time left", justify="right")
    for name, runs in plan.rows.items():
        counts = Counter(plan.states[run.key] for run in runs)
        cells = [name, *(str(counts[state]) for state in State)]
        records = (run.folder.read() for run in runs)
        if diverged := sum(record is not None and record.status == "diverged" for record in records):
            cells[1] += f" ({diverged} diverged)"
        if plan.forecast:
            cells.append(duration(sum(plan.forecast.left.get(run.key, 0.0) for run in runs)))
        table.add_row(*map(Text, cells))
    return table


def _time_lines(plan: Plan) -> Iterator[str]:
    total = len(plan.states)
    left = sum(state is not State.DONE for state in plan.states.values())
    count = f"{left} of {total} runs {'is' if left == 1 else 'are'} left"
    forecast = plan.forecast
    if not left:
        yield "Every run is done, so the command would only check them and report."
    elif forecast is None:
        yield f"{count}. To time them, run this on one of the cluster's nodes, without the launcher."
    else:
        yield (
            f"{count}. The command will take about {duration(forecast.seconds)}: "
            f"{duration(forecast.starting)} to start, {duration(forecast.running)} for the runs, and "
            f"{duration(forecast.reporting)} to report."
        )
        yield _basis(forecast)
        yield from _caveats(plan, forecast)


def _basis(forecast: Forecast) -> str:
    """Say where the times come from."""
    costs = forecast.costs.values()
    sources = []
    if rehearsals := sum(not cost.finished_runs for cost in costs):
        sources.append(f"a few timed steps of {_count(rehearsals, 'kind')} of run")
    if finished := sum(cost.finished_runs for cost in costs):
        sources.append(f"the times of {_count(finished, 'finished run')} on this machine")
    return f"That is from {', and '.join(sources)}."


def _caveats(plan: Plan, forecast: Forecast) -> Iterator[str]:
    rows_with: dict[str, dict[str, None]] = {}
    for name, runs in plan.rows.items():
        for run in runs:
            if run.key in forecast.left:
                for caveat in forecast.costs[kind_of(run.config)].caveats:
                    rows_with.setdefault(caveat, {})[name] = None
    for caveat, names in rows_with.items():
        yield f"warning: {'; '.join(names)}: {caveat}"


def _power_lines(comparison: Comparison, effect: float) -> Iterator[str]:
    design, spread, unit = comparison.design, comparison.spread, comparison.unit
    if design.seeds < 2:
        yield "It has fewer than two pairs, and so gets no interval. Add seeds."
    if spread is None:
        yield "No stored runs with these settings show the spread between seeds, so its power is not known."
        return
    if spread.cannot_act:
        yield (
            f"No number of seeds can support it. In {spread.pairs} pairs of {spread.source}, "
            f"β's gradient is below rounding error, so the verdict is `{CANNOT_ACT}`."
        )
        return
    if design.seeds > 1:
        smallest = _number(detectable_effect(spread, design))
        placebo = " over both the baseline and the placebo" if design.placebo else ""
        yield f"{design.seeds} seeds detect a gain of {smallest}{unit}{placebo} with {POWER:.0%} power."
    if effect:
        subject = "The claimed gain" if effect == comparison.claimed else "A gain"
        chance = power(effect, spread, design)
        found = "over 99%" if chance > 0.99 else f"{chance:.0%}"
        yield f"{subject} of {effect:g}{unit} has a chance of {found}. {_needed(comparison, spread, effect)}"
    if not design.family and 1 < design.seeds < FIRM_PAIRS:
        yield f"With fewer than {FIRM_PAIRS} pairs, `supported` is only provisional."
    yield _spread_line(spread, unit)


def _needed(comparison: Comparison, spread: Spread, effect: float) -> str:
    """Say how many seeds would detect the effect with the usual power."""
    design = comparison.design
    seeds = seeds_needed(effect, spread, design)
    if seeds is None:
        if spread.folds or spread.row_error > effect / 3:
            return f"The {'data' if spread.folds else 'test'} set is too small for any number of seeds."
        return f"Even {MAX_SEEDS:,} seeds would be too few."
    if not comparison.plan_is_fixed or design.planned is None:
        return f"It needs {seeds:,} seeds."
    added = seeds_needed(effect, spread, design, keep_plan=True)
    if added == design.planned:
        return f"It needs {seeds:,} seeds, and {design.planned} are planned."
    count = f"{added:,}" if added else f"over {MAX_SEEDS:,}"
    return f"It needs {seeds:,} seeds in a new plan, or {count} under the standing plan of {design.planned}."


def _spread_line(spread: Spread, unit: str) -> str:
    """Say where the spread comes from, with the 95% confidence interval of its SD."""
    freedom = spread.pairs * max(spread.folds, 1) - 1
    low, high = (spread.sd * math.sqrt(freedom / chdtri(freedom, tail)) for tail in (0.025, 0.975))
    between = "folds" if spread.folds else "seeds"
    line = (
        f"The paired difference has an SD of {_number(spread.sd)}{unit} between {between}, in {spread.pairs} "
        f"pairs of {spread.source}. That is rough: it may be from {_number(low)} to {_number(high)}."
    )
    if spread.row_error:
        line += f" The {spread.rows:,} test rows add an error of {_number(spread.row_error)}."
    return line


def _number(value: float) -> str:
    """Round to two significant digits, as a spread is not known better."""
    return f"{float(f'{value:.2g}'):g}"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
