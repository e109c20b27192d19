"""What the sublayers of plain torch and PyG models share: their states come in several layouts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import hidden_state, with_every_use, with_hidden_state
from headwalk.hosts.base import Sizes
from headwalk.hosts.block_layers import BlockSublayer
from headwalk.hosts.finding.surroundings import Surroundings
from headwalk.hosts.pyg.graph_inputs import is_graph, padded
from headwalk.record import Attention, AttentionCall, Tokens
from headwalk.tap import Arguments, Draft, Wiring
from headwalk.tap.introspection import is_a, named_arguments, parameter_names
from headwalk.tap.masks import hides

Restore = Callable[[Tensor], Tensor]


def _in_signature_order(module: nn.Module, kwargs: dict) -> dict:
    """So that the state comes first, in whatever order the caller named the arguments."""
    return {name: kwargs[name] for name in (*parameter_names(module), *kwargs) if name in kwargs}


def _put_back(data: Any, edited: Tensor, original: Any) -> None:
    if data.x is edited:
        data.x = original


def real_tokens(padding_mask: Tensor) -> Bool[Tensor, "batch slot"]:
    hidden = hides(padding_mask) if padding_mask.is_floating_point() else padding_mask.bool()
    return ~torch.atleast_2d(hidden).cpu()


class TorchDraft(Draft):
    # A sparse layer's senders, where they are another set of nodes than its receivers.
    sending: Tokens | None = None
    # A PyG layer's senders' state, skip term, edge features and pattern.
    x: Tensor | None = None
    skip: Any = 0
    edge_attr: Tensor | None = None
    edited_pattern: Tensor | None = None
    # Under `beta=True`, the skip term's share of each node's result. The heads get the rest.
    beta: Float[Tensor, "node 1"] | None = None

    def start(self, attention: Attention, *rest: Any, **fields: Any) -> AttentionCall:
        # A layer that adds a node itself was given a state without it.
        for name in ("residual", "attention_input"):
            state = getattr(self, name)
            if state is not None and state.shape[:2] != attention.visibility.query_real.shape:
                setattr(self, name, None)
        return super().start(attention, *rest, **fields)


@dataclass(eq=False)
class TorchSublayer(BlockSublayer):
    """Lays a layer's states out as `[batch, token]` for the record, whichever way the model holds them."""

    draft_type = TorchDraft
    module: Any
    is_sparse = False

    def sizes(self) -> Sizes:
        raise NotImplementedError

    @property
    def dropout(self) -> float:
        return float(self.module.dropout * self.module.training)

    @property
    def batch_first(self) -> bool:
        return True

    def nodes(self, draft: Draft) -> Bool[Tensor, "batch slot"]:
        if draft.forward.inputs.graph is None:
            raise UnsupportedModelError(
                f"Layer {self.layer} runs on a graph, but the model's arguments do not show its nodes. Let the model "
                "take the Data or HeteroData object, or node features beside parameters named edge_index and batch "
                "(or edge_index_dict and batch_dict). hw.profile and the experiments need neither."
            )
        return draft.forward.inputs.mask if draft.node_set is None else draft.node_set.real

    def lay_out(
        self, draft: Draft, state: Tensor, tokens: Tokens | None = None
    ) -> tuple[Float[Tensor, "batch slot d"], Restore]:
        """A state as `[batch, slot, d]`, and the way back. `tokens` are given for another set than the queries."""
        if state.is_nested:
            lengths = [len(row) for row in state.unbind()]
            return state.to_padded_tensor(0.0), lambda t: torch.nested.as_nested_tensor(
                [row[:n] for row, n in zip(t, lengths, strict=True)]
            )
        if state.ndim == 3:
            swap: Restore = (lambda t: t) if self.batch_first else (lambda t: t.transpose(0, 1))
            return swap(state), swap
        if not self.is_sparse and draft.forward.inputs.graph is None:
            return state[None], lambda t: t[0]
        real = self.nodes(draft) if tokens is None else tokens.real
        if len(state) != int(real.sum()):
            raise UnsupportedModelError(
                f"Layer {self.layer} runs on {len(state)} nodes where the input has {int(real.sum())}. Pooling is not "
                "supported, and nor is a node that only some layers have. Leave this layer out with layers=."
            )
        return draft.relaid(state, partial(padded, real=real)), lambda t: t[real.to(t.device)]

    def show_mask(self, draft: Draft, named: dict[str, Any]) -> None:
        """Tell the forward call of a pairwise mask among the block's or the layer's arguments."""

    def learn_padding(self, draft: Draft, state: Tensor, mask: Tensor | None) -> None:
        if state.is_nested:
            lengths = torch.tensor([len(row) for row in state.unbind()], device="cpu")
            draft.forward.learn_padding(torch.arange(int(lengths.max()), device="cpu") < lengths[:, None])
        elif mask is not None:
            draft.forward.learn_padding(real_tokens(mask))

    def edit_argument(
        self, draft: Draft, point: Literal["residual", "x"], args: tuple, kwargs: dict
    ) -> tuple[Tensor | None, Arguments]:
        """Apply a state edit to a call's first argument. Returns that state laid out, and the new arguments."""
        data = args[0] if args and is_graph(args[0]) else None
        state = hidden_state(args, kwargs) if data is None else getattr(data, "x", None)
        laid_out, edited = self.edited(draft, point, state)
        if edited is state:
            return laid_out, (args, kwargs)
        if data is None:
            return laid_out, with_hidden_state(args, kwargs, edited)
        # In place, since the caller may read the block's result from this same object.
        data.x = edited
        draft.forward.undo.callback(_put_back, data, data.x, state)
        return laid_out, (args, kwargs)

    def edited(
        self, draft: Draft, point: Literal["residual", "x"], state: Any, tokens: Tokens | None = None
    ) -> tuple[Tensor | None, Any]:
        """A state after any edit: laid out, and as the model holds it."""
        if state is None or not state.is_floating_point() or state.ndim not in (2, 3):
            return draft.edit_state(point, None), state
        try:
            laid_out, restore = self.lay_out(draft, state, tokens)
        except UnsupportedModelError:
            # A first argument need not be the tokens' states, unless they are to be edited.
            return draft.edit_state(point, None), state
        edited = draft.edit_state(point, laid_out, tokens)
        return edited, state if edited is laid_out else restore(edited)

    def enter_block(self, draft: Draft, args: tuple, kwargs: dict) -> Arguments | None:
        named = named_arguments(self.block, args, kwargs)
        kwargs = _in_signature_order(self.block, kwargs)
        masks = (
            m for name, m in named.items() if name.endswith("padding_mask") and not name.startswith("memory")
        )
        self.show_mask(draft, named)
        if (state := hidden_state(args, kwargs)) is not None and self.block is not self.module:
            self.learn_padding(draft, state, next(masks, None))
        elif state is not None and id(named.get("key")) == id(state):
            self.learn_padding(draft, state, named.get("key_padding_mask"))
        residual, (new_args, new_kwargs) = self.edit_argument(draft, "residual", args, kwargs)
        draft.forward.states[self.block] = residual
        # A bare self-attention module gets the stream as its query, key and value.
        if state is None or self.block is not self.module:
            return new_args, new_kwargs
        return with_every_use(new_args, new_kwargs, state, hidden_state(new_args, new_kwargs))

    def read_projections(self, wiring: Wiring) -> None:
        # PyG's own layers have no pre-norm: a norm between two of them acts on the stream itself.
        if not is_a(self.module, "torch_geometric", "MessagePassing"):
            Surroundings(self, wiring)

    def laid_out(self, draft: Draft, state: Tensor) -> Tensor | None:
        try:
            return super().laid_out(draft, self.lay_out(draft, state)[0]) if state.ndim in (2, 3) else None
        except UnsupportedModelError:
            return None

    def read_residual(self, wiring: Wiring) -> None:
        """Nothing to add: `arrive` takes the stream that `enter_block` left."""

    def arrive(self, draft: Draft) -> None:
        draft.residual = draft.forward.states.get(self.block)

    def enter_layer(self, layer: nn.Module, draft: Draft, args: tuple, kwargs: dict) -> Arguments:
        """`layer` is the module whose first argument is the attention input."""
        self.arrive(draft)
        return self.edit_argument(draft, "x", args, _in_signature_order(layer, kwargs))[1]
