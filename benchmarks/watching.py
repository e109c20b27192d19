"""What watching costs on a CPU, beside the alternatives, over a plain sdpa forward without the unembedding."""

import argparse
import time
from functools import partial

import torch
from contenders import contenders, floors, watched
from harness import in_fresh_process, machine, peak_mib, time_ratios
from targets import print_targets
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel
from transformers.utils import logging
from workloads import GPT2, SMOL, random_ids

import headwalk as hw

logging.set_verbosity_error()
logging.disable_progress_bar()
torch.set_grad_enabled(False)


def side_by_side(name: str, shape: tuple[int, int], rounds: int, overrides: dict) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **overrides).eval()
    plain, runs = contenders(model, random_ids(*shape), patterns_fit=shape[1] <= 1024)
    seconds, ratios = time_ratios(plain, runs, rounds)
    base = peak_mib(plain)
    print(f"\n{name} {overrides or ''}, {shape[0]} x {shape[1]}: plain {seconds:.2f} s, {base:.0f} MiB")
    print("  floor: Sinks {:.2f}x, defaults {:.2f}x".format(*floors(model, shape[1])))
    for label, run in runs.items():
        print(f"  {label:42} {ratios[label]:.2f}x {peak_mib(run) - base:+6.0f} MiB", flush=True)


def llama(heads: int, width: int, layers: int, **sizes: int) -> LlamaModel:
    shape = dict(num_attention_heads=heads, hidden_size=width, num_hidden_layers=layers, **sizes)
    return LlamaModel(LlamaConfig(**shape, vocab_size=1000, max_position_embeddings=32768)).eval()


def first_use(name: str, watch: bool) -> tuple[float, float]:
    """Seconds and MiB at 8,192 tokens, with the first call's checks and forms."""
    if name == SMOL:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).base_model
    else:
        model = llama(8, 512, 4, intermediate_size=1024)
    model(random_ids(1, 16))
    plain, start = partial(model, random_ids(1, 8192), use_cache=False), time.perf_counter()
    mib = peak_mib(partial(watched, model, plain) if watch else plain)
    return time.perf_counter() - start, mib


def long_memory() -> None:
    for name in ("8-head Llama", SMOL):
        (seconds, plain), (longer, watching) = (
            in_fresh_process(first_use, name, watch) for watch in (False, True)
        )
        print(f"\n{name}, 1 x 8192, first use: plain {seconds:.0f} s, {plain:.0f} MiB")
        print(f"  defaults {longer / seconds:.2f}x {watching - plain:+.0f} MiB")


def wide_layer() -> None:
    model = llama(32, 4096, 1, intermediate_size=14336, num_key_value_heads=8)
    plain = partial(model, random_ids(1, 1024), use_cache=False)
    runs = {"Sinks": partial(watched, model, plain, [hw.Sinks()]), "defaults": partial(watched, model, plain)}
    seconds, ratios = time_ratios(plain, runs, 3)
    base = peak_mib(plain)
    print(f"\nOne layer of Llama-3-8B's shape, 1 x 1024: plain {seconds:.2f} s, {base:.0f} MiB")
    for label, run in runs.items():
        print(f"  {label} {ratios[label]:.2f}x {peak_mib(run) - base:+.0f} MiB")


def reach() -> None:
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=3).base_model
    plain = partial(model, random_ids(1, 4096), use_cache=False)
    runs = {}
    for stat in (hw.Sinks(), hw.Distance(), hw.Coverage(256), hw.Coverage([64, 256, 1024])):
        runs[repr(stat)] = partial(watched, model, plain, [stat], backend="torch")
        runs[f"{stat!r}, max_rows=256"] = partial(watched, model, plain, [stat], max_rows=256)

    def under_a_window() -> None:
        with hw.intervene(model, hw.Knockout(None, ~(hw.recent(60) | slice(0, 4)))):
            plain()

    seconds, ratios = time_ratios(plain, runs | {"StreamingLLM's mask": under_a_window}, 5)
    print(f"\n{SMOL} on 3 layers, 1 x 4096: plain {seconds:.2f} s")
    for label, ratio in ratios.items():
        print(f"  {label:60} {ratio:.2f}x")


def first_transport(heads: int, groups: int, size: int) -> str:
    model = llama(heads, heads * size, 1, intermediate_size=64, num_key_value_heads=groups).bfloat16()
    plain = partial(model, random_ids(1, 64), use_cache=False)
    plain()
    start = time.perf_counter()
    mib = peak_mib(partial(watched, model, plain, [hw.Transport()]), repeatable=False)
    return f"{heads} heads of {size} in {groups} groups: {time.perf_counter() - start:.0f} s, {mib:.0f} MiB"


def many_heads() -> None:
    print("\nThe first call of Transport on one layer in bf16, 1 x 64")
    for shape in ((32, 8, 128), (64, 8, 128), (64, 64, 128), (96, 96, 64), (128, 8, 64)):
        print(" ", in_fresh_process(first_transport, *shape), flush=True)


PARTS = {
    "targets": (print_targets,),
    "1024": (side_by_side, GPT2, (1, 1024), 3, {}),
    # Every layer costs the same, and all thirty would take hours here.
    "8192": (side_by_side, SMOL, (1, 8192), 1, {"num_hidden_layers": 3}),
    "memory": (long_memory,),
    "wide": (wide_layer,),
    "reach": (reach,),
    "heads": (many_heads,),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    print(machine(), flush=True)
    for part in parser.parse_args().parts:
        in_fresh_process(*PARTS[part])
