"""Lets headwalk work beside the user's backward pass, and beside torch's transforms and tracers.

Inside `torch.func`, `torch.compile` or a scan on fake tensors, a tensor has no memory of its own to read, keep or hand
to a kernel, so the first functions here tell when that is so. The rest keep headwalk's own tensors from upsetting a
backward pass, and bring the loss's gradient to a copy that the loss does not pass through.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from headwalk.errors import UnsupportedModelError


def transforms() -> set[str]:
    """Those under way in this thread: "Grad", "Jvp" or "Vmap"."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()}


def on_fake_tensors() -> bool:
    """nnsight's scan runs the model on tensors that hold no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def version_of(value: object) -> int | None:
    """Tells a tensor that has been changed in place. One made under inference mode has none."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def require_uncompiled() -> None:
    # `is_compiling` is also true while another thread compiles something else.
    if torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and on_fake_tensors()):
        # Dynamo would take the error for a fault in its tracing, and go on to trace the layers' hooks.
        torch._dynamo.graph_break()
        raise UnsupportedModelError(
            "This call is inside torch.compile, which can skip hooks without a word. Run the uncompiled model."
        )


def require_no_transform(what: str) -> None:
    if running := transforms():
        raise UnsupportedModelError(
            f"{what} cannot run under torch.func ({', '.join(sorted(running)).lower()}). Call the model plainly, on "
            "a batch, and take gradients with backward() or torch.autograd.grad."
        )


def outside_checkpoints() -> AbstractContextManager[None]:
    """For work that only observers need. A checkpoint replays its layer unobserved, and must save the same."""
    if not torch.is_grad_enabled() or transforms():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_saved, _unchanged)


def _saved(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    # Autograd skips its own check of this for a tensor that went through hooks.
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError("A tensor that this gradient needs was changed in place after the forward call.")
    return tensor


def _owner(tensor: Tensor) -> Tensor:
    """Every path from the loss to a view's values runs through the tensor that owns them."""
    return tensor._base if tensor._base is not None and tensor._base.requires_grad else tensor


def on_gradient(source: Tensor, shown: weakref.ref, hook: Callable[[Tensor, Tensor], None]) -> None:
    """While `shown` retains its gradient, call `hook(shown, gradient)` with the gradient of `source`'s values."""
    owner = _owner(source)
    layout = owner.shape, owner.stride()
    view = source.shape, source.stride(), source.storage_offset() - owner.storage_offset()

    def call(gradient: Tensor) -> None:
        if (alive := shown()) is not None and alive.retains_grad:
            hook(alive, gradient.new_empty_strided(*layout).copy_(gradient).as_strided(*view))

    owner.register_hook(call)


def relaid(source: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
    """`lay_out(source)`. If it retains its gradient, it gets the gradient of the values that it shows."""
    result = lay_out(source)
    if not result.requires_grad or result is _owner(source) or vars(result).get("_is_relaid"):
        return result
    vars(result)["_is_relaid"] = True
    kept = weakref.ref(result)
    # What reached the result itself in each backward pass, and so is in its `grad` already.
    direct: dict[int, Tensor] = {}

    def note(gradient: Tensor) -> None:
        if (shown := kept()) is not None and shown.retains_grad:
            direct[torch._C._current_graph_task_id()] = gradient

    def pass_on(shown: Tensor, gradient: Tensor) -> None:
        rest = lay_out(gradient) - direct.pop(torch._C._current_graph_task_id(), 0)
        shown.grad = rest if shown.grad is None else shown.grad + rest

    result.register_hook(note)
    on_gradient(source, kept, pass_on)
    return result
