"""What watching costs, over the same model's plain sdpa forward without the unembedding."""

from collections.abc import Callable

import torch
from harness import machine, peak_mib, time_ratios
from transformers import AutoModel, LlamaConfig, LlamaModel

import headwalk as hw


def runner(model: torch.nn.Module, ids: torch.Tensor, stats: str | None) -> Callable[[], object]:
    @torch.no_grad()
    def run() -> object:
        if stats is None:
            return model(ids, use_cache=False)
        with hw.watch(model, stats=[hw.Sinks()] if stats == "Sinks" else None) as probe:
            model(ids, use_cache=False)
        return probe.report()

    return run


def small_llama(stats: str | None) -> Callable[[], object]:
    sizes = dict(hidden_size=512, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=8)
    model = LlamaModel(LlamaConfig(**sizes, vocab_size=1000, max_position_embeddings=8192)).eval()
    runner(model, torch.randint(1000, (1, 16)), None)()
    return runner(model, torch.randint(1000, (1, 8192)), stats)


def main() -> None:
    print(machine())
    gpt2 = AutoModel.from_pretrained("openai-community/gpt2").eval()
    for shape in ((16, 64), (1, 1024)):
        ids = torch.randint(50257, shape, generator=torch.Generator().manual_seed(0))
        seconds, ratios = time_ratios(
            runner(gpt2, ids, None), {s: runner(gpt2, ids, s) for s in ("Sinks", "defaults")}, 3
        )
        print(
            f"GPT-2, {shape}: plain {seconds:.2f} s;",
            *(f"{n} {r:.2f}x" for n, r in ratios.items()),
        )
    plain, watched = peak_mib(small_llama, None), peak_mib(small_llama, "defaults")
    print(f"8-head Llama, 1 x 8192: plain peak {plain:.0f} MiB; defaults {watched - plain:+.0f} MiB")


if __name__ == "__main__":
    main()
