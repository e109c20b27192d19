"""Which Triton kernels earn their keep on a GPU, for a random-weight model with Llama-3-8B's layers in bf16.

The contenders are the backends "torch" (eager), "triton" and "compiled", and `Sinks` as fused attention calls, by
"flash" or "cudnn". Each has a process and a share of the time, so a crash or a hang loses only its own later figures.
It needs no network. `--tiny` tries it out on a CPU, in Triton's interpreter, where the times mean nothing
and cudnn fails.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from gpu_figures import GRAMS, KERNELS, WHOLE_SWEEP, measure
from harness import machine

WINNING_MARGIN = 1.3
PARTS = (*KERNELS, GRAMS, WHOLE_SWEEP)
# In the order in which they run. Time that one does not use goes to those after it.
SHARES_OF_TIME = {"flash": 2, "cudnn": 2, "torch": 6, "triton": 7, "compiled": 7}
TINY = dict(device="cpu", width=32, head_size=16, layers=2, tokens=[24], max_rows=4, new_tokens=2, rounds=1)
# By setting and row, and then by contender.
Figures = dict[tuple[str, str], dict[str, dict]]


def run_contenders(options: argparse.Namespace) -> tuple[Figures, list[str]]:
    """The figures, and what became of each contender that did not finish."""
    deadline = time.monotonic() + options.seconds
    waiting = {name: SHARES_OF_TIME[name] for name in options.contenders}
    figures: Figures = {}
    stops = []
    for name in options.contenders:
        allowed = (deadline - time.monotonic()) * waiting[name] / sum(waiting.values())
        del waiting[name]
        print(f"Running {name}, for at most {allowed:.0f} s.", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "figures.jsonl"
            path.touch()
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, options, path))
            process.start()
            process.join(allowed)
            if process.is_alive():
                process.kill()
                process.join()
                stops.append(f"{name} was stopped after {allowed:.0f} s. Try --contenders {name}.")
            elif process.exitcode:
                stops.append(f"{name} ended with status {process.exitcode}.")
            for figure in map(json.loads, path.read_text().splitlines()):
                figures.setdefault((figure["setting"], figure["row"]), {})[name] = figure
    return figures, stops


def cell(figure: dict | None) -> str:
    if figure is None:
        return "-"
    if "seconds" not in figure:
        return "failed"
    if "plain" in figure:
        return f"{figure['seconds'] / figure['plain']:.2f}x {figure['mib']:+.0f} MiB"
    return f"{figure['seconds'] * 1000:.2f} ms" + ("" if figure["agrees"] else " WRONG")


def margin(row: dict[str, dict]) -> float | None:
    """How many times as fast Triton is as the best of the others. Only right results count."""
    times = {name: figure["seconds"] for name, figure in row.items() if figure.get("agrees")}
    own = times.pop("triton", None)
    return min(times.values()) / own if own and times else None


def verdict(kernel: str, figures: Figures) -> str:
    rows = {setting: row for (setting, name), row in figures.items() if name == kernel}
    margins = {setting: found for setting, row in rows.items() if (found := margin(row)) is not None}
    wins = [setting for setting, found in margins.items() if found >= WINNING_MARGIN]
    if not margins:
        return "not judged"
    text = f"wins at {'; '.join(wins)}" if wins else "does not win"
    lacking = [
        name
        for name in ("torch", "triton", "compiled")
        if not all(row.get(name, {}).get("agrees") for row in rows.values())
    ]
    return f"{text} (but {' and '.join(lacking)} gave no right result somewhere)" if lacking else text


def print_figures(figures: Figures, contenders: list[str]) -> None:
    print("Times are for one layer. Ratios and memory are for the whole model, over its plain call.")
    for setting in dict.fromkeys(setting for setting, _ in figures):
        print(f"\n{setting:26}", *(f"{name:>17}" for name in contenders), "  Triton's margin")
        for name in (*PARTS, "Sinks", "defaults"):
            if row := figures.get((setting, name)):
                won = "" if (found := margin(row)) is None else f"  {found:.2f}x"
                print(f"  {name:24}", *(f"{cell(row.get(each)):>17}" for each in contenders), won)
    print()
    for contender in contenders:
        own = [row[contender] for row in figures.values() if contender in row]
        extra = sum(figure["first"] - figure["seconds"] for figure in own if "first" in figure)
        print(f"{contender}: first calls took {extra:.0f} s more than repeated ones, compiling included")
        for figure in (figure for figure in own if "note" in figure):
            print(f"  {figure['setting']}, {figure['row']}: {figure['note']}")
    print(f"\nWhich Triton kernels win by {WINNING_MARGIN}x over the best other contender:")
    for kernel in PARTS:
        print(f"  {kernel:20} {verdict(kernel, figures)}")


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=SHARES_OF_TIME, default=list(SHARES_OF_TIME))
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 32768])
    parser.add_argument("--max-rows", type=int, default=256, help="in the sampled runs")
    parser.add_argument("--new-tokens", type=int, default=64, help="to generate; 0 for none")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=550, help="for all the contenders together")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    if parser.parse_args().tiny:
        os.environ["TRITON_INTERPRET"] = "1"
        parser.set_defaults(**TINY)
    return parser.parse_args()


if __name__ == "__main__":
    options = parsed_options()
    figures, stops = run_contenders(options)
    print(f"{machine()}\n{options.layers} layers of width {options.width}, bf16")
    print_figures(figures, options.contenders)
    for stop in stops:
        print(stop)
    has_failed = any("seconds" not in figure for row in figures.values() for figure in row.values())
    sys.exit(bool(stops) or has_failed)
