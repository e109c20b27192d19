"""Follows a graph token: a learned node that a dense model adds to each graph, as Graphormer does.

The first layer then has more slots than the graphs have nodes. Which slots are the token's shows where one of the
model's parameters turns up among the states, or failing that in the layer's mask.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import hidden_state
from headwalk.record.edge_lists import Graph
from headwalk.tap import ForwardInputs, Hooks, Sublayer
from headwalk.tap.introspection import is_librarys, named_parts
from headwalk.tap.threads import PerThread

_MOST_TOKENS = 16


class _Layout(NamedTuple):
    real: Bool[Tensor, "batch slot"]
    # As in `Graph`.
    added: tuple[int, int] | None


def _might_be_tokens(module: nn.Module) -> list[Tensor]:
    if is_librarys(module) and not isinstance(module, nn.Embedding):
        return []
    parameters = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p) and p.ndim)
    return [p for p in parameters if 0 < p.numel() <= _MOST_TOKENS * p.shape[-1]]


def _layouts(
    nodes: Bool[Tensor, "batch node"], width: int, count: int
) -> list[tuple[_Layout, Bool[Tensor, "batch slot"]]]:
    """With the tokens' own slots: before the nodes, straight after them, or after the padding."""
    slots = torch.arange(width, device="cpu").expand(len(nodes), -1)
    sizes = nodes.sum(1, keepdim=True)
    compact = slots < sizes + count
    last = slots >= width - count
    return [
        (_Layout(compact, (count, 0)), slots < count),
        (_Layout(compact, (0, count)), compact & (slots >= sizes)),
        (_Layout((slots < sizes) | last, (0, count)), last),
    ]


def _sighted(
    state: Float[Tensor, "a b d"], token: Tensor, nodes: Bool[Tensor, "batch node"]
) -> _Layout | None:
    if token.shape[-1] != state.shape[2]:
        return None
    rows = token.detach().reshape(-1, state.shape[2]).to(state).repeat(len(nodes), 1)
    count = len(rows) // len(nodes)
    found = [
        layout
        for own in (state, state.transpose(0, 1))
        if len(own) == len(nodes) and own.shape[1] >= nodes.shape[1] + count
        for layout, slots in _layouts(nodes, own.shape[1], count)
        if torch.equal(own[slots.to(own.device)], rows)
    ]
    return found[-1] if len({layout.added for layout in found}) == 1 else None


def _from_mask(
    nodes: Bool[Tensor, "batch node"], width: int, shown: Bool[Tensor, "batch slot"] | None
) -> _Layout:
    """A mask shows how many tokens there are, but not their end, unless padding comes between."""
    count = width - nodes.shape[1] if shown is None else int(shown[0].sum() - nodes[0].sum())
    (first, _), _, (last, _) = _layouts(nodes, width, count)
    if count >= 0 and (shown is None or torch.equal(shown, first.real)):
        return _Layout(first.real, None if count else (0, 0))
    if count > 0 and shown is not None and torch.equal(shown, last.real):
        return last
    raise UnsupportedModelError(
        f"An attention layer has {width} slots for graphs of up to {nodes.shape[1]} nodes, and its mask does not show "
        "each graph's nodes with equally many more. Without the right mask, real nodes attend to padding."
    )


def _laid_out(graph: Graph, nodes: Bool[Tensor, "batch node"], layout: _Layout) -> Graph:
    before = 0 if layout.added is None else layout.added[0]
    places = layout.real.cumsum(1) - 1 - before
    is_node = layout.real & (places >= 0) & (places < nodes.sum(1, keepdim=True))
    labels = graph.node_labels.new_zeros(*is_node.shape, graph.node_labels.shape[2] + 1)
    labels[..., :-1][is_node] = graph.node_labels[nodes]
    # Each token has a label of its own, so that no symmetry exchanges it.
    is_token = layout.real & ~is_node
    labels[..., -1] = is_token.cumsum(1).where(is_token, 0)
    edges = None if layout.added is None else graph.edges
    if edges is not None:
        edges = replace(
            edges, receivers=edges.receivers + before, senders=edges.senders + before, slots=is_node.shape[1]
        )
    return replace(graph, edges=edges, node_labels=labels, added=layout.added)


class GraphToken:
    """Looks for one of the model's parameters among the states that its modules get, up to the first layer."""

    def __init__(self, stack: nn.Module, sublayers: list[Sublayer], hooks: Hooks) -> None:
        # The call's nodes until the token is seen, and then its layout.
        self._nodes = PerThread[Tensor | None](None)
        self._seen = PerThread[_Layout | None](None)
        self._stack, self._sublayers, self._hooks = stack, sublayers, hooks
        self._tokens: list[Tensor] | None = None

    def _watch(self) -> list[Tensor]:
        inner = {part for sublayer in self._sublayers[1:] for part in named_parts(sublayer.block)}
        inner -= named_parts(self._sublayers[0].block).keys()
        parts = [part for part in named_parts(self._stack) if part not in inner]
        tokens = [token for part in parts for token in _might_be_tokens(part)]
        if tokens:
            for part in parts[1:]:
                self._hooks.before(part, partial(self._look, tokens), first=True)
        return tokens

    def _look(self, tokens: list[Tensor], args: tuple, kwargs: dict) -> None:
        nodes, state = self._nodes.value, hidden_state(args, kwargs)
        if (
            nodes is None
            or state is None
            or state.is_nested
            or state.ndim != 3
            or not state.is_floating_point()
        ):
            return
        if layout := next(filter(None, (_sighted(state, token, nodes) for token in tokens)), None):
            self._nodes.value = None
            self._seen.value = layout

    def expecting(self, inputs: ForwardInputs) -> ForwardInputs:
        """Call this as a forward call begins."""
        self._nodes.value = self._seen.value = None
        if inputs.graph is None or inputs.graph.node_types:
            return inputs
        if self._tokens is None:
            self._tokens = self._watch()
        self._nodes.value = inputs.mask
        return replace(inputs, widened=partial(self._widened, inputs))

    def _widened(
        self, inputs: ForwardInputs, width: int, shown: Bool[Tensor, "batch slot"] | None
    ) -> ForwardInputs:
        assert inputs.graph is not None
        self._nodes.value = None
        layout = self._seen.value
        # torch's encoder may trim the padding, and a token of zeros looks like it, so a mask has the last word.
        if layout is None or shown is not None or layout.real.shape[1] != width:
            seen = None if layout is None else layout.added
            layout = _from_mask(inputs.mask, width, shown)
            if layout.added is None and seen and sum(seen) == layout.real[0].sum() - inputs.mask[0].sum():
                layout = layout._replace(added=seen)
        graph = _laid_out(inputs.graph, inputs.mask, layout)
        return replace(inputs, content=graph.node_labels, mask=layout.real, graph=graph)
