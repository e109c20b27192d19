"""A call's states and OV maps in the stored basis, or with both ends of each edge in the residual stream.

In the residual basis, x is the pre-norm's result before its gain and bias, M_h is diag(gain) W_V W_O followed by
whatever acts between the sublayer and the stream, and each query's transports are divided by the scale of its stream.
That last number is the same for all heads and keys, so it multiplies a row's finished sums and no kernel sees it.

`Maps` is the side of a basis that depends only on one layer's weights and norms. `Basis` is the side that depends on
the call, which may be a stack of layers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.edge_sample import DrawnEdges
from headwalk.engine.messages import newest_values, sublayer_output, unbiased_values
from headwalk.engine.sweep import Sweep
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.record.stacks import by_layer, for_each_input, with_each_weights
from headwalk.transport.frames import Frame, Norm, centred
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.precision import at_least_fp32

T = TypeVar("T")
BASES = ("residual", "stored")
_NO_FRAME = Frame()


def _mean_writes(weights: OVWeights) -> Float[Tensor, "head d_head 1"]:
    """W_O times the unit vector along (1, ..., 1)."""
    W_O = at_least_fp32(weights.W_O.detach())
    return W_O.sum(2, keepdim=True) / W_O.shape[2] ** 0.5


class Maps:
    """One layer's OV maps in one basis. A whole copy of the weights is made only for what reads them all anyway."""

    def __init__(self, stored: OVWeights, frame: Frame | str, reads_the_stream: bool, centres: bool) -> None:
        self._stored = stored
        if isinstance(frame, str):
            raise NotApplicableError(
                f"its residual basis is unknown, since {frame}; basis='stored' needs none"
            )
        self.frame = frame
        # The norm whose result W_V reads.
        self.reading = frame.value_norm or (frame.pre_norm if reads_the_stream else None)
        # Whether what the layer writes is centred, since no LayerNorm can see its mean.
        self.centres = centres or (frame.pre_norm is not None and frame.pre_norm.centres)
        self.has_gains = frame.has_gains
        self.is_stored = not (frame.pre_norm or self.reading or self.has_gains or centres)

    def _memo(self, name: str) -> dict[Any, Any]:
        """For results that stand while both the weights and the frame do."""
        memos = self._stored.memo
        if "frame" not in memos or memos["frame"][0] != self.frame.mark:
            memos["frame"] = self.frame.mark, {}
        return memos["frame"][1].setdefault((name, self.centres), {})

    def written(self, vectors: Tensor, centres: bool) -> Tensor:
        """The sublayer's output as it joins the stream, but for `scale`."""
        post_norm = self.frame.post_norm
        gain = self.frame.gain
        vectors = at_least_fp32(vectors)
        if post_norm is not None:
            vectors = (centred(vectors) if post_norm.centres else vectors) * post_norm.gain
        vectors = vectors if gain is None else vectors * gain
        return centred(vectors) if centres else vectors

    def _bias_as_values(self) -> Float[Tensor, "group d_head"]:
        assert self.reading is not None and self.reading.bias is not None
        W_V = at_least_fp32(self._stored.W_V)
        return self.reading.bias.to(W_V).expand(W_V.shape[1]) @ W_V

    @cached_property
    def weights(self) -> OVWeights:
        return self._folded()

    def _folded(self) -> OVWeights:
        if self.is_stored:
            return self._stored
        stored, reading = self._stored, self.reading
        W_V, b_V = stored.W_V, stored.b_V
        if reading is not None:
            W_V = W_V * reading.gain[:, None]
            W_V = centred(W_V, 1) if reading.centres else W_V
            b_V = b_V if reading.bias is None else b_V + self._bias_as_values()
        W_O, b_O = (self.written(part, self.centres) for part in (stored.W_O, stored.b_O))
        return replace(stored, W_V=W_V, b_V=b_V, W_O=W_O, b_O=b_O, memo=self.memo)

    @property
    def memo(self) -> dict[Any, Any]:
        """That of `weights`."""
        return self._stored.memo if self.is_stored else self._memo("weights")

    def derived(self, build: Callable[[OVWeights], T]) -> T:
        """As `weights.derived`, but the weights are built only if the result is not known, and are not kept."""
        return self.memo[build] if build in self.memo else self._folded().derived(build)

    @cached_property
    def uncentred(self) -> OVWeights:
        """For sums over v that never read W_V, and without the last centring of what is written.

        Most models then keep their own W_O.
        """
        weights = self._stored
        if self.reading is not None and self.reading.bias is not None:
            memo = self._memo("bias")
            if "values" not in memo:
                memo["values"] = self._bias_as_values().detach()
            weights = replace(weights, b_V=weights.b_V + memo["values"])
        if self.has_gains:
            W_O, b_O = (self.written(part, centres=False) for part in (weights.W_O, weights.b_O))
            weights = replace(weights, W_O=W_O, b_O=b_O, memo=self._memo("uncentred"))
        return weights


