"""`retain_grad()` on tensors that a `Connection` rebuilds.

The model's loss does not pass through those, so they would silently get no gradient. For z and the pattern it can be
worked out from the gradient at the model's own z. Any other such tensor refuses.
"""

import weakref
from functools import partial
from typing import NoReturn

from torch import Tensor

from headwalk.engine.attending import HeadResults, real_values
from headwalk.engine.routing import head_results
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.record.autograd import on_gradient, relaid
from headwalk.tap.checks import differs_from_z, rounding
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

_WAY_OUT = "Call retain_grad() on q, k, v or x, which are the model's own, or use hw.edge_effects."


def _refuse(what: str) -> NoReturn:
    raise NotApplicableError(f"{what}, so the loss's gradient cannot be had there. {_WAY_OUT}")


def without_retaining(tensor: Tensor, name: str) -> Tensor:
    if tensor.requires_grad:
        vars(tensor)["retain_grad"] = partial(
            _refuse, f"{name} is rebuilt beside the model's own computation"
        )
    return tensor


def _is_the_models_own(call: AttentionCall) -> bool:
    """Whether the loss passes through the record's z."""
    z = call.z
    is_plain = call.gate is None and call.attention.edges is None
    return z is not None and z.requires_grad and "_is_relaid" not in vars(z) and is_plain


def shown_z(call: AttentionCall) -> HeadResults:
    """With zeros at padding."""

    def without_padding(z: Tensor) -> Tensor:
        return call.attention.visibility.without_padding(z, "query_real")

    if call.z is None:
        if call.no_transport is not None:
            raise NotApplicableError(
                f"its z was not kept, as under dropout, and cannot be rebuilt for sure: {call.no_transport}"
            )
        return without_retaining(without_padding(head_results(call).to(call.v.dtype)), "z")
    if _is_the_models_own(call):
        return relaid(call.z, without_padding)
    return without_retaining(without_padding(call.z).view_as(call.z), "z")


def pass_gradient_to(kept: weakref.ref, call: AttentionCall) -> None:
    z, attention = call.z, call.attention
    if z is None or not _is_the_models_own(call):
        _refuse(
            "pattern() is rebuilt, and dropout, packing, a gate or a sparse layout hides the model's own z"
        )
    if differs_from_z(attention, call.v, z, rounding(call.v), "all").any():
        _refuse("pattern() is rebuilt, and an edit has made z something other than pattern @ v")
    values = per_head(real_values(attention, call.v.detach()), attention.shape[1], 1).to(attention.dtype)

    def pass_on(shown: Tensor, gradient: Tensor) -> None:
        at_z = attention.visibility.without_padding(gradient, "query_real")
        with no_autocast(values.device):
            own = at_z.transpose(1, 2).to(values) @ values.mT
        shown.grad = own if shown.grad is None else shown.grad + own

    on_gradient(z, kept, pass_on)
