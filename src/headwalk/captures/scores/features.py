"""The stream at one point, as a sparse autoencoder's active features and its error.

A `sae_lens.SAE` says where it reads, and whether it was trained on TransformerLens's centred stream. Any other object
with `encode` and `W_dec` is taken to read the stream that enters the layer to be explained, as it is.
"""

import re
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.captures.stream import Stream
from headwalk.errors import ArgumentTypeError, InputError
from headwalk.tap.checks import tolerance
from headwalk.transport.frames import centred

FEATURE = "feature "
ERROR = "error"
# A block's input, middle or output, as TransformerLens names them. A block's own name stands for its output.
_HOOK = re.compile(r"(?:\w+\.)*?(?:blocks|layers|h)\.(\d+)(?:\.hook_(?:resid_)?(pre|in|mid|post|out))?")


class FeatureParts(NamedTuple):
    names: list[str]
    parts: Float[Tensor, "token part d"]
    # What the decoder gives when no feature is active.
    bias: Float[Tensor, "token d"]
    # The error's squared length, over that of the stream less the bias.
    unexplained: Float[Tensor, "token"]


def _point(hook: str | None, stream: Stream, place: int) -> tuple[int, bool]:
    """The place of the block in which it reads, and whether that is after the block's attention."""
    layer = stream.layers[place].layer
    if hook is None:
        return place, False
    wanted = f"Use one for 'blocks.{layer}.hook_resid_pre', or for the stream before that."
    match = _HOOK.fullmatch(hook)
    if match is None:
        raise InputError(f"This autoencoder reads {hook!r}, which is not the residual stream. {wanted}")
    number = int(match[1]) + (match[2] in ("post", "out", None))
    if (number, match[2] == "mid") > (layer, False):
        raise InputError(
            f"This autoencoder reads {hook!r}, which comes after layer {layer} has made its q and k. {wanted}"
        )
    if all(own.layer != number for own in stream.layers):
        raise InputError(f"This autoencoder reads {hook!r}, where no attention layer does. {wanted}")
    return stream.place_of(number), match[2] == "mid"


class Features:
    """`place` and `follows_attention` say where in the stream it reads."""

    def __init__(self, sae: Any, stream: Stream, place: int) -> None:
        W_dec = getattr(sae, "W_dec", None)
        if not callable(getattr(sae, "encode", None)) or not isinstance(W_dec, Tensor) or W_dec.ndim != 2:
            raise ArgumentTypeError(
                "features takes a sparse autoencoder: an object with encode() and a matrix W_dec, [feature, d_model]. "
                f"This {type(sae).__name__} is not one."
            )
        self._sae, self._W_dec, self._config = sae, W_dec, getattr(sae, "cfg", None)
        width = len(stream.layers[place].b_O)
        if W_dec.shape[1] != width:
            raise InputError(
                f"These features are of another width than this model's stream: W_dec is {list(W_dec.shape)}, where "
                f"[feature, {width}] is needed."
            )
        if hasattr(self._config, "d_out"):
            raise InputError(
                "This is a transcoder, whose features do not add up to the stream that it reads."
            )
        metadata = getattr(self._config, "metadata", None)
        self.place, self.follows_attention = _point(getattr(metadata, "hook_name", None), stream, place)
        # TransformerLens centres the stream only where that changes nothing, as the norms centre it anyway.
        norm = stream.layers[place].readers.pre_norm
        self._mean_is_unread = norm is not None and norm.centres
        loading = getattr(metadata, "model_from_pretrained_kwargs", None) or {}
        self._was_centred = loading.get("center_writing_weights") if self._mean_is_unread else None
        # sae-lens's TemporalSAE predicts part of each token's state from the tokens before it.
        self.reads_context = hasattr(sae, "encode_with_predictions")

    def _as_trained(self, states: Float[Tensor, "token d"]) -> Float[Tensor, "token d"]:
        if self._was_centred is False and (states.mean(1).abs() <= 1e-6 * states.std(1)).all():
            raise InputError(
                "This autoencoder was trained on the model's own stream, and this model's has been centred. Load it "
                "with center_writing_weights=False."
            )
        return centred(states) if self._was_centred else states

    def _encoded(self, states: Float[Tensor, "token d"]) -> Float[Tensor, "*one token feature"]:
        given = states.to(self._W_dec)
        activations = self._sae.encode(given[None] if self.reads_context else given)
        if not isinstance(activations, Tensor) or activations.shape[-2:] != (len(states), len(self._W_dec)):
            raise InputError(
                f"The autoencoder's encode() must give one tensor, [token, {len(self._W_dec)}], with a column for each "
                "row of W_dec."
            )
        return activations.to_dense()

    def _decoded(self, states: Float[Tensor, "token d"], share: float) -> Float[Tensor, "token d"]:
        """With this share of each activation. An input's normalisation is undone by the next decode(), and no other."""
        return self._sae.decode(share * self._encoded(states)).reshape(states.shape).to(states)

    def _directions(self, active: Int[Tensor, "active"], like: Tensor) -> Float[Tensor, "active d"]:
        directions = self._W_dec[active.to(self._W_dec.device)].to(like)
        if getattr(self._config, "rescale_acts_by_decoder_norm", False):
            return directions / directions.norm(dim=1, keepdim=True)
        return directions

    def _scale_and_bias(
        self, states: Float[Tensor, "token d"], chosen: Tensor | slice, summed: Float[Tensor, "chosen d"]
    ) -> tuple[Float[Tensor, "chosen 1"], Float[Tensor, "chosen d"]]:
        """decode() gives `scale * summed + bias`. An input's normalisation makes both vary by token."""
        if not hasattr(self._sae, "decode"):
            bias = getattr(self._sae, "b_dec", summed.new_zeros(()))
            return torch.ones_like(summed[:, :1]), bias.to(summed).expand_as(summed)
        whole, bias = (self._decoded(states, share)[chosen] for share in (1.0, 0.0))
        sizes = summed.square().sum(1, keepdim=True)
        scale = (((whole - bias) * summed).sum(1, keepdim=True) / sizes).where(sizes > 0, 1)
        limit = tolerance(self._W_dec, states) * (whole.norm(dim=1) + bias.norm(dim=1))
        if not ((scale * summed + bias - whole).norm(dim=1) <= limit).all():
            raise InputError("The autoencoder's decode() is not a bias plus its activations times W_dec.")
        return scale, bias

    def split(self, states: Float[Tensor, "token d"], chosen: Tensor | slice = slice(None)) -> FeatureParts:
        """The chosen tokens' features, and then the error. The other tokens are their context."""
        states = self._as_trained(states)
        activations = self._encoded(states).flatten(0, -2).to(states)[chosen]
        active = activations.any(0).nonzero()[:, 0]
        names = [f"{FEATURE}{number}" for number in active.tolist()]
        parts = activations[:, active, None] * self._directions(active, states)
        scale, bias = self._scale_and_bias(states, chosen, parts.sum(1))
        if self.reads_context:
            predicted = self._sae.encode_with_predictions(states.to(self._W_dec)[None])[1][0] @ self._W_dec
            names.append("predicted")
            parts = torch.cat([parts, predicted.to(states)[chosen, None]], 1)
        parts = parts * scale[:, None]
        error = states[chosen] - parts.sum(1) - bias
        missed, whole = (
            (centred(table) if self._mean_is_unread else table).square().sum(1)
            for table in (error, states[chosen] - bias)
        )
        return FeatureParts([*names, ERROR], torch.cat([parts, error[:, None]], 1), bias, missed / whole)
