"""`Connection`: one attention layer on one batch, as a walk over tokens with a transport on each edge.

It is the public face of one layer's record. It holds no results: each method checks its arguments, has the engine work
the answer out from the record, and says which layer a refusal is about.
"""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk._typing import Indices, checked, one_of
from headwalk.captures.exports import to_networkx, token_labels
from headwalk.captures.files import qk_or_reason, with_qk, write_capture
from headwalk.captures.indexing import batch_rows, index_within, one_edge
from headwalk.captures.linear_maps import Factored, Operator, edge_transport
from headwalk.captures.origin import Origin
from headwalk.captures.pairwise import PatternTile, full_scores, with_plain_tables
from headwalk.captures.qk_maps import FixedQK, RotaryQK, qk_of
from headwalk.captures.retaining import pass_gradient_to, shown_z, without_retaining
from headwalk.captures.writes import written_by
from headwalk.engine.attending import assemble, full_pattern, pattern_pieces
from headwalk.engine.basis import BASES
from headwalk.engine.energy import energy_terms, row_entropy, square_weights
from headwalk.engine.messages import (
    contributions,
    newest_values,
    real_queries,
    rebuilt_output,
    squares_by_grams,
    squares_by_values,
    value_grams,
)
from headwalk.engine.rewrites import edited_samples, require_repeatable
from headwalk.engine.routing import head_results, route_of
from headwalk.engine.scales import gated
from headwalk.engine.sparse import edge_weights
from headwalk.engine.sweep import Sweep
from headwalk.errors import NotApplicableError
from headwalk.files import PathLike
from headwalk.record import AttentionCall, Tokens
from headwalk.record.fingerprints import digest
from headwalk.record.inputs import RunInputs
from headwalk.record.reindexing import moved, of_inputs
from headwalk.transport.precision import no_autocast

F = TypeVar("F", bound=Callable[..., Any])


def _computed(method: F) -> F:
    """Run outside autocast, and say which layer a refusal is about."""

    @wraps(method)
    def wrapper(self: "Connection", *args: Any, **kwargs: Any) -> Any:
        require_repeatable(self._call.attention, self._samples)
        try:
            with no_autocast(self._call.attention.device):
                return method(self, *args, **kwargs)
        except NotApplicableError as reason:
            if str(reason).startswith("Connection."):
                raise
            raise NotApplicableError(
                f"Connection.{method.__name__} does not apply to layer {self.layer}: {reason}."
            ) from None

    return cast(F, wrapper)


