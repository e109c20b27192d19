"""Times every statistic, edit, experiment and command, small and large, and prints them worst first.

Each figure is a ratio to the plain model calls that the job cannot do without. jobs.py and commands.py have the rows.
A first call is the first on that model, in a process that has used headwalk before. A command pays for everything.
"""

import argparse
import re
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from commands import COMMANDS, ONE_SIZE, run_bare_script, run_command, write_files
from harness import machine, seconds
from jobs import ROWS
from transformers.utils import logging
from workloads import SIZES, Size, Text

import headwalk as hw

# A first call is shown apart if it takes this many times as long as a repeated one.
_APART = 1.5
# With fewer, one pause of the garbage collector would be the median.
_LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Timing:
    plain: float
    ratio: float
    first_ratio: float | None = None


def time_job(name: str, size: Size, budget: float) -> Timing:
    """Repeats the job between two plain calls, until it has had `budget` seconds and a few rounds."""
    job = ROWS[name](size)
    job.plain()
    first = seconds(job.run)
    plains, ratios, spent = [seconds(job.plain)], [], 0.0
    while len(ratios) < (_LEAST_ROUNDS if budget else 1) or spent < budget:
        taken = seconds(job.run)
        plains.append(seconds(job.plain))
        ratios.append(taken / statistics.mean(plains[-2:]) / job.calls)
        spent += taken + plains[-1]
    plain = statistics.median(plains) * job.calls
    return Timing(plain, statistics.median(ratios), first / plain)


def time_command(name: str, folder: Path, size: Size) -> Timing:
    plain = seconds(partial(run_bare_script, name, folder))
    return Timing(plain, seconds(partial(run_command, name, folder, size)) / plain)


def rows_at(size: Size, pattern: str, budget: float) -> Iterator[tuple[str, Callable[[], Timing]]]:
    for name in ROWS:
        if re.search(pattern, name):
            yield name, partial(time_job, name, size, budget)
    commands = [name for name in COMMANDS if re.search(pattern, name)]
    if size is SIZES["large"]:
        commands = [name for name in commands if name not in ONE_SIZE]
    if commands:
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), size)
            for name in commands:
                yield name, partial(time_command, name, Path(folder), size)


def line(name: str, size: str, timing: Timing) -> str:
    text = f"{timing.ratio:6.2f}x  {name:36} {size:6} plain {timing.plain * 1000:5.0f} ms"
    if timing.first_ratio is not None and timing.first_ratio > _APART * timing.ratio:
        text += f"   first call {timing.first_ratio:.1f}x"
    return text


@torch.no_grad()
def main(pattern: str, sizes: dict[str, Size], budget: float) -> list[str]:
    """Returns the rows that failed."""
    warm_up = Text(Size(layers=1, inputs=1, tokens=16, edges=0))
    hw.profile(warm_up.model, warm_up.inputs, progress=False)
    timings, failures = {}, []
    for size_name, size in sizes.items():
        for name, measure in rows_at(size, pattern, budget):
            try:
                timings[name, size_name] = measure()
            except Exception as error:
                failures.append(f"FAILED  {name}, {size_name}: {type(error).__name__}: {error}")
            else:
                print(line(name, size_name, timings[name, size_name]), file=sys.stderr, flush=True)
    print(f"\n{machine()}")
    for size_name, size in sizes.items():
        print(
            f"{size_name}: {size.layers} layers, {size.inputs} x {size.tokens} tokens or {size.edges:,} edges"
        )
    for (name, size_name), timing in sorted(timings.items(), key=lambda item: -item[1].ratio):
        print(line(name, size_name, timing))
    for failure in failures:
        print(failure)
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows' names")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--seconds", type=float, default=0.6, help="how long to repeat each row for")
    options = parser.parse_args()
    if not any(re.search(options.pattern, name) for name in (*ROWS, *COMMANDS)):
        parser.error(f"No row matches {options.pattern!r}.")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", category=hw.HeadwalkWarning)
    sys.exit(bool(main(options.pattern, {name: SIZES[name] for name in options.sizes}, options.seconds)))
