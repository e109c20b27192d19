"""Ways to get attention statistics from one model. None runs the unembedding."""

import copy
from collections.abc import Callable
from functools import partial

import torch

import headwalk as hw

Run = Callable[[], object]
SAMPLED_EDGES = 8


def watched(
    model: object, run: Run, stats: list | None = None, backend: str = "auto", max_rows: int | None = None
) -> hw.Report:
    with hw.watch(model, stats=stats, backend=backend, max_rows=max_rows) as probe:
        run()
    return probe.report()


def sink_scores(pattern: torch.Tensor) -> torch.Tensor:
    return pattern.mean(2).amax(-1)


def explicit_transports(model: torch.nn.Module, run: Run, length: int) -> list[torch.Tensor]:
    with hw.capture(model) as captured:
        run()
    deviations = []
    for layer in captured:
        for key in range(SAMPLED_EDGES):
            transport = captured[layer].transport(length - 1, key).AB
            gram = transport.T @ transport
            deviations.append((gram / gram.diagonal().mean() - torch.eye(len(gram))).norm() / len(gram))
    return deviations


def eager_and_bridge(whole: torch.nn.Module) -> tuple[torch.nn.Module, torch.nn.Module]:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    eager = copy.deepcopy(whole)
    eager.set_attn_implementation("eager")
    bridge = build_bridge_from_module(copy.deepcopy(eager), type(whole).__name__, hf_config=eager.config)
    return eager, bridge.eval()


def is_pattern(name: str) -> bool:
    return name.endswith("hook_pattern")


def attention_modules(traced: object) -> list:
    return (
        [block.attn for block in traced.h] if hasattr(traced, "h") else [b.self_attn for b in traced.layers]
    )


def contenders(whole: torch.nn.Module, ids: torch.Tensor, patterns_fit: bool) -> tuple[Run, dict[str, Run]]:
    from nnsight import NNsight

    model, (eager, bridge) = whole.base_model, eager_and_bridge(whole)
    bridge.original_model.lm_head.forward = lambda state: state
    traced, traced_eager = NNsight(copy.deepcopy(model)), NNsight(copy.deepcopy(eager.base_model))
    plain, lens = partial(model, ids, use_cache=False), {"use_cache": False}

    def trace() -> None:
        with traced.trace(ids, use_cache=False):
            pass

    def trace_patterns() -> object:
        with traced_eager.trace(ids, use_cache=False):
            patterns = [module.output[1] for module in attention_modules(traced_eager)].save()
        return [sink_scores(pattern) for pattern in patterns]

    def reducing_hook() -> object:
        scores = []
        bridge.run_with_hooks(
            ids, fwd_hooks=[(is_pattern, lambda p, hook: scores.append(sink_scores(p)))], **lens
        )
        return scores

    runs = {
        "headwalk, Sinks": partial(watched, model, plain, [hw.Sinks()]),
        "headwalk, defaults": partial(watched, model, plain),
        "headwalk, defaults, by profile": partial(hw.profile, model, ids.tolist(), progress=False),
        "headwalk, defaults, PyTorch path": partial(watched, model, plain, backend="torch"),
        "headwalk, defaults, in nnsight": partial(watched, traced, trace),
        "headwalk, defaults, in TransformerLens": partial(watched, bridge, partial(bridge, ids, **lens)),
        "TransformerLens, reducing hook": reducing_hook,
    }
    storing = {
        "TransformerLens, cache": lambda: [
            sink_scores(p) for p in bridge.run_with_cache(ids, names_filter=is_pattern, **lens)[1].values()
        ],
        "output_attentions": lambda: [
            sink_scores(p) for p in eager.base_model(ids, use_cache=False, output_attentions=True).attentions
        ],
        "nnsight, saving patterns": trace_patterns,
        f"explicit transports, {SAMPLED_EDGES} edges a layer": partial(
            explicit_transports, model, plain, ids.shape[1]
        ),
    }
    sampled = {
        f"headwalk, defaults, max_rows=256, {backend}": partial(watched, model, plain, None, backend, 256)
        for backend in ("auto", "torch")
    }
    return plain, runs | (storing if patterns_fit else sampled)


def floors(model: torch.nn.Module, length: int) -> tuple[float, float]:
    """Counted operations for Sinks and for the defaults, over the plain forward's, if all ran equally fast."""
    config = model.config
    heads, width, edges = config.num_attention_heads, config.hidden_size, length * (length + 1) // 2
    size, pairs = width // heads, heads * (heads + 1) // 2
    weights = sum(p.numel() for name, p in model.base_model.named_parameters() if ".0." in name)
    plain = 2 * weights * length + edges * heads * (4 * size + 20)
    sinks = edges * heads * (2 * size + 20)
    grams, forms = 2 * length * pairs * size**2, 2 * pairs**2 * min(edges, 16384)
    return 1 + sinks / plain, 1 + (sinks + grams + forms + edges * 2 * (pairs + width)) / plain
