"""nnsight wraps a torch module and runs it as usual, so the wrapped model's own host serves."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.hosts.transformers.host import TransformersHost
from headwalk.hosts.transformers.outer_call import ids_in
from headwalk.hosts.versions import require_version
from headwalk.record.transforms import on_fake_tensors
from headwalk.tap import shadow, shared
from headwalk.tap.forward_inputs import unmasked_padding


def dispatched_module(model: Any) -> Any:
    """The real torch module. Dispatch swaps out a lazy model's modules, so it must come before any hook."""
    if any(base.__name__.startswith("Remot") for base in type(model).__mro__):
        # Older releases give no sign of a remote run, which would come back unedited.
        require_version("nnsight", "0.8", f"A {type(model).__name__}", ", or pass NNsight(torch_module)")
    if not getattr(model, "dispatched", True):
        model.dispatch()
    return model._module


def _refuse_remote(original: Any, remote: Any, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedModelError(
        "A remote nnsight run happens on another machine, where headwalk's hooks do not exist. Run it locally."
    )


class NNsightHost(TransformersHost):
    library = "nnsight"

    def tokenizer(self) -> Any:
        return getattr(self.model, "tokenizer", None) or super().tokenizer()

    def _batch(self, original: Any, invokes: list, *rest: Any) -> Any:
        """nnsight gives ids that have no mask one of ones, which would pass for the caller's own."""
        args, kwargs = original(invokes, *rest)
        if on_fake_tensors():
            return args, kwargs
        given = (part for inputs, named in invokes for part in (*inputs, named) if isinstance(part, Mapping))
        ids, mask = ids_in(kwargs), kwargs.get("attention_mask")
        if ids is not None and mask is not None and all(part.get("attention_mask") is None for part in given):
            pads = self.pad_tokens.with_tokenizer(self.tokenizer())
            if pads.surely_padded(ids.cpu().masked_fill(mask.cpu() == 0, -1)):
                raise InputError(unmasked_padding("attention_mask"))
        return args, kwargs

    def attach_extras(self, stack: ExitStack) -> None:
        super().attach_extras(stack)
        if hasattr(type(self.model), "pipe"):
            stack.enter_context(
                shared((id(self.model), "batch"), lambda: shadow(self.model, "_batch", self._batch))
            )
        if hasattr(type(self.model), "_remote_backend"):
            key = (id(self.model), "remote")
            stack.enter_context(shared(key, lambda: shadow(self.model, "_remote_backend", _refuse_remote)))
