"""Ways to get attention statistics from one model. No forward call runs the unembedding."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

import headwalk as hw

Run = Callable[[], object]
SAMPLED_EDGES = 8
STORING = ("output_attentions", "TransformerLens", "nnsight")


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


@contextmanager
def without_unembedding(bridge: torch.nn.Module) -> Iterator[None]:
    with patch.object(bridge.original_model.lm_head.original_component, "forward", lambda state: state):
        yield


def generate(model: torch.nn.Module, ids: torch.Tensor, new: int, **options: object) -> object:
    lengths = dict(max_new_tokens=new, eos_token_id=None, pad_token_id=0)
    return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths, **options)


def decode_by_hand(model: torch.nn.Module, ids: torch.Tensor, new: int) -> None:
    cache = None
    for _ in range(new):
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values


def is_pattern(name: str) -> bool:
    return name.endswith("hook_pattern")


def attention_modules(traced: object) -> list:
    return (
        [block.attn for block in traced.h] if hasattr(traced, "h") else [b.self_attn for b in traced.layers]
    )


class Storing:
    """Other libraries' ways to keep every pattern, on copies of a model with eager attention. They score sinks only."""

    def __init__(self, whole: torch.nn.Module) -> None:
        from nnsight import NNsight, TransformersModel

        self.eager, self.bridge = eager_and_bridge(whole)
        self.traced_body = NNsight(copy.deepcopy(self.eager.base_model))
        tokenizer = AutoTokenizer.from_pretrained(whole.name_or_path)
        self.traced = TransformersModel(
            copy.deepcopy(self.eager), tokenizer=tokenizer, task="text-generation"
        )

    def forward(self, ids: torch.Tensor) -> dict[str, Run]:
        body = self.traced_body

        def attentions() -> object:
            return self.eager.base_model(ids, use_cache=False, output_attentions=True).attentions

        def lens_cache() -> object:
            with without_unembedding(self.bridge):
                return self.bridge.run_with_cache(ids, names_filter=is_pattern, use_cache=False)[1].values()

        def in_nnsight() -> object:
            with body.trace(ids, use_cache=False):
                patterns = [module.output[1] for module in attention_modules(body)].save()
            return patterns

        return self._scoring(attentions, lens_cache, in_nnsight)

    def generate(self, ids: torch.Tensor, new: int) -> dict[str, Run]:
        def attentions() -> object:
            output = generate(self.eager, ids, new, output_attentions=True, return_dict_in_generate=True)
            return [pattern for step in output.attentions for pattern in step]

        def lens_cache() -> object:
            patterns = []
            with self.bridge.hooks(fwd_hooks=[(is_pattern, lambda pattern, hook: patterns.append(pattern))]):
                self.bridge.generate(
                    ids, max_new_tokens=new, do_sample=False, stop_at_eos=False, verbose=False
                )
            return patterns

        def in_nnsight() -> object:
            modules = attention_modules(getattr(self.traced, self.eager.base_model_prefix))
            with self.traced.generate(ids, max_new_tokens=new, min_new_tokens=new, do_sample=False) as tracer:
                patterns = [].save()
                for _ in tracer.iter[:new]:
                    for module in modules:
                        patterns.append(module.output[1])
            assert len(patterns) == new * len(modules)
            return patterns

        return self._scoring(attentions, lens_cache, in_nnsight)

    def _scoring(self, *ways: Run) -> dict[str, Run]:
        return {
            name: lambda way=way: [sink_scores(pattern) for pattern in way()]
            for name, way in zip(STORING, ways, strict=True)
        }


def contenders(whole: torch.nn.Module, ids: torch.Tensor, patterns_fit: bool) -> tuple[Run, dict[str, Run]]:
    from nnsight import NNsight

    model, storing = whole.base_model, Storing(whole)
    traced, bridge = NNsight(copy.deepcopy(model)), storing.bridge
    plain = partial(model, ids, use_cache=False)

    def trace() -> None:
        with traced.trace(ids, use_cache=False):
            pass

    @without_unembedding(bridge)
    def reducing_hook() -> object:
        scores = []
        hooks = [(is_pattern, lambda pattern, hook: scores.append(sink_scores(pattern)))]
        bridge.run_with_hooks(ids, fwd_hooks=hooks, use_cache=False)
        return scores

    @without_unembedding(bridge)
    def in_lens() -> object:
        return watched(bridge, partial(bridge, ids, use_cache=False))

    runs = {
        "headwalk, Sinks": partial(watched, model, plain, [hw.Sinks()]),
        "headwalk, defaults": partial(watched, model, plain),
        "headwalk, defaults, in nnsight": partial(watched, traced, trace),
        "headwalk, defaults, in TransformerLens": in_lens,
        "TransformerLens, reducing hook": reducing_hook,
    }
    if patterns_fit:
        explicit = partial(explicit_transports, model, plain, ids.shape[1])
        runs |= storing.forward(ids) | {f"explicit transports, {SAMPLED_EDGES} edges a layer": explicit}
    return plain, runs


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
