"""What estimates of patches and of edges cost, beside attribution from stored gradients."""

import argparse
import warnings
from functools import partial

import torch
from harness import in_fresh_process, machine, peak_mib, time_ratios
from transformers import AutoModelForCausalLM
from watching import SMOL, random_ids

import headwalk as hw

GPT2, RIGHT, WRONG = "openai-community/gpt2", 300, 400
SITES = ("z", "pattern", "v", "q", "k")
METRIC = hw.logit_diff(RIGHT, WRONG)
warnings.filterwarnings("ignore", category=hw.HeadwalkWarning)


def own_metric(logits: torch.Tensor, batch: object = None) -> torch.Tensor:
    """headwalk cannot tell that this reads only the last token, so the model computes every token's logits."""
    return logits[:, -1, RIGHT] - logits[:, -1, WRONG]


def show(title: str, seconds: float, ratios: dict[str, float]) -> None:
    print(
        f"\n{title}: {seconds:.2f} s",
        *(f"  {n:52} {r:.2f}x" for n, r in ratios.items()),
        sep="\n",
        flush=True,
    )


def gpt2_and_bridge() -> tuple[torch.nn.Module, torch.nn.Module]:
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(GPT2, device="cpu").requires_grad_(False)
    return AutoModelForCausalLM.from_pretrained(GPT2), bridge


@torch.enable_grad()
def stored_attribution(
    bridge: torch.nn.Module, inputs: torch.Tensor, sources: torch.Tensor
) -> list[torch.Tensor]:
    """Attribution patching as it is usually written: keep both runs' activations, and multiply by their gradients."""
    names = [f"blocks.{layer}.attn.hook_{site}" for layer in range(bridge.cfg.n_layers) for site in SITES]
    own: dict[str, torch.Tensor] = {}
    with torch.no_grad():
        theirs = bridge.run_with_cache(sources, names_filter=names)[1]

    def keep(name: str, value: torch.Tensor, hook: object) -> torch.Tensor:
        return own.setdefault(name, value.requires_grad_())

    logits = bridge.run_with_hooks(inputs, fwd_hooks=[(name, partial(keep, name)) for name in names])
    gradients = torch.autograd.grad(own_metric(logits).sum(), [own[name] for name in names])
    return [
        (gradient * (theirs[name] - own[name].detach())).sum((2, 3) if "pattern" in name else (1, 3))
        for name, gradient in zip(names, gradients, strict=True)
    ]


def estimates() -> None:
    model, bridge = gpt2_and_bridge()
    for batch, length, rounds in ((8, 15, 7), (1, 512, 3)):
        inputs, sources = random_ids(2, batch, length)
        patch = partial(
            hw.patch_heads,
            inputs=inputs,
            sources=sources,
            sites=SITES,
            method="gradient",
            verify=0,
            progress=False,
        )
        plain = torch.no_grad()(partial(model, inputs, use_cache=False))
        runs = {
            "headwalk, with logit_diff": partial(patch, model, metric=METRIC),
            "headwalk, with a metric of the user's": partial(patch, model, metric=own_metric),
            "headwalk in TransformerLens": partial(patch, bridge, metric=METRIC),
            "stored gradients in TransformerLens": partial(stored_attribution, bridge, inputs, sources),
        }
        show(
            f"Five sites of 144 heads by gradient, {batch} x {length}; plain forward",
            *time_ratios(plain, runs, rounds),
        )
    for name, run in runs.items():
        print(f"  {name:52} {peak_mib(run):.0f} MiB")


def edge_runs(length: int) -> dict[str, partial]:
    """The plain pass is the cheapest that gives the gradients: frozen weights, and the last token's logits."""
    load = partial(AutoModelForCausalLM.from_pretrained, SMOL, dtype=torch.float32)
    model, eager, ids = load().requires_grad_(False), load(attn_implementation="eager"), random_ids(1, length)

    @torch.enable_grad()
    def there_and_back(model: torch.nn.Module, stores: bool) -> object:
        embedded = model.requires_grad_(False).get_input_embeddings()(ids).requires_grad_()
        output = model(inputs_embeds=embedded, use_cache=False, logits_to_keep=1, output_attentions=stores)
        wanted = output.attentions if stores else [embedded]
        gradients = torch.autograd.grad(own_metric(output.logits).sum(), wanted)
        return [
            (A.detach() * g).abs_().flatten().topk(20)
            for A, g in zip(wanted, gradients, strict=True)
            if stores
        ]

    edges = partial(hw.edge_effects, model, ids, metric=METRIC, mode="renormalize", verify=0, progress=False)
    return {
        "plain": partial(there_and_back, model, False),
        "edge_effects, mode='renormalize'": edges,
        "edge_effects, mode='drop'": partial(edges, mode="drop"),
        "edge_effects, with two spans": partial(edges, spans={"first": 0, "middle": slice(100, 200)}),
        "stored patterns and gradients": partial(there_and_back, eager, True),
    }


def edge_memory(length: int, name: str) -> float:
    edge_runs(256)[name]()
    return peak_mib(edge_runs(length)[name])


def edges(length: int, rounds: int, names: slice) -> None:
    runs = edge_runs(length)
    chosen = list(runs)[names]
    times = time_ratios(runs["plain"], {name: runs[name] for name in chosen}, rounds)
    show(f"SmolLM2, 1 x {length}; plain forward and backward", *times)
    runs.clear()
    for name in ("plain", *chosen):
        print(f"  {name:52} {in_fresh_process(edge_memory, length, name):.0f} MiB", flush=True)


if __name__ == "__main__":
    parts = {
        "gradient": estimates,
        "edges": partial(edges, 1024, 3, slice(1, None)),
        # Stored patterns and their gradients would take 36 GB here.
        "long": partial(edges, 4096, 2, slice(1, 2)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print(machine(), flush=True)
    for part in parser.parse_args().parts:
        in_fresh_process(parts[part])
