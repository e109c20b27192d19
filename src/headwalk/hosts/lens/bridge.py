"""TransformerLens's `TransformerBridge`, in raw or compatibility mode."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.base import Embeddings, Folding
from headwalk.hosts.lens.bridge_sublayers import (
    Bridged,
    BridgedFunctionSublayer,
    BridgedSoftmaxSublayer,
    BridgeSublayer,
    LatentBridgeSublayer,
)
from headwalk.hosts.lens.common import folding_of, follow_generate
from headwalk.hosts.lens.points import part_of
from headwalk.hosts.projections import unwrapped
from headwalk.hosts.transformers.host import TransformersHost
from headwalk.hosts.versions import require_version
from headwalk.hosts.weights import affine_weights
from headwalk.tap import ForwardInputs, Sublayer
from headwalk.transport.ov import is_absent


class BridgeHost(TransformersHost):
    """A bridge rewrites a transformers model in place, so this finds its layers as for that model."""

    library = "transformer_lens"

    def __init__(self, bridge: Any) -> None:
        require_version(
            "transformer-lens",
            "4.5",
            "A TransformerBridge",
            ", or pass a HookedTransformer or the transformers model",
        )
        try:
            module = bridge.original_model
        except AttributeError as error:
            raise UnsupportedModelError("This bridge has no local torch model to attach to.") from error
        super().__init__(bridge, module)
        self.name = getattr(module, "name_or_path", None) or self.name
        self.adds_bos, self.keeps_last_logits = bool(bridge.cfg.default_prepend_bos), False
        if self.config is None:
            self.context_length, self.vocabulary_size = bridge.cfg.n_ctx, bridge.cfg.d_vocab
        for index, sublayer in enumerate(self.sublayers):
            assert isinstance(sublayer, Bridged)
            sublayer.later_blocks = tuple(
                later.block for later in self.sublayers[index + 1 :] if later.stack is sublayer.stack
            )

    def classify(self, module: nn.Module) -> type[Sublayer] | None:
        builds_pattern = getattr(type(module), "computes_attention_itself", None)
        if builds_pattern or (
            builds_pattern is False and getattr(unwrapped(module), "accepts_pattern_fn", False)
        ):
            return BridgeSublayer if part_of(module, "kv_b_proj") is None else LatentBridgeSublayer
        return BridgedFunctionSublayer if super().classify(module) else None

    def classify_by_hand(self, module: nn.Module) -> type[Sublayer] | None:
        return BridgedSoftmaxSublayer if super().classify_by_hand(module) else None

    def tokenizer(self) -> Any:
        return self.model.tokenizer

    def embeddings(self) -> Embeddings:
        if self._wholes:
            return super().embeddings()
        return Embeddings(self.model.W_E, *affine_weights(unwrapped(self.model.unembed)))

    def trailing_pad(self) -> int | None:
        # The bridge pads a batch of strings on the right, and a causal model needs no mask for that.
        tokenizer = self.model.tokenizer
        is_causal = getattr(self.model.adapter, "supports_causal_loss", False)
        return tokenizer.pad_token_id if tokenizer is not None and is_causal else None

    def read_inputs(self, stack: nn.Module, args: tuple, kwargs: dict) -> ForwardInputs:
        inputs = super().read_inputs(stack, args, kwargs)
        if inputs.ids is None and self.config is None and args and not args[0].is_floating_point():
            return replace(inputs, ids=args[0])
        return inputs

    def folding(self) -> Folding:
        if not self.model._weights_processed:
            return Folding.NOTHING
        block = self.sublayers[-1].block
        gain = getattr(part_of(block, "ln1"), "weight", None)
        folded = gain is not None and bool((gain == gain.flatten()[0]).all())
        try:
            b_V = affine_weights(unwrapped(part_of(block, "attn.v")))[1]
            W_O, b_O = affine_weights(unwrapped(part_of(block, "attn.o")))
        except (NotApplicableError, AttributeError):
            return Folding.PROCESSED
        return folding_of(folded, W_O, b_V, b_O, had_value_bias=not is_absent(b_V))

    def attach_extras(self, stack: ExitStack) -> None:
        super().attach_extras(stack)
        follow_generate(self.model, stack)

    def run(self, batch: Mapping[str, Any]) -> Any:
        rest = self.with_decoder_inputs(batch) if self.has_decoder else dict(batch)
        if self.has_decoder and "decoder_input_ids" not in rest:
            return super().run(rest)
        names = ("input_ids", "tokens", "pixel_values", "input_features", "input")
        if (first := next((name for name in names if name in rest), None)) is None:
            raise UnsupportedModelError(
                f"A bridge's batch needs input_ids or pixel_values; got {list(rest)}."
            )
        if "use_cache" in vars(self.config or self):
            rest["use_cache"] = False
        return self.model(rest.pop(first), **rest)
