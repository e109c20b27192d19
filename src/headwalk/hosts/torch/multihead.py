"""`nn.MultiheadAttention`, and so `GPSConv` and `nn.TransformerEncoder`. It shows no q, k or z, so they are rebuilt."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import linear

from headwalk.engine.attending import full_pattern, recomputed_z
from headwalk.errors import UnsupportedModelError
from headwalk.hosts.base import Sizes
from headwalk.hosts.finding.linears import affine_weights, fetched
from headwalk.hosts.torch.module_layers import TorchDraft, TorchSublayer, real_tokens
from headwalk.record import Attention, Tokens, Visibility
from headwalk.record.tokens import all_real
from headwalk.tap import Draft, ValueOrigin, Wiring
from headwalk.tap.checks import rounding, tolerance
from headwalk.tap.introspection import named_arguments
from headwalk.tap.masks import attended_keys, read_pairwise
from headwalk.transport.ov import OVWeights

_STATES = ("query", "key", "value")


def _additive(mask: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.where(mask, -torch.inf, 0)


class MultiheadSublayer(TorchSublayer):
    """The module runs as usual. Its attention is then rebuilt from its weights, and must give the same output."""

    @property
    def batch_first(self) -> bool:
        return self.module.batch_first

    def sizes(self) -> Sizes:
        return Sizes(self.module.num_heads, self.module.embed_dim, self.module.head_dim)

    def install(self, wiring: Wiring) -> None:
        if self.module.bias_k is not None or self.module.add_zero_attn:
            raise UnsupportedModelError(
                f"Layer {self.layer} has add_bias_kv or add_zero_attn: a key that is no token."
            )
        wiring.around(self.module, "forward", self._forward, "entry")

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        module = self.module
        joint, biases = fetched(module, "in_proj_weight"), fetched(module, "in_proj_bias")
        weights = (
            [fetched(module, f"{part}_proj_weight") for part in "qkv"] if joint is None else joint.chunk(3)
        )
        biases = weights[0].new_zeros(3 * module.embed_dim) if biases is None else biases
        return zip((weight.T for weight in weights), biases.chunk(3), strict=True)

    def _pairwise(self, mask: Tensor) -> Tensor:
        return _additive(mask).view(-1, self.module.num_heads if mask.ndim == 3 else 1, *mask.shape[-2:])

    def show_mask(self, draft: Draft, named: dict[str, Any]) -> None:
        for mask in (named.get(name) for name in ("attn_mask", "src_mask", "tgt_mask")):
            if not isinstance(mask, Tensor) or mask.ndim not in (2, 3) or mask.shape[-1] != mask.shape[-2]:
                continue
            if mask.ndim == 2 or len(mask) % self.module.num_heads == 0:
                draft.forward.saw_masks(self._pairwise(mask))

    def _attended(
        self, draft: Draft, mask: Tensor | None, batch: int, slots: int
    ) -> Bool[Tensor, "batch slot"]:
        """With no padding mask, that is every slot, unless a graph model has folded its padding into its bias."""
        if mask is None or draft.forward.inputs.graph is None:
            return all_real(batch, slots)
        real = draft.forward.tokens(batch, slots, pairwise := self._pairwise(mask)).real
        return real | attended_keys(pairwise, real, slots)

    def _forward(self, draft: TorchDraft, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.arrive(draft)
        named = named_arguments(self.module, args, kwargs)
        (query, restore), (key, _), (value, _) = (self.lay_out(draft, named[name]) for name in _STATES)
        is_cross = named["key"] is not named["query"] and not (
            key.shape == query.shape and torch.equal(key, query)
        )
        if not is_cross:
            key, value = (
                query if named[name] is named["query"] else own
                for name, own in (("key", key), ("value", value))
            )
            self.show_mask(draft, named)
            self.learn_padding(draft, named["query"], named.get("key_padding_mask"))
            if not named["query"].is_nested and named.get("key_padding_mask") is None:
                draft.forward.learn_padding(self._attended(draft, named.get("attn_mask"), *query.shape[:2]))
        edited_value = value if is_cross else draft.edit_state("x", value)
        if (edited := draft.edit_state("x", query)) is not query:
            same = named["value"] is named["query"]
            query, value = edited, edited_value
            named["query"] = restore(query)
            if not is_cross:
                key = query
                named["key"] = named["query"]
                named["value"] = named["query"] if same else restore(value)
        result, weights = forward(**named)
        device = self.module.out_proj.weight.device
        device = result.device if device.type == "meta" else device
        states = tuple(state.to(device) for state in (query, key, value))
        output = self.lay_out(draft, result)[0].to(device)
        output, attention = self._attend(draft, named, states, output, is_cross)
        if attention is not None and weights is not None:
            pattern = full_pattern(attention)
            pattern = pattern if pattern.numel() == weights.numel() else pattern.mean(1)
            weights = pattern.view(weights.shape).to(weights)
        if draft.takes_part:
            result = restore(output.to(result.device))
        return result, weights

    def _attend(
        self,
        draft: Draft,
        named: dict[str, Any],
        states: tuple[Tensor, ...],
        output: Tensor,
        is_cross: bool,
    ) -> tuple[Tensor, Attention | None]:
        """The output that the edits ask for, and the attention if they changed it."""
        module = self.module
        maps = list(self.affine_maps())
        heads = module.num_heads
        size = module.head_dim
        dropout = self.dropout
        q, k, v = (
            linear(state, W.T, b).unflatten(-1, (heads, size)).transpose(1, 2)
            for state, (W, b) in zip(states, maps, strict=True)
        )
        tokens = draft.forward.tokens(*output.shape[:2])
        visibility, bias, source = self._visibility(draft, named, tokens, k.shape[2], is_cross)
        attention = Attention(
            visibility, q, k, size**-0.5, bias=None if bias is None else bias.expand(*q.shape[:3], -1)
        )
        W_V, b_V = maps[2]
        W_O, b_O = affine_weights(module.out_proj)
        by_head = W_V.unflatten(1, (heads, size)).transpose(0, 1), b_V.view(heads, size)
        weights = OVWeights(*by_head, W_O.unflatten(0, (heads, size)), b_O)
        plain = draft.start(
            attention, v, lambda: ValueOrigin(states[2], lambda: weights), dropout, source_tokens=source
        )
        real = visibility.real_on(output.device)[0][..., None]
        with torch.set_grad_enabled(torch.is_grad_enabled() and draft.takes_part):
            z = recomputed_z(attention, v, 0.0).to(v.dtype)
            if not dropout:
                self._check_reproduced(draft, linear(z.flatten(2), W_O.T, b_O), output, real)
            wanted = draft.edit()
            is_replaced = wanted is not plain or bool(dropout and draft.takes_part)
            if is_replaced:
                z = recomputed_z(wanted.attention, wanted.v, dropout).to(v.dtype)
            final = draft.attended(z)
            rebuilt = linear(final.flatten(2), W_O.T, b_O)
        if is_replaced:
            output = torch.where(real, rebuilt, output)
        elif draft.needs.gradients and final is z:
            # The module's own values, with the gradient led through the record's q, k and v.
            output = torch.where(real, output.detach() + (rebuilt - rebuilt.detach()), output)
        elif final is not z:
            # As a change to the module's own output, so that an idle edit keeps it bit for bit.
            output = output + torch.where(real, (final - z).flatten(2) @ W_O, 0)
        output = draft.edit_output(output)
        draft.finish(rebuilt if dropout else output)
        return output, None if wanted.attention is attention else wanted.attention

    def _visibility(
        self, draft: Draft, named: dict[str, Any], tokens: Tokens, keys: int, is_cross: bool
    ) -> tuple[Visibility, Tensor | None, Tokens | None]:
        padding, mask = named.get("key_padding_mask"), named.get("attn_mask")
        real = key_real = tokens.real
        batch = len(real)
        source = None
        if is_cross:
            key_real = all_real(batch, keys) if padding is None else real_tokens(padding)
            source = draft.forward.source_tokens(key_real, tokens)
        shifts = (
            padding is not None and padding.is_floating_point() and torch.atleast_2d(padding)[key_real].any()
        )
        if mask is None and not shifts and tokens.packing is None:
            return Visibility(real, key_real), None, source
        device = self.module.out_proj.weight.device
        pairwise = torch.zeros(1, 1, 1, keys, device=device) if mask is None else self._pairwise(mask)
        if padding is not None:
            pairwise = pairwise + _additive(padding).view(batch, 1, 1, keys)
        visibility, bias = read_pairwise(pairwise, real, key_real, None if is_cross else tokens.packing)
        if not is_cross:
            draft.forward.check_cuts(visibility)
        return visibility, bias, source

    @torch.no_grad()
    def _check_reproduced(self, draft: Draft, rebuilt: Tensor, output: Tensor, real: Tensor) -> None:
        attention = draft.call.attention
        assert attention.q is not None and attention.k is not None
        q, k = (part.nan_to_num().norm(dim=-1).amax() for part in (attention.q, attention.k))
        size = torch.where(real, rebuilt, 0).abs().amax()
        slack = 4 * (tolerance(output) + rounding(output) * (q * k * attention.scale)) * size
        draft.refuse_if(
            ((rebuilt - output).abs() > slack) & real,
            f"Layer {self.layer} ({self.name}) does not compute what nn.MultiheadAttention would from its weights: "
            "a subclass or an adapter changes it. Use hw.DenseAttention inside it instead.",
        )
