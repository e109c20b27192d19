"""What edits cost over a plain GPT-2 forward at 1,024 tokens, and how routing's training memory grows."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from harness import in_fresh_process, machine, peak_mib, time_ratios
from own_code import BoostSpan
from transformers import AutoModel, LlamaConfig, LlamaModel

import headwalk as hw

EDITS = {
    "drop the first token": hw.AblateSink(),
    "scale a token": hw.ScaleToken(1, 2.0),
    "renormalise": hw.AblateSink(mode="renormalize"),
    "find and drop the sink": hw.AblateSink("sink"),
    "a user's edit to the scores": BoostSpan(),
}


def runner(model: torch.nn.Module, ids: torch.Tensor, edit: object = None) -> Callable[[], object]:
    @torch.no_grad()
    def run() -> object:
        with nullcontext() if edit is None else hw.intervene(model, edit):
            return model(ids, use_cache=False)

    return run


def routing_memory(length: int) -> float:
    sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=8)
    model = LlamaModel(LlamaConfig(**sizes, vocab_size=1000, max_position_embeddings=4096)).requires_grad_(
        False
    )
    routing = hw.CrossHeadRouting(model)

    def step(length: int) -> None:
        with hw.intervene(model, routing):
            model(torch.randint(1000, (1, length)), use_cache=False).last_hidden_state.sum().backward()

    step(16)
    return peak_mib(lambda: step(length))


def main() -> None:
    print(machine())
    gpt2 = AutoModel.from_pretrained("openai-community/gpt2").eval()
    ids = torch.randint(50257, (1, 1024), generator=torch.Generator().manual_seed(0))
    seconds, ratios = time_ratios(
        runner(gpt2, ids), {name: runner(gpt2, ids, e) for name, e in EDITS.items()}, 5
    )
    print(f"GPT-2 without the unembedding, 1 x 1,024: plain {seconds:.2f} s")
    for name, ratio in ratios.items():
        print(f"  {name}: {ratio:.2f}x")
    for length in (512, 1024, 2048, 4096):
        print(
            f"Routing, one training step at {length} tokens: {in_fresh_process(routing_memory, length):.0f} MiB"
        )


if __name__ == "__main__":
    main()
