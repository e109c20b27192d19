"""Refuses the models that headwalk cannot follow, before anything is attached.

Either the library's release is too old, or the model is held or run in a way under which hooks would see only a part
of it, or nothing.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NoReturn

from packaging.version import Version
from torch import nn

from headwalk.errors import UnsupportedModelError
from headwalk.tap import shadow, shared
from headwalk.tap.introspection import is_a


def require_plain(modules: list[nn.Module]) -> None:
    """`modules` are a model and all its parts."""
    if any("_orig_mod" in m._modules or getattr(m, "_compiled_call_impl", None) for m in modules):
        raise UnsupportedModelError(
            "torch.compile can skip hooks without a word. Pass and run the uncompiled model (model._orig_mod)."
        )
    for module in modules:
        if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
            raise UnsupportedModelError(
                f"The forward of this {type(module).__name__} has been through torch.compile, which can skip hooks "
                "without a word. Put the plain one back: model.forward = model.forward.__wrapped__."
            )
    if any("_original_component" in module._modules for module in modules):
        raise UnsupportedModelError(
            "TransformerLens has rewritten this model in place. Pass the bridge itself."
        )
    parameters = [p for module in modules for p in module._parameters.values() if p is not None]
    if any(p.is_meta for p in parameters) and not any(hasattr(m, "_hf_hook") for m in modules):
        raise UnsupportedModelError(
            "The model's weights are on the meta device, so they hold no values. Load them."
        )


def require_no_stored_edits(model: Any) -> None:
    """nnsight replays them in a trace, and headwalk calls the torch module."""
    if is_a(model, "nnsight", "Envoy") and vars(model).get("_edits"):
        raise UnsupportedModelError(
            "This nnsight model has edits, which act only in a trace. To keep them, pass "
            "forward=lambda model, batch: model.trace(**batch, trace=False). To drop them, call model.clear_edits()."
        )


def refuse_continuous_batching(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedModelError(
        "generate_batch and continuous batching mix all their requests in one row, in a thread of their own, where "
        "headwalk can neither measure nor edit them. Call model.generate on a padded batch."
    )


def overridden(model: Any, method: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a method, if the model has it, once for all open blocks."""
    if not hasattr(type(model), method):
        return nullcontext()
    return shared((id(model), method), lambda: shadow(model, method, replacement))


@cache
def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return getattr(sys.modules.get(package.replace("-", "_")), "__version__", None)


def require_version(package: str, oldest: str, what: str = "headwalk", otherwise: str = "") -> None:
    found = _installed(package)
    if found is not None and Version(found).release < Version(oldest).release:
        raise UnsupportedModelError(
            f"{what} needs {package} {oldest} or later, and this is {package} {found}. Upgrade it with "
            f"`pip install --upgrade {package}`{otherwise}."
        )


def require_transformers() -> None:
    require_version("transformers", "5.9")
