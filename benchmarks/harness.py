"""Side-by-side timing and peak memory."""

import ctypes
import gc
import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

MIB = 2**20


def machine() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_ratios(
    plain: Callable[[], object], others: dict[str, Callable[[], object]], rounds: int, warms_up: bool = True
) -> tuple[float, dict[str, float]]:
    """The plain run's median seconds, and each other's median ratio to the plain runs on either side of it."""
    if warms_up:
        for run in (plain, *others.values()):
            seconds(run)
    plains, ratios = [seconds(plain)], {name: [] for name in others}
    for _ in range(rounds):
        for name, run in others.items():
            taken = seconds(run)
            plains.append(seconds(plain))
            ratios[name].append(taken / statistics.mean(plains[-2:]))
    return statistics.median(plains), {name: statistics.median(values) for name, values in ratios.items()}


def _status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_so_far_mib() -> float:
    return _status("VmHWM") / MIB


def peak_mib(run: Callable[[], object], repeatable: bool = True) -> float:
    """How far `run()` raises resident memory. Linux only. It slows later allocations, so take times first."""
    libc = ctypes.CDLL(None)
    # With a fixed mmap threshold, freed tensors go back to the system and the peak is repeatable.
    if repeatable:
        libc.mallopt(-3, 2**17)
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    run()
    return (_status("VmHWM") - before) / MIB


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