class Connection:
    """Holds q, k, v and x, and builds anything larger only when asked.

    Indices are the batch's own, padding included; padding rows and columns are zero. In a cached
    decoding step the queries are the new tokens, and the keys are those that the cache holds.
    """

    def __init__(
        self,
        call: AttentionCall,
        layer: int,
        module: str,
        rows: Tensor | None = None,
        *,
        _origin: Origin | None = None,
    ) -> None:
        self._call = call
        self._origin = _origin
        self.layer = layer
        self.module = module
        self._rows = call.tokens.counted if rows is None else rows
        self._rows_were_read = False
        self._retained_pattern: Tensor | None = None
        self._z: Tensor | None = None
        self._samples = edited_samples(call.attention)

    def __repr__(self) -> str:
        batch, heads, queries, keys = self._call.attention.shape
        return f"Connection(layer={self.layer}, batch={batch}, heads={heads}, queries={queries}, keys={keys})"

    def _tokenizer(self) -> Any:
        return None if self._origin is None else self._origin.tokenizer

    @cached_property
    def _digest(self) -> str:
        """Tells this call from one on other inputs, or under other edits."""
        call = self._call
        ends = call.v[:, 0, -1] if call.z is None else real_queries(call, call.z.flatten(2)).sum(1)
        return digest(ends.detach().float().cpu().numpy().tobytes())

    @cached_property
    def _tokens(self) -> Tokens:
        """For selectors. A capture that was saved or cut no longer knows its run, so it stands for a whole one."""
        tokens = self._call.tokens
        if tokens.numbers is not None:
            return tokens.as_finished
        return tokens.on_their_own(RunInputs(self._tokenizer, tokens.size))

    @property
    def n_heads(self) -> int:
        return self._call.attention.shape[1]

    @property
    def query_mask(self) -> Bool[Tensor, "batch query"]:
        """The rows to average over: real tokens, narrowed by a statistic's `queries=`."""
        self._rows_were_read = True
        return self._rows.to(self._call.attention.device)

    @property
    def key_mask(self) -> Bool[Tensor, "batch key"]:
        return self._call.attention.visibility.real_on(self._call.attention.device)[1]

    @property
    def key_positions(self) -> Int[Tensor, "batch key"]:
        """Each key's position among its input's real tokens; -1 for padding."""
        return self._call.key_positions.to(self._call.attention.device)

    @property
    def token_ids(self) -> Int[Tensor, "batch query"] | None:
        tokens = self._call.tokens
        return None if tokens.ids is None else tokens.ids[:, tokens.past :].to(self._call.attention.device)

    @property
    @_computed
    def q(self) -> Float[Tensor, "batch head query d_key"]:
        """Queries as the softmax saw them, after any norm and rotation."""
        return _known(self._call.attention.q, "the host's scores are not a plain product of q and k")

    @property
    @_computed
    def k(self) -> Float[Tensor, "batch group key d_key"]:
        return _known(self._call.attention.k, "the host's scores are not a plain product of q and k")

    @property
    def v(self) -> Float[Tensor, "batch group key d_head"]:
        return self._call.v

    @property
    @_computed
    def z(self) -> Float[Tensor, "batch query head d_head"]:
        """Each head's result before any gate and W_O, after any edit to it."""
        # The same tensor each time, so that it can retain its gradient.
        if self._z is None:
            self._z = shown_z(self._call)
        return self._z

    @property
    @_computed
    def x(self) -> Float[Tensor, "batch pos d_in"]:
        """What W_V reads: the state after the pre-norm."""
        return _known(self._call.x, self._call.no_transport or "its value projection was not found")

    @property
    @_computed
    def residual(self) -> Float[Tensor, "batch query d_model"]:
        """The stream that enters this layer's block, after any edit to it."""
        residual = self._call.residual
        fits = residual is not None and residual.shape[:2] == self._rows.shape
        return _known(residual if fits else None, "the residual stream entering its block could not be read")

    @property
    @_computed
    def ov(self) -> Factored:
        """M_h = W_V W_O, factored, `[head, d_model, d_model]`.

        It holds a norm's gain, but not the number by which a norm or a gate scales each token.
        """
        return Factored(*self._call.fixed_weights().ov())

    @property
    @_computed
    def qk(self) -> FixedQK | RotaryQK:
        """W_Q W_K^T, factored, without biases or the scale. A layer with a norm on q or k has none.

        On a rotary layer, call it: `qk(offset)` is the matrix for a query so many tokens after its key.
        """
        return qk_of(self._call, self.layer, self._origin)

    @_computed
    def scores(self) -> Float[Tensor, "batch head query key"]:
        """What the softmax was given, after any soft cap, position bias and edit. Where there is no edge it is -inf."""
        return without_retaining(full_scores(self._call), "scores()")

    @_computed
    def pattern(self) -> Float[Tensor, "batch head query key"]:
        """Attention before dropout. Under `grad=True`, `retain_grad()` on it gives the loss's gradient there."""
        if self._retained_pattern is not None:
            return self._retained_pattern
        pattern = full_pattern(self._call.attention)
        if pattern.requires_grad:
            vars(pattern)["retain_grad"] = partial(self._retain, weakref.ref(pattern))
        return pattern

    def _retain(self, shown: weakref.ref) -> None:
        """From now on the pattern is kept, and gets the gradient that the model's own has."""
        # In `pattern().retain_grad()`, nothing holds the pattern by now.
        pattern = shown()
        if pattern is None:
            pattern = self.pattern()
        pass_gradient_to(weakref.ref(pattern), self._call)
        vars(pattern).pop("retain_grad", None)
        pattern.retain_grad()
        self._retained_pattern = pattern

    def tiles(self) -> Iterator[PatternTile]:
        """The pattern in pieces of bounded size. Every real row is in exactly one."""
        attention = self._call.attention
        require_repeatable(attention, self._samples)
        queries, keys = self._call.query_positions.to(attention.device), self.key_positions
        for batch, rows, columns, pattern in pattern_pieces(attention):
            yield PatternTile(batch, rows, columns, pattern, queries[batch, rows], keys[batch, columns])

    @_computed
    def edges(self) -> tuple[Int[Tensor, "3 edge"], Float[Tensor, "edge head"]]:
        """For a sparse layer, in its own order: each edge's input, query and key, and its attention."""
        if (edges := self._call.attention.edges) is None:
            raise NotApplicableError("it is dense, so use pattern()")
        return edges.ends, edge_weights(self._call.attention).pattern

    @_computed
    def walk(self) -> Float[Tensor, "batch query key"]:
        """The mean of the heads' patterns."""
        return without_retaining(assemble(self._call.attention, lambda tile: tile.walk), "walk()")

    @checked
    @_computed
    def mixing_weights(
        self, query: SupportsIndex, key: SupportsIndex, *, batch: SupportsIndex = 0
    ) -> Float[Tensor, "head"]:
        """Each head's share of one edge's attention. Right even where that attention underflows."""
        tile, column = one_edge(self._call.attention, self.layer, batch, query, key)
        return tile.head_logs[0, :, 0, column].softmax(0)

    @checked
    @_computed
    def transport(self, query: SupportsIndex, key: SupportsIndex, *, batch: SupportsIndex = 0) -> Factored:
        """O for one edge: the heads' OV maps, mixed by their shares of its attention.

        It includes the key's value scale and the query's gate. It leaves out the value bias, which on a sink's edge
        is no small term.
        """
        call = self._call
        weights = call.transport_weights(with_routes=True)
        shares = self.mixing_weights(query, key, batch=batch)
        omega = None if call.routes is None else self.route(query, key, batch=batch)
        return edge_transport(call, weights, shares, omega, *map(operator.index, (batch, query, key)))

    @checked
    @_computed
    def route(
        self, query: SupportsIndex, key: SupportsIndex, *, batch: SupportsIndex = 0
    ) -> Float[Tensor, "receiver source"]:
        """Omega for one edge, under `CrossHeadRouting`."""
        if self._call.routes is None:
            raise NotApplicableError("no CrossHeadRouting acted on it")
        tile, column = one_edge(self._call.attention, self.layer, batch, query, key)
        return route_of(tile, column, self._call.routes)

    @_computed
    def head_outputs(self) -> Float[Tensor, "batch query head d_out"]:
        """What each head writes, value bias included. Their sum plus b_O is `output()`."""
        W_O = self._call.transport_weights(with_routes=True).W_O
        z = gated(self._call, head_results(self._call))
        return without_retaining(torch.einsum("bqhk,hkd->bqhd", z, W_O.to(z.dtype)), "head_outputs()")

    @_computed
    def output(self) -> Float[Tensor, "batch query d_out"]:
        """The sublayer's output, H sum_j A_ij x_j O_ij plus its biases."""
        return without_retaining(rebuilt_output(self._call), "output()")

    @checked
    @_computed
    def write(
        self,
        query: SupportsIndex,
        key: SupportsIndex | None = None,
        *,
        head: SupportsIndex | None = None,
        batch: SupportsIndex = 0,
    ) -> Float[Tensor, "d_out"]:
        """The vector that an edge, a head or the layer adds at `query`, value bias included.

        With no `key` it is summed over the keys, and with no `head` over the heads. b_O is in none of these.
        """
        return written_by(self._call, batch, query, key, head)

    @checked
    @_computed
    def energy(self, *, basis: str = "residual") -> Float[Tensor, "batch query"]:
        """Each token's part of the connection energy; an input's parts sum to its `connection_energy`.

        `basis` is as for `Transport`.
        """
        one_of(basis, "basis", *BASES)
        terms = energy_terms(self._call, basis)
        total = 2 * terms.square.sum(-1, keepdim=True)
        return terms.energy / total.clamp(min=torch.finfo(total.dtype).tiny)

    @_computed
    def entropy(self) -> Float[Tensor, "batch head query"]:
        """Each row's entropy, in nats."""
        return row_entropy(self._call.attention)

    @_computed
    def contributions(self) -> Float[Tensor, "batch query key"]:
        """The norm of the vector that each edge adds to its query, value bias included."""
        with torch.no_grad():
            call = self._call
            keys = call.v.shape[2]
            if call.has_vector_gate:
                squares = squares_by_values(call, newest_values(call, keys))
            else:
                squares = squares_by_grams(call, value_grams(call, Sweep(call.attention), keys))
            return assemble(call.attention, lambda tile: contributions(tile, squares))

    @property
    @_computed
    def propagator(self) -> Operator:
        """T, with (T f)_i = sum_j A_ij f_j O_ij. Apart from its biases, the sublayer's output is H T x.

        Like the attention, gates and value scales stay as they were for x.
        """
        square_weights(self._call, with_scales=True)
        if self._call.tokens.past:
            raise NotApplicableError("a decoding step holds only the operator's last rows")
        return Operator(self._call, self._samples, 0.0, 1.0, 0.0)

    @property
    def generator(self) -> Operator:
        """L = I - T."""
        return replace(self.propagator, identity=1.0, forward=-1.0)

    def _plain_call(self) -> AttentionCall:
        require_repeatable(self._call.attention, self._samples)
        return with_plain_tables(self._call)

    @checked
    def select(self, *, batch: Indices | slice) -> "Connection":
        """These rows of the batch, in this order. A row may be repeated."""
        call = of_inputs(self._plain_call(), batch_rows(batch, self._call.tokens.size))
        return Connection(call, self.layer, self.module, _origin=self._origin)

    @checked
    def to(self, device: torch.device | str) -> "Connection":
        """The same on another device."""
        call = moved(self._plain_call(), torch.device(device))
        qk = qk_or_reason(call)
        call = with_qk(call, qk if isinstance(qk, str) else tuple(part.to(device) for part in qk))
        return Connection(call, self.layer, self.module, _origin=self._origin)

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned safetensors, for `hw.load_capture`."""
        write_capture(path, {self.layer: (self.module, self._plain_call())}, self._origin, None)

    def _one_input(self, batch: SupportsIndex, tokens: Iterable[str] | None) -> tuple[int, list[str]]:
        """A row of the batch, and a label for each of its real tokens."""
        call = self._call
        call.require_one_token_set()
        if call.tokens.past:
            raise NotApplicableError("a decoding step holds only the last rows; capture the finished text")
        row = index_within(batch, call.tokens.size, "batch")
        return row, token_labels(call.tokens, row, tokens, self._tokenizer)

    @checked
    @_computed
    def to_networkx(
        self,
        *,
        batch: SupportsIndex = 0,
        head: SupportsIndex | None = None,
        threshold: float = 0.0,
        top_k: int | None = None,
        tokens: Iterable[str] | None = None,
    ) -> Any:
        """One input's walk, or one head's pattern, as a `DiGraph` whose edges run from key to query.

        Nodes are positions among the real tokens. An edge is kept if its `weight` is at least `threshold` and
        among its query's `top_k`. A causal layer's graph is acyclic apart from self-loops.
        """
        row, labels = self._one_input(batch, tokens)
        chosen = None if head is None else index_within(head, self.n_heads, "head")
        return to_networkx(self._call, row, labels, chosen, threshold, top_k)

    @checked
    @_computed
    def to_circuitsvis(
        self, *, batch: SupportsIndex = 0, tokens: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """`tokens` and `attention`, without padding, for `circuitsvis.attention.attention_patterns(**...)`."""
        row, labels = self._one_input(batch, tokens)
        real = self._call.tokens.real[row]
        pattern = assemble(self._call.attention, lambda tile: tile.pattern, self.n_heads, row=row)
        return {"tokens": labels, "attention": pattern[0].detach().cpu()[:, real][:, :, real].numpy()}


def _known(tensor: Tensor | None, reason: str) -> Tensor:
    if tensor is None:
        raise NotApplicableError(reason)
    return tensor
