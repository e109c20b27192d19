"""torch's transforms and tracers, inside which a tensor has no memory of its own to read, keep or hand to a kernel."""

import torch

from headwalk.errors import UnsupportedModelError


def transforms() -> set[str]:
    """Those under way in this thread: "Grad", "Jvp" or "Vmap"."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()}


def on_fake_tensors() -> bool:
    """nnsight's scan runs the model on tensors that hold no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def require_uncompiled() -> None:
    if torch.compiler.is_compiling():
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