class Basis:
    """One call in one basis."""

    def __init__(self, call: AttentionCall, name: str, centres: bool = False) -> None:
        """`centres` takes the mean off what the layer writes even if it has no pre-norm."""
        self._call = call
        reads_the_stream = call.source_tokens is None and call.state is None
        self.layers = [
            Maps(weights, _NO_FRAME if name == "stored" else frame, reads_the_stream, centres)
            for weights, frame in zip(call.each_weights(), call.layer_frames or [call.frame], strict=True)
        ]
        # A stack's layers differ only in the values of their weights, gains and biases.
        self._first = self.layers[0]
        self.centres = self._first.centres

    @property
    def maps(self) -> Maps:
        """For a call of one layer."""
        (maps,) = self.layers
        return maps

    @property
    def weights(self) -> OVWeights:
        return self.maps.weights

    @cached_property
    def scale(self) -> Float[Tensor, "batch query"] | None:
        """What each row's transports are multiplied by, besides what `weights` holds. None where that is 1."""
        call = self._call
        frame = self._first.frame
        divisors = []
        without_padding = call.attention.visibility.without_padding
        if frame.pre_norm is not None:
            assert call.stream is not None
            divisors.append(frame.pre_norm.scale(without_padding(call.of_queries(call.stream), "query_real")))
        if frame.post_norm is not None:
            divisors.append(frame.post_norm.scale(sublayer_output(call)))
        if not divisors:
            return None
        divisor = reduce(torch.mul, divisors)[..., 0]
        return (frame.factor / divisor.where(divisor > 0, torch.inf)).to(call.attention.dtype)

    def scaled(self, per_row: Tensor, power: int = 1) -> Tensor:
        """For a `[batch, ..., query]` quantity of this degree in the transports."""
        if self.scale is None:
            return per_row
        factor = self.scale.view(len(per_row), *[1] * (per_row.ndim - 2), -1).to(per_row.device)
        return per_row * (factor if power == 1 else factor**power)

    def scaled_edges(
        self, per_edge: Float[Tensor, "edge n"], edges: DrawnEdges, power: int = 1
    ) -> Float[Tensor, "edge n"]:
        if self.scale is None:
            return per_edge
        return per_edge * self.scale[edges.inputs, edges.queries, None] ** power

    @cached_property
    def state(self) -> Float[Tensor, "batch pos d"] | None:
        """What the energies compare the messages with, for all the new tokens."""
        call = self._call

        def norm_of(maps: Maps) -> Norm | None:
            return maps.frame.pre_norm if call.state is not None else maps.reading

        norm = norm_of(self._first)
        if norm is None or call.compared_state is None:
            return call.compared_state
        stream = call.stream if norm is self._first.frame.pre_norm else None
        return by_layer(Norm.undone, list(map(norm_of, self.layers)), call.compared_state, stream)

    def applied(self, call: AttentionCall) -> AttentionCall:
        """This call, or some of its edges, with the basis's weights, output and compared state."""
        if self.maps.is_stored:
            return call
        output = None if call.output is None else self.maps.written(call.output, self.centres)
        return replace(call, weights=self.weights, output=output, state=self.state)

    def gated(self, call: AttentionCall) -> AttentionCall:
        """With `scale` as a part of its gate, for what does not go through the fused kernels."""
        if self.scale is None:
            return call
        gate = self.scale[..., None, None].expand(-1, -1, call.attention.shape[1], 1)
        return replace(call, gate=gate if call.gate is None else gate * call.gate)

    def uncentred(self, call: AttentionCall) -> AttentionCall:
        """As `applied`, with `Maps.uncentred`. `grams` and the alignment each take the mean off by themselves."""
        if self._first.is_stored:
            return call
        output = call.output
        if self._first.has_gains and output is not None:
            output = self.maps.written(output, centres=False)
        return with_each_weights(
            call, [maps.uncentred for maps in self.layers], output=output, state=self.state
        )

    def grams(self, uncentred: AttentionCall, sweep: Sweep) -> Float[Tensor, "batch new head head"]:
        """Of the new tokens' messages, before any gate and before `scale`."""
        new, each = uncentred.tokens.new, uncentred.each_weights()
        # A kernel multiplies fastest in the model's own dtype, and can take a plain bias off by itself.
        keeps_bias = uncentred.value_scale is None and not is_absent(each[0].b_V) and not self.centres
        is_raw = keeps_bias or is_absent(each[0].b_V)
        values = newest_values(uncentred, new) if is_raw else unbiased_values(uncentred, new)

        def of_layer(weights: OVWeights, own: Tensor) -> Tensor:
            return sweep.backend.message_grams(own, weights.b_V if keeps_bias else None, weights)

        grams = by_layer(of_layer, each, values)
        if not self.centres:
            return grams
        values = per_head(at_least_fp32(values), each[0].heads, 1)
        mean_writes = for_each_input([weights.derived(_mean_writes) for weights in each], len(values))
        means = torch.linalg.vecdot(values, mean_writes.mT.to(values.dtype)).mT
        return grams.addcmul_(means[..., None], means[..., None, :], value=-1)
