"""What watching costs on a GPU, for a random-weight model with Llama-3-8B's layers. Needs no network.

A smoke test without one: --device cpu --width 256 --layers 2 --tokens 64 --long-tokens 512 --new-tokens 4 --rounds 1
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from harness import MIB, machine, time_ratios
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, LlamaConfig

import headwalk as hw

Run = Callable[[], object]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=4096, help="in the prefill")
parser.add_argument("--prompt-tokens", type=int, default=512, help="before decoding")
parser.add_argument("--new-tokens", type=int, default=128)
parser.add_argument("--long-tokens", type=int, default=32768, help="in the long runs")
parser.add_argument("--max-rows", type=int, default=256)
parser.add_argument("--layers", type=int, default=8)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--kernels", type=int, default=16, help="how many to list")
parser.add_argument("--device", default="cuda")
options = parser.parse_args()
torch.set_grad_enabled(False)
torch.manual_seed(0)

heads = options.width // 128
config = LlamaConfig(
    hidden_size=options.width,
    intermediate_size=options.width * 7 // 2,
    num_hidden_layers=options.layers,
    num_attention_heads=heads,
    num_key_value_heads=max(1, heads // 4),
    vocab_size=1000,
    max_position_embeddings=max(
        options.tokens, options.long_tokens, options.prompt_tokens + options.new_tokens
    ),
)
with torch.device(options.device):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
on_gpu = model.device.type == "cuda"


def ids(count: int) -> torch.Tensor:
    return torch.randint(3, 1000, (1, count), device=model.device)


def watched(run: Run, **settings: object) -> hw.Report:
    with hw.watch(model, **settings) as probe:
        run()
    return probe.report()


def peak_mib(run: Run) -> float:
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() / MIB


def kernel_times(run: Run) -> tuple[Counter[str], Counter[str]]:
    """Each kernel's microseconds and launches. Without a GPU, each operator's."""
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        run()
        if on_gpu:
            torch.cuda.synchronize()
    times, launches = Counter(), Counter()
    for event in profiler.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            times[event.key] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
            launches[event.key] += event.count
    return times, launches


def print_shares(plain: Run, run: Run) -> None:
    (plain_times, plain_launches), (times, launches) = kernel_times(plain), kernel_times(run)
    if not times.total():
        print("  The profiler saw no kernels.")
        return
    print(f"  Of the defaults' {times.total() / 1000:.1f} ms in {'kernels' if on_gpu else 'operators'}:")
    print(
        f"    {plain_times.total() / times.total():6.1%} {plain_launches.total():7} launches  the model's own"
    )
    for name, added in (times - plain_times).most_common(options.kernels):
        print(
            f"    {added / times.total():6.1%} {launches[name] - plain_launches[name]:+7} launches  {name[:80]}"
        )


def compare(
    title: str, plain: Run, backends: tuple[str, ...] = ("auto", "torch"), **settings: object
) -> None:
    runs = {
        f"{label}, backend={backend}": partial(watched, plain, stats=stats, backend=backend, **settings)
        for backend in backends
        for label, stats in (("Sinks", [hw.Sinks()]), ("defaults", None))
    }
    seconds, ratios = time_ratios(plain, runs, options.rounds)
    print(f"\n{title}: plain {seconds * 1000:.1f} ms")
    for label, run in runs.items():
        memory = f" {peak_mib(run) - peak_mib(plain):+.0f} MiB" if on_gpu else ""
        print(f"  {label:26} {ratios[label]:.2f}x{memory}, ran {run().protocol['backend']}", flush=True)
    print_shares(plain, runs["defaults, backend=auto"])


print(f"{machine()}\n{options.layers} layers of width {options.width}, bf16")
prefill = partial(model, use_cache=False, logits_to_keep=1)
lengths = dict(min_new_tokens=options.new_tokens, max_new_tokens=options.new_tokens)
compare(f"Prefill of {options.tokens} tokens", partial(prefill, ids(options.tokens)))
compare(
    f"Decoding {options.prompt_tokens} + {options.new_tokens} tokens",
    partial(model.generate, ids(options.prompt_tokens), do_sample=False, pad_token_id=0, **lengths),
)
compare(
    f"Prefill of {options.long_tokens} tokens, max_rows={options.max_rows}",
    partial(prefill, ids(options.long_tokens)),
    max_rows=options.max_rows,
)
# At this length the PyTorch path would take minutes.
compare(f"Prefill of {options.long_tokens} tokens", partial(prefill, ids(options.long_tokens)), ("auto",))
