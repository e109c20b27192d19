"""What watching a model decode costs on a CPU, report included, beside other ways to get the same steps' attention."""

from collections.abc import Callable
from functools import partial

import torch
from contenders import Run, Storing, decode_by_hand, generate, watched
from harness import MIB, in_fresh_process, machine, peak_mib, time_ratios
from transformers import AutoModelForCausalLM
from workloads import GPT2, SMOL, random_ids

import headwalk as hw

PROMPT, NEW = 64, 48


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
    for part in ((side_by_side, GPT2), (side_by_side, SMOL), (captured,)):
        in_fresh_process(*part)
