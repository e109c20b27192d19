"""What watching a model decode costs on a CPU, report included, beside other ways to get the same steps' attention."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from contenders import Run, Storing, decode_by_hand, generate, watched
from harness import MIB, in_fresh_process, machine, peak_mib, time_ratios
from transformers import AutoModelForCausalLM, DynamicCache
from workloads import GPT2, SMOL, random_ids
from written_decoder import WrittenDecoder

import headwalk as hw

PROMPT, NEW = 64, 48
LONG_PROMPT, TURN, TURNS, SINKS = 512, 16, 3, 4


@torch.no_grad()
def side_by_side(name: str) -> None:
    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), random_ids(1, PROMPT)
    storing = Storing(model)
    plain, by_hand = (partial(decode, model, ids, NEW) for decode in (generate, decode_by_hand))
    in_lens = partial(storing.bridge.generate, ids, NEW, do_sample=False, stop_at_eos=False, verbose=False)

    def edited(stats: list | None) -> object:
        with hw.intervene(model, hw.AblateSink()):
            return watched(model, plain, stats)

    def both(label: str, run: Callable[[list | None], object]) -> dict[str, Run]:
        return {f"{label}, defaults": partial(run, None), f"{label}, Sinks": partial(run, [hw.Sinks()])}

    generating = both("generate", partial(watched, model, plain)) | both("generate under AblateSink", edited)
    others = {"TransformerLens's generate, defaults": partial(watched, storing.bridge, in_lens)}
    others |= storing.generate(ids, NEW)
    looping = both("a loop of one's own", partial(watched, model, by_hand))
    seconds, ratios = time_ratios(plain, generating, 3)
    ratios |= time_ratios(by_hand, looping, 3, warms_up=False)[1] | time_ratios(plain, others, 1)[1]
    print(f"\n{name}, {PROMPT} + {NEW} tokens: plain {seconds:.2f} s")
    for label, ratio in ratios.items():
        print(f"  {label:42} {ratio:.2f}x", flush=True)


def chat(model: torch.nn.Module, ids: torch.Tensor) -> None:
    """Each turn is answered from its own copy of one system prompt's cache."""
    system = model(ids, use_cache=True, logits_to_keep=1).past_key_values
    for turn in random_ids(TURNS, TURN):
        text = torch.cat([ids, turn[None]], 1)
        generate(model, text, NEW // TURNS, past_key_values=copy.deepcopy(system))


def evict_by_head(cache: DynamicCache, step: int) -> None:
    """After the prompt, each KV head keeps the half of its keys that have the smallest norms."""
    for layer in cache.layers if step == 0 else ():
        norms = layer.keys.norm(dim=-1, keepdim=True)
        kept = norms.topk(norms.shape[2] // 2, 2, largest=False).indices.expand(
            -1, -1, -1, layer.keys.shape[3]
        )
        layer.keys, layer.values = layer.keys.gather(2, kept), layer.values.gather(2, kept)


def evict_oldest(cache: DynamicCache, step: int) -> None:
    """As StreamingLLM does, at every step."""
    for layer in cache.layers:
        layer.keys, layer.values = (
            torch.cat([part[:, :, :SINKS], part[:, :, SINKS + 1 :]], 2) for part in (layer.keys, layer.values)
        )


def decode_and_evict(
    model: torch.nn.Module, ids: torch.Tensor, evict: Callable[[DynamicCache, int], None]
) -> None:
    cache, positions = DynamicCache(), torch.arange(ids.shape[1])[None]
    for step in range(NEW):
        logits = model(ids, past_key_values=cache, position_ids=positions, logits_to_keep=1).logits
        ids, positions = logits.argmax(-1), positions[:, -1:] + 1
        evict(cache, step)


def knocked_out(model: torch.nn.Module, run: Run) -> None:
    with hw.intervene(model, hw.Knockout(None, slice(SINKS, TURN))):
        run()


@torch.no_grad()
def followed_caches(name: str) -> None:
    """Each row is a ratio over the same decoding with no block."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    ids, written = random_ids(1, LONG_PROMPT), WrittenDecoder(model.config).eval()
    ways = {
        "generate": (model, partial(generate, model, ids, NEW)),
        "a chat on a copied system prompt": (model, partial(chat, model, ids)),
        "one eviction, by head": (model, partial(decode_and_evict, model, ids, evict_by_head)),
        "an eviction at every step": (model, partial(decode_and_evict, model, ids, evict_oldest)),
        "four beams": (model, partial(generate, model, ids, NEW, num_beams=4)),
        "a hand-written cache": (written, partial(written.decode, ids, NEW)),
    }
    print(f"\n{name}, {LONG_PROMPT} + {NEW} tokens: plain, and then defaults, Sinks and an edit alone")
    for label, (own, plain) in ways.items():
        runs = {
            "defaults": partial(watched, own, plain),
            "Sinks": partial(watched, own, plain, [hw.Sinks()]),
            "edit": partial(knocked_out, own, plain),
        }
        seconds, ratios = time_ratios(plain, runs, 3)
        print(f"  {label:34} {seconds:5.2f} s", *(f"{ratio:.2f}x" for ratio in ratios.values()), flush=True)


def captured() -> None:
    model, ids = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval(), random_ids(1, 512)
    run = hw.capture(model)

    def plain() -> object:
        return generate(model, ids, 32)

    def capturing() -> None:
        with run:
            plain()

    plain()
    base, whole = peak_mib(plain), peak_mib(capturing)
    parts = (part for call in run.calls for layer in call.values() for part in (layer.k, layer.v))
    kept = {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}
    print(
        f"\ncapture round 512 + 32 tokens of distilgpt2: plain {base:.0f} MiB, capture {whole - base:+.0f} MiB"
    )
    print(f"  keys and values kept: {sum(kept.values()) / MIB:.0f} MiB")


if __name__ == "__main__":
    print(machine(), flush=True)
    for part in ((side_by_side, GPT2), (side_by_side, SMOL), (followed_caches, SMOL), (captured,)):
        in_fresh_process(*part)
