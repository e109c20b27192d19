"""Confirms, for every token, that v = x W_V + b_V and output = z W_O + b_O, along one random direction."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from headwalk.record import Visibility
from headwalk.tap.checks import tolerance
from headwalk.tap.random_projections import Sketch, project
from headwalk.transport.ov import OVWeights, is_absent
from headwalk.transport.precision import at_least_fp32, no_autocast

NOT_AFFINE_VALUES = "its values are not x W_V + b_V: a hook, a norm or a clamp changes them on the way"
NOT_AFFINE_OUTPUT = (
    "its output is not z W_O + b_O: a hook, or something other than a gate or an RMS norm, acts between the "
    "attention and the end of the output projection"
)


def with_output_gain(weights: OVWeights, gain: Float[Tensor, "head d_head"]) -> OVWeights:
    """A norm's gain on z, folded into W_O. What is derived from the result stands for as long as the gain does."""
    mark = gain.detach().cpu().numpy().tobytes()
    if weights.memo.get("gain", (None,))[0] != mark:
        weights.memo["gain"] = mark, {}
    W_O = at_least_fp32(weights.W_O) * gain[..., None].to(weights.W_O.device)
    return replace(weights, W_O=W_O, memo=weights.memo["gain"][1])


class ValuePath:
    """One call's check of its weights. The `CallBuilder` calls `wrong_values`, `expect_output`, then `wrong_output`."""

    def __init__(self, weights: OVWeights, sketch: Sketch, visibility: Visibility) -> None:
        self.weights = replace(weights, memo=sketch.memo)
        self._sketch, self._visibility = sketch, visibility
        # A quantised layer may compute in a coarser dtype than its input has.
        self._weight_slack = tolerance(weights.W_V, weights.W_O)
        self._expected: tuple[Tensor, Tensor, float] | None = None

    def _among_real(self, wrong: Bool[Tensor, "batch pos"], table: str) -> Bool[Tensor, "batch pos"]:
        if not self._visibility.padded:
            return wrong
        return wrong & self._visibility.on(wrong.device, table)[:, -wrong.shape[1] :]

    @torch.no_grad()
    def wrong_values(
        self,
        x: Float[Tensor, "batch pos d"],
        v: Float[Tensor, "batch group pos d_head"],
        scale: Float[Tensor, "batch pos group"] | None = None,
    ) -> Bool[Tensor, "batch pos"]:
        slack, W_V = max(tolerance(x, v), self._weight_slack), self._sketch.W_V
        with no_autocast(x.device):
            x, v = x.to(W_V.dtype), v.to(W_V.dtype).transpose(1, 2)
            v = v if scale is None else v / scale[..., None]
            error = linear(x, W_V) - project(v)
            size = vector_norm(v, dim=(-1, -2)).add_(vector_norm(x, dim=-1), alpha=self._sketch.sizes[0])
            if not is_absent(self.weights.b_V):
                b_V = project(self.weights.b_V)
                error, size = error + b_V, size + vector_norm(b_V)
        return self._among_real(vector_norm(error, dim=-1) > slack * size, "key_real")

    @torch.no_grad()
    def expect_output(
        self, z: Float[Tensor, "batch query head d_head"], coarsest: Tensor | None = None
    ) -> None:
        """Call this before anything can change z in place. `coarsest` has the dtype that z was rounded to."""
        with no_autocast(z.device):
            flat = z.flatten(2).to(self._sketch.W_O.dtype)
            expected, size = flat @ self._sketch.W_O, vector_norm(flat, dim=-1) * self._sketch.sizes[1]
            if not is_absent(self.weights.b_O):
                b_O = project(self.weights.b_O)
                expected, size = expected + b_O, size + b_O.abs()
            self._expected = (
                expected,
                size,
                max(tolerance(z if coarsest is None else coarsest), self._weight_slack),
            )

    @torch.no_grad()
    def wrong_output(
        self, output: Float[Tensor, "batch query d"]
    ) -> tuple[Bool[Tensor, "batch query"], Float[Tensor, "batch query"]]:
        """Also each token's projection, which is finite only if its output is."""
        assert self._expected is not None
        expected, size, slack = self._expected
        slack = max(slack, tolerance(output))
        with no_autocast(output.device):
            output = at_least_fp32(output.to(expected.device))
            projected, size = project(output), size + vector_norm(output, dim=-1)
        # Anything that is not finite leaves a NaN, which is true.
        excess = (projected - expected).abs_().sub_(size, alpha=slack)
        return self._among_real(excess.relu_().bool(), "query_real"), projected
