"""Every path's estimate, beside plain forward calls and the same estimate in TransformerLens. The two must agree.

TransformerLens gets an input for each head, and hooks as in EAP-IG. That library calls the model as it is, so it also
computes every logit and the weights' gradients. The row "tuned" is spared both.
"""

import argparse
import time
import warnings
from functools import partial
from typing import NamedTuple

import torch
from harness import in_fresh_process, machine, peak_mib, time_ratios
from transformers import AutoModelForCausalLM

import headwalk as hw

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
RIGHT, WRONG = 300, 400
warnings.filterwarnings("ignore", category=hw.HeadwalkWarning)


class Case(NamedTuple):
    model: str
    inputs: int
    tokens: int
    # None is by gradient.
    steps: int | None = None
    rounds: int = 3
    # How many tokens each source begins with that its input has too.
    shared: int = 0


CASES = {
    "GPT-2, a small batch": Case(GPT2, 6, 15),
    "GPT-2, a small batch that differs late, as in IOI": Case(GPT2, 6, 15, shared=10),
    "GPT-2, a large batch": Case(GPT2, 40, 15, rounds=1),
    "GPT-2, a small batch, integrated": Case(GPT2, 6, 15, steps=5, rounds=1),
    "SmolLM2, a long input": Case(SMOL, 1, 1024, rounds=1),
}


def with_split_inputs(name: str) -> torch.nn.Module:
    from transformer_lens.model_bridge import TransformerBridge

    lens = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    lens.set_use_split_qkv_input(True)
    lens.set_use_attn_result(True)
    lens.set_use_hook_mlp_in(True)
    return lens.eval()


def with_lens(
    lens: torch.nn.Module, inputs: torch.Tensor, sources: torch.Tensor, steps: int | None, is_tuned: bool
) -> torch.Tensor:
    """The mean effects by sender and receiver, in headwalk's order, and zero where there is no path."""
    layers, heads, width = lens.cfg.n_layers, lens.cfg.n_heads, lens.cfg.d_model
    embedding, end = "blocks.0.hook_resid_pre", f"blocks.{layers - 1}.hook_resid_post"
    # Each hook's first sender; or its first receiver, and how many senders that reads.
    senders, receivers = {embedding: 0}, {end: (layers * (3 * heads + 1), 1 + layers * (heads + 1))}
    for layer in range(layers):
        sender, receiver = 1 + layer * (heads + 1), layer * (3 * heads + 1)
        senders[f"blocks.{layer}.attn.hook_result"] = sender
        senders[f"blocks.{layer}.hook_mlp_out"] = sender + heads
        for place, site in enumerate("qkv"):
            receivers[f"blocks.{layer}.hook_{site}_input"] = receiver + place * heads, sender
        receivers[f"blocks.{layer}.hook_mlp_in"] = receiver + 3 * heads, sender + heads
    changes = torch.zeros(receivers[end][1], inputs.numel(), width)
    effects = torch.zeros(len(changes), receivers[end][0] + 1)
    embeddings = []
    lens.requires_grad_(not is_tuned)

    def by_part(table: torch.Tensor) -> torch.Tensor:
        return table.detach().reshape(inputs.numel(), -1, width).transpose(0, 1)

    def write(first: int, sign: int, output: torch.Tensor, hook: object) -> None:
        parts = by_part(output)
        changes[first : first + len(parts)].add_(parts, alpha=sign)
        if first == 0:
            embeddings.append(output.detach().clone())

    def read(first: int, earlier: int, gradient: torch.Tensor, hook: object) -> None:
        parts = by_part(gradient).flatten(1)
        effects[:earlier, first : first + len(parts)] += (parts @ changes[:earlier].flatten(1).T).T

    def writing(sign: int) -> list[tuple]:
        return [(name, partial(write, first, sign)) for name, first in senders.items()]

    def run(ids: torch.Tensor, hooks: list[tuple], has_gradient: bool) -> None:
        if is_tuned:
            hooks = [*hooks, ("unembed.hook_in", lambda states, hook: states[:, -1:])]
        reading = [(name, partial(read, *place)) for name, place in receivers.items() if has_gradient]
        with torch.set_grad_enabled(has_gradient), lens.hooks(fwd_hooks=hooks, bwd_hooks=reading):
            logits = lens(ids)[:, -1]
            if has_gradient:
                (logits[:, RIGHT] - logits[:, WRONG]).mean().backward()
        lens.zero_grad()

    run(sources, writing(1), False)
    if steps is None:
        run(
            inputs, [(embedding, lambda own, hook: own.detach().requires_grad_().clone()), *writing(-1)], True
        )
        return effects
    run(inputs, writing(-1), False)
    for step in range(steps):
        between = torch.lerp(*embeddings, step / steps).requires_grad_()
        run(inputs, [(embedding, lambda _, hook, between=between: between.clone())], True)
    return effects / steps


def measure(title: str) -> None:
    case = CASES[title]
    shape = 2, case.inputs, case.tokens
    inputs, sources = torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))
    sources[:, : case.shared] = inputs[:, : case.shared]
    model = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    method = {"method": "gradient"} if case.steps is None else {"steps": case.steps}
    options = {
        "metric": hw.logit_diff(RIGHT, WRONG),
        "verify": 0,
        "batch_size": case.inputs,
        "progress": False,
    }
    runs = {"headwalk": partial(hw.patch_paths, model, inputs, sources, **method, **options)}
    plain = torch.no_grad()(partial(model, inputs))
    plain()
    start = time.perf_counter()
    ours = torch.tensor(runs["headwalk"]()["path_effect"].values)
    print(f"\n{title}, {case.inputs} x {case.tokens}: {int(ours.isfinite().sum()):,} paths")
    print(f"  the first call takes {time.perf_counter() - start:.2f} s")
    # SmolLM2's grouped queries would have to be undone.
    if case.model == GPT2:
        theirs = partial(with_lens, with_split_inputs(case.model), inputs, sources, case.steps)
        runs |= {"TransformerLens": partial(theirs, False), "TransformerLens, tuned": partial(theirs, True)}
        ours = ours.nan_to_num()
        gap = float((ours - theirs(True)).abs().max() / ours.abs().max())
        print(f"  the two differ by {gap:.0e} of the largest effect")
        assert gap < 1e-3
    seconds, ratios = time_ratios(plain, runs, case.rounds, warms_up=False)
    print(f"  a plain forward call takes {seconds:.2f} s", flush=True)
    for name, run in runs.items():
        print(f"  {name:22} {ratios[name]:5.1f} plain calls, and {peak_mib(run):5.0f} MiB more", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matching", nargs="?", default="", help="Only the cases whose title ends in this.")
    print(machine(), flush=True)
    for title in CASES:
        if title.endswith(parser.parse_args().matching):
            in_fresh_process(measure, title)
