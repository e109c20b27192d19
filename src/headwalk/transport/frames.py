"""What stands between an attention sublayer and the residual stream: norms, each as a linear map at a fixed scale."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.transport.precision import at_least_fp32

# Where a norm's bias is this many times its gain, rounding its result loses the state's own digits.
_SWAMPING_BIAS = 16


def centred(vectors: Tensor, dim: int = -1) -> Tensor:
    return vectors - vectors.mean(dim, keepdim=True)


@dataclass(frozen=True, eq=False)
class Norm:
    """A LayerNorm or an RMSNorm."""

    gain: Float[Tensor, "#d"]
    bias: Float[Tensor, "#d"] | None
    eps: float
    centres: bool
    # Whether every feature is `readable`. It is told from a copy on the CPU, so that asking waits for nothing.
    is_readable: bool = False

    def _centred(self, vectors: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead d"]:
        return centred(vectors) if self.centres else vectors

    def scale(self, state: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead 1"]:
        """What it divides this state by."""
        size = torch.linalg.vector_norm(self._centred(at_least_fp32(state)), dim=-1, keepdim=True)
        return (size.square() / state.shape[-1] + self.eps).sqrt()

    def held(self, vectors: Tensor, state: Tensor) -> Tensor:
        """What a part of `state` becomes, with the scale held at the whole state's."""
        return self._centred(vectors) * self.gain.to(vectors) / self.scale(state).to(vectors)

    def held_back(self, directions: Tensor, state: Tensor) -> Tensor:
        """The transpose of `held`."""
        return self._centred(directions * self.gain.to(directions)) / self.scale(state).to(directions)

    def whole(self, state: Tensor) -> Tensor:
        result = self.held(at_least_fp32(state), state)
        return result if self.bias is None else result + self.bias.to(state.device)

    @cached_property
    def readable(self) -> Bool[Tensor, "_"]:
        """The features that can be read back from its result."""
        return _SWAMPING_BIAS * self.gain.abs() > (0 if self.bias is None else self.bias.abs())

    def undone(
        self, result: Float[Tensor, "*lead d"], state: Float[Tensor, "*lead d"] | None
    ) -> Float[Tensor, "*lead d"]:
        """Its result without the gain and the bias. That follows any edit to the result, which `state` would not."""
        plain = result if self.bias is None else result - self.bias
        if self.is_readable:
            return plain / self.gain
        hidden = 0 if state is None else self._centred(at_least_fp32(state)) / self.scale(state)
        return (plain / self.gain.where(self.readable, 1)).where(self.readable, hidden)


@dataclass(frozen=True, eq=False)
class Frame:
    """A sublayer reads `pre_norm(stream)`, and adds `post_norm(output) * gain * factor` to the stream."""

    pre_norm: Norm | None = None
    # Set where W_V reads another norm's result: a latent's, or an earlier layer's.
    value_norm: Norm | None = None
    post_norm: Norm | None = None
    gain: Float[Tensor, "#d"] | None = None
    factor: float = 1.0
    # Equal for two frames of one layer only if their values are.
    mark: Hashable = None

    @property
    def has_gains(self) -> bool:
        """Whether each feature of the output is multiplied by a number of its own."""
        return self.post_norm is not None or self.gain is not None
