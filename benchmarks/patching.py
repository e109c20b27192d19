"""Exact patching of every head's z, beside TransformerLens's own function. The two must give the same numbers.

TransformerLens runs the whole model for each head, so each costs it the same. In the large cases it patches one head
in each layer, and its time is multiplied up.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from harness import in_fresh_process, machine, peak_mib, seconds
from transformers import AutoModelForCausalLM, AutoTokenizer

import headwalk as hw

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
NAMES = [
    ("John", "Mary"),
    ("Tom", "James"),
    ("Dan", "Sam"),
    ("Martin", "Amy"),
    ("Paul", "Anna"),
    ("Mark", "Kate"),
]
warnings.filterwarnings("ignore", category=hw.HeadwalkWarning)


class Prompts(NamedTuple):
    inputs: torch.Tensor
    sources: torch.Tensor
    right: list[int]
    wrong: list[int]


def ioi(name: str, differ_throughout: bool = False) -> Prompts:
    """Six prompts of 15 tokens. A source has the other name as its subject, or else other words throughout."""
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encoded(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    def prompts(template: str) -> torch.Tensor:
        return torch.tensor([encoded(template.format(*names)) for names in NAMES])

    inputs = prompts("When {0} and {1} went to the shops, {0} gave the red bag to")
    if differ_throughout:
        sources = prompts("After {1} and {0} came to the park, {1} threw the blue ball to")
    else:
        sources = prompts("When {0} and {1} went to the shops, {1} gave the red bag to")
    wrong, right = ([encoded(f" {names[side]}")[0] for names in NAMES] for side in (0, 1))
    return Prompts(inputs, sources, right, wrong)


def long(name: str, first_difference: int) -> Prompts:
    inputs, sources = torch.randint(1000, 20000, (2, 1, 512), generator=torch.Generator().manual_seed(0))
    sources[:, :first_difference] = inputs[:, :first_difference]
    return Prompts(inputs, sources, [300], [400])


class Case(NamedTuple):
    model: str
    prompts: Callable[[str], Prompts]
    is_last_token: bool = False
    is_large: bool = False


CASES = {
    "GPT-2, IOI": Case(GPT2, ioi),
    "GPT-2, IOI, the last token": Case(GPT2, ioi, is_last_token=True),
    "GPT-2, prompts that differ throughout": Case(GPT2, partial(ioi, differ_throughout=True)),
    "SmolLM2, IOI": Case(SMOL, ioi, is_large=True),
    "SmolLM2, IOI, the last token": Case(SMOL, ioi, is_last_token=True, is_large=True),
    "GPT-2, 512 tokens that differ throughout": Case(GPT2, partial(long, first_difference=0), is_large=True),
    "GPT-2, 512 tokens, the last token": Case(GPT2, partial(long, first_difference=0), True, True),
}


def difference(prompts: Prompts, logits: torch.Tensor, batch: object = None) -> torch.Tensor:
    """As a user would write it. headwalk cannot tell that it reads only the last token."""
    rows = torch.arange(len(logits))
    return logits[rows, -1, prompts.right] - logits[rows, -1, prompts.wrong]


@torch.no_grad()
def with_lens(bridge: torch.nn.Module, case: Case, prompts: Prompts) -> torch.Tensor:
    """The patched metric, as `[layer, head]`. In a large case that is head 0 alone."""
    from transformer_lens import patching

    cache = bridge.run_with_cache(prompts.sources, names_filter=lambda name: name.endswith("hook_z"))[1]
    layers, heads = range(bridge.cfg.n_layers), range(1 if case.is_large else bridge.cfg.n_heads)
    patch, axes = patching.get_act_patch_attn_head_out_all_pos, {"layer": layers, "head": heads}
    if case.is_last_token:
        last = [prompts.inputs.shape[1] - 1]
        patch, axes = (
            patching.get_act_patch_attn_head_out_by_pos,
            {"layer": layers, "pos": last, "head": heads},
        )
    cells = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
    found = patch(
        bridge,
        prompts.inputs,
        cache,
        lambda logits: difference(prompts, logits).mean(),
        index_df=cells,
        index_axis_names=None,
    )
    return found.view(len(layers), len(heads))


def measure(title: str) -> None:
    from transformer_lens.model_bridge import TransformerBridge

    case = CASES[title]
    prompts = case.prompts(case.model)
    model = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    bridge = TransformerBridge.boot_transformers(case.model, device="cpu", dtype=torch.float32)
    metric = hw.logit_diff(prompts.right, prompts.wrong)
    patch = partial(
        hw.patch_heads,
        inputs=prompts.inputs,
        sources=prompts.sources,
        queries=-1 if case.is_last_token else None,
        progress=False,
    )
    runs = {"headwalk": partial(patch, model, metric=metric)}
    if not case.is_large:
        runs["headwalk on the bridge"] = partial(patch, bridge, metric=metric)
        runs["headwalk with a metric of the user's"] = partial(
            patch, model, metric=partial(difference, prompts)
        )
    for run in runs.values():
        run(heads=[(0, 0)])

    found = []
    theirs = seconds(lambda: found.append(with_lens(bridge, case, prompts)))
    theirs *= bridge.cfg.n_heads / found[0].shape[1]
    print(f"\n{title}, {' x '.join(map(str, prompts.inputs.shape))}: TransformerLens takes {theirs:.1f} s")
    for name, run in runs.items():
        ours = seconds(lambda run=run: found.append(run()))
        patched = (found[-1]["effect"][0] + found[-1]["baseline"]).values[:, : found[0].shape[1]]
        gap = abs(patched - found[0].numpy()).max()
        print(f"  {name:40} {theirs / ours:5.1f}x as fast, and differs by {gap:.0e}", flush=True)
    print(f"  {'headwalk takes':40} {peak_mib(runs['headwalk'], repeatable=False):.0f} MiB more", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matching", nargs="?", default="", help="Only the cases with this in their title.")
    print(machine(), flush=True)
    for title in CASES:
        if parser.parse_args().matching in title:
            in_fresh_process(measure, title)
