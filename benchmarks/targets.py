"""What watching may cost, and what it does cost, on GPT-2 and SmolLM2-135M. Run it by `watching.py --parts targets`.

Each ratio includes opening the block and making the report. A row's first call on a model is left out.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from contenders import STORING, Run, Storing, decode_by_hand, generate, watched
from harness import in_fresh_process, peak_mib, seconds, time_ratios
from transformers import AutoModelForCausalLM
from workloads import GPT2, SMOL, random_ids

import headwalk as hw

STATS = {"defaults": None, "Sinks": [hw.Sinks()]}
MOST_EXTRA_MIB = 150


@dataclass(frozen=True)
class Sizes:
    prompt: int = 48
    batch: tuple[int, int] = (16, 64)
    text: int = 1024
    texts: int = 3
    generation: tuple[int, int] = (64, 48)
    long: int = 8192
    max_rows: int = 256
    # None is all. Every layer costs the same, and the long input would take many minutes on all.
    layers: int | None = None
    long_layers: int = 3


def load(name: str, layers: int | None) -> torch.nn.Module:
    cut = {} if layers is None else {"num_hidden_layers": layers}
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **cut).eval()


def print_row(
    title: str,
    plain: Run,
    watch: Callable[[list | None], object],
    targets: dict[str, float],
    rounds: int,
    others: dict[str, Run] | None = None,
) -> None:
    """`watch` takes the statistics. Other libraries get a third of the rounds."""
    runs = {label: partial(watch, STATS[label]) for label in targets}
    base, ratios = time_ratios(plain, runs, rounds, warms_up=False)
    if others:
        ratios |= time_ratios(plain, others, max(1, rounds // 3), warms_up=False)[1]
    cells = dict.fromkeys((*STATS, *STORING), "-") | {
        label: f"{ratio:.2f}x" for label, ratio in ratios.items()
    }
    for label, target in targets.items():
        cells[label] += f" ({target}x{', MISSED' if round(ratios[label], 2) > target else ''})"
    print(f"  {title:40} {base:6.2f} s", *(f"{cell:>21}" for cell in cells.values()), flush=True)


def short_and_middle(whole: torch.nn.Module, storing: Storing, sizes: Sizes) -> None:
    model = whole.base_model
    for title, shape, backend, targets, rounds in (
        (f"One prompt of {sizes.prompt} tokens", (1, sizes.prompt), "auto", (1.5, 1.2), 15),
        ("{} x {}".format(*sizes.batch), sizes.batch, "auto", (1.3, 1.1), 3),
        (f"1 x {sizes.text:,}, eager", (1, sizes.text), "torch", (1.6, 1.2), 3),
    ):
        ids = random_ids(*shape)
        plain = partial(model, ids, use_cache=False)
        watch = partial(watched, model, plain, backend=backend)
        print_row(title, plain, watch, dict(zip(STATS, targets, strict=True)), rounds, storing.forward(ids))


def data_set(model: torch.nn.Module, sizes: Sizes) -> None:
    ids = random_ids(sizes.texts, sizes.text)

    def plain() -> None:
        for row in ids.split(1):
            model(row, use_cache=False)

    def profile(stats: list | None, count: int = sizes.texts) -> hw.Report:
        inputs = ids[:count].tolist()
        return hw.profile(model, inputs, stats=stats, backend="compiled", batch_size=1, progress=False)

    compiling = {}
    # Sinks goes first, since the defaults may use what was compiled for it.
    for label in reversed(STATS):
        one_input = partial(profile, STATS[label], 1)
        compiling[label] = seconds(one_input) - seconds(one_input)
    title = f"profile of {sizes.texts} x {sizes.text:,}, compiled"
    print_row(title, plain, profile, {"defaults": 1.35, "Sinks": 1.15}, 1)
    print(
        "    Compiling, from an empty cache: {Sinks:.0f} s for Sinks, {defaults:.0f} s more for the defaults".format(
            **compiling
        )
    )


def decoding(whole: torch.nn.Module, storing: Storing, sizes: Sizes) -> None:
    prompt, new = sizes.generation
    ids = random_ids(1, prompt)
    plain, targets = partial(generate, whole, ids, new), {"defaults": 1.3, "Sinks": 1.15}
    others = storing.generate(ids, new)
    print_row(f"generate of {prompt} + {new}", plain, partial(watched, whole, plain), targets, 2, others)
    plain, targets = partial(decode_by_hand, whole, ids, new), {"defaults": 1.5, "Sinks": 1.25}
    print_row("The same in a loop of one's own", plain, partial(watched, whole, plain), targets, 2)


def long_input(name: str, sizes: Sizes) -> None:
    model = load(name, sizes.long_layers).base_model
    plain = partial(model, random_ids(1, sizes.long), use_cache=False)
    exact = {"defaults": 1.9, "Sinks": 1.4}
    rows = {
        "exact, eager": (dict(backend="torch"), exact),
        "exact, compiled": (dict(backend="compiled"), exact),
        f"max_rows={sizes.max_rows}": (dict(backend="torch", max_rows=sizes.max_rows), {"defaults": 1.15}),
    }
    for label, (options, targets) in rows.items():
        watched(model, partial(model, random_ids(1, sizes.long // 2), use_cache=False), **options)
        title = f"{sizes.long:,} on {sizes.long_layers} layers, {label}"
        print_row(title, plain, partial(watched, model, plain, **options), targets, 1)


@torch.no_grad()
def extra_mib(name: str, sizes: Sizes, frees_at_once: bool) -> float:
    """In a fresh process, since memory that earlier rows have freed would serve this one."""
    model = load(name, sizes.long_layers).base_model
    watched(model, partial(model, random_ids(1, sizes.prompt)))
    plain = partial(model, random_ids(1, sizes.long), use_cache=False)
    base = peak_mib(plain, frees_at_once)
    return peak_mib(partial(watched, model, plain, backend="torch"), frees_at_once) - base


@torch.no_grad()
def on_model(name: str, sizes: Sizes) -> None:
    print(f"\n{name:42} {'plain':>8}", *(f"{label:>21}" for label in (*STATS, *STORING)), flush=True)
    whole = load(name, sizes.layers)
    storing, ids = Storing(whole), random_ids(1, sizes.prompt)
    hw.profile(whole.base_model, ids.tolist(), progress=False)
    watched(whole, partial(generate, whole, ids, 2))
    for run in (*storing.forward(ids).values(), *storing.generate(ids, 2).values()):
        run()
    short_and_middle(whole, storing, sizes)
    decoding(whole, storing, sizes)
    data_set(whole.base_model, sizes)
    # GPT-2 has only 1,024 positions.
    if name == SMOL:
        long_input(name, sizes)


def print_targets() -> None:
    print("Over the plain call, with each target in brackets. The other libraries store the patterns.")
    for name in (GPT2, SMOL):
        with tempfile.TemporaryDirectory() as empty_cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
            in_fresh_process(on_model, name, Sizes())
    for label, frees_at_once in (("in use", True), ("with what the allocator keeps", False)):
        extra = in_fresh_process(extra_mib, SMOL, Sizes(), frees_at_once)
        missed = "" if extra < MOST_EXTRA_MIB else ", MISSED"
        print(
            f"    Extra memory of the exact defaults, {label}: {extra:+.0f} MiB (under {MOST_EXTRA_MIB}{missed})"
        )
