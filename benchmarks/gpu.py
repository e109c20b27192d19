"""What watching costs on a GPU, for a random-weight model with Llama-3-8B's layers. Needs no network."""

import argparse
from functools import partial

import torch
from contenders import watched
from harness import MIB, machine, time_ratios
from transformers import LlamaConfig, LlamaModel

import headwalk as hw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--layers", type=int, default=8)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--device", default="cuda")
options = parser.parse_args()
torch.set_grad_enabled(False)

heads = options.width // 128
sizes = dict(
    hidden_size=options.width, intermediate_size=options.width * 7 // 2, num_hidden_layers=options.layers
)
config = LlamaConfig(
    **sizes,
    num_attention_heads=heads,
    num_key_value_heads=max(1, heads // 4),
    vocab_size=1000,
    max_position_embeddings=options.tokens,
)
with torch.device(options.device):
    model, ids = LlamaModel(config).bfloat16().eval(), torch.randint(1000, (1, options.tokens))


def peak(run: partial) -> float:
    if not ids.is_cuda:
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() / MIB


plain = partial(model, ids, use_cache=False)
runs = {
    f"{label}, backend={backend}": partial(watched, model, plain, stats, backend)
    for backend in ("auto", "torch")
    for label, stats in (("Sinks", [hw.Sinks()]), ("defaults", None))
}
seconds, ratios = time_ratios(plain, runs, 7)
print(f"{machine()}\n{options.layers} layers, {options.tokens} tokens, bf16: plain {seconds * 1000:.1f} ms")
for label, run in runs.items():
    print(
        f"  {label:26} {ratios[label]:.2f}x {peak(run) - peak(plain):+.0f} MiB, ran {run().protocol['backend']}"
    )
