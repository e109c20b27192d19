"""`Steer` adds a vector to the heads' z, or to the attention's output.

The vector is laid out like the tensor that it is added to, and broadcast over whatever axes it lacks. So a slice of a
capture, such as `run[6].z[0, -1]`, can be given as it is.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwalk._typing import checked
from headwalk.edits.alignment import inputs_by_slot
from headwalk.edits.arguments import Heads, Labelled, unlabelled
from headwalk.edits.base import Edit
from headwalk.edits.methods import with_unknown_z
from headwalk.edits.plan import Place, Plan
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.fingerprints import bytes_of
from headwalk.tap.draft import Amend, HeadOutputs, State

_AT_OUTPUT = "Without heads= it is [d_model], or [input, 1, d_model] for one for each input."
_AT_Z = (
    "With heads= it is [d_head]; or [head, d_head], with a row for each of the layer's heads, chosen or not; or "
    "[input, 1, head, d_head] for one for each input."
)
_ONE_EACH = "To give layers, positions or listed heads a vector each, pass a Steer for each."


def _labelled(given: Any) -> Labelled:
    if isinstance(given, Tensor):
        # One that is being trained must be read afresh in every call.
        vector = given if given.requires_grad else given.clone()
    else:
        try:
            vector = torch.tensor(np.array(given), device="cpu")
        except (TypeError, ValueError) as error:
            raise InputError(f"Steer's vector must be a tensor or an array of numbers: {error}") from error
    if not vector.ndim or not vector.numel() or vector.is_complex():
        raise InputError(
            f"Steer's vector must be real, with an entry for each feature, not {vector.dtype} of shape "
            f"{list(vector.shape)}."
        )
    if broken := (~vector.isfinite()).nonzero().tolist():
        raise InputError(f"Steer's vector holds {vector[tuple(broken[0])].item()} at {broken[0]}.")
    name = f"vector {'x'.join(map(str, vector.shape))}"
    return Labelled.of(name, bytes_of(vector), vector, id(vector) if vector.requires_grad else None)


@checked
@dataclass(frozen=True, repr=False)
class Steer(Edit):
    """Add a vector to the chosen heads' z or, without `heads=`, to the attention's output after W_O.

    Args:
        vector: Without `heads=`, `[d_model]`. With it, `[d_head]`, or `[head, d_head]` with a row for each of the
            layer's heads. `[input, 1, d_model]` and `[input, 1, head, d_head]` give each input its own. A tensor
            that requires grad is read in every call, and gets its gradient; any other is copied.
    """

    vector: Tensor | np.ndarray | Iterable[Any] | Labelled

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(vector=_labelled(unlabelled(self.vector)))
        shape = unlabelled(self.vector).shape
        leading = shape[: 2 - self._rank]
        # With fewer axes than the tensor has, nothing says whether one is for layers, inputs or positions.
        unclear = leading[1:] if len(shape) == self._rank else leading
        if len(shape) > self._rank or any(size != 1 for size in unclear):
            raise InputError(f"Steer's vector has shape {list(shape)}. {self._shapes} {_ONE_EACH}")

    @property
    def _rank(self) -> int:
        """Of the tensor that it is added to."""
        return 3 if self.heads is None else 4

    @property
    def _shapes(self) -> str:
        return _AT_OUTPUT if self.heads is None else _AT_Z

    def _own_points(self) -> tuple[str, ...]:
        return ("output",) if self.heads is None else ("z",)

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        # Training may have changed the vector since it was checked and labelled.
        return replace(self) if unlabelled(self.vector).requires_grad else self

    def _require_fit(self, vector: Tensor, target: Tensor, layer: int) -> None:
        what = "attention output" if self.heads is None else "z"
        has_head_rows = self.heads is not None and vector.shape[2] > 1
        if vector.shape[-1] != target.shape[-1] or (has_head_rows and vector.shape[2] != target.shape[2]):
            raise InputError(
                f"Steer's vector has shape {list(unlabelled(self.vector).shape)}, but each token's {what} in layer "
                f"{layer} is {list(target.shape[2:])}. {self._shapes}"
            )
        if not has_head_rows:
            return
        heads = Heads.parse(self.heads)
        listed = [*heads.numbers, *(head for _, head in heads.pairs)]
        if len(listed) == vector.shape[2] and listed != list(range(len(listed))):
            raise InputError(
                f"Steer's vector has {len(listed)} rows, which could be for the heads as listed, or for the layer's "
                f"heads in order. {_ONE_EACH}"
            )

    def _added(self, target: Tensor, chosen: Tensor, tokens: Tokens, place: Place) -> Tensor:
        vector = unlabelled(self.vector)
        vector = vector[(None,) * (self._rank - vector.ndim)]
        self._require_fit(vector, target, place.layer)
        inputs = _inputs_of_rows(len(vector), tokens) if len(vector) > 1 else None
        if not place.note(chosen):
            return target
        vector = vector.to(target.dtype)
        vector = vector.to(target.device) if vector.requires_grad else upload(vector, target.device)
        if inputs is not None:
            vector = vector[:, 0][upload(inputs, target.device)]
        return torch.where(upload(chosen[..., None], target.device), target + vector, target)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        return self._added(z, place.rows(call).mT, call.tokens, place), partial(with_unknown_z, self)

    def _edit_state(self, place: Place, point: str, state: State, tokens: Tokens) -> State | None:
        return self._added(state, place.queries(tokens), tokens, place) if point == "output" else None


def _inputs_of_rows(vectors: int, tokens: Tokens) -> Tensor:
    if tokens.numbers is None:
        raise InputError(
            "Steer has a vector for each input, but cannot tell which inputs this call holds. With forward=, pass "
            "texts, token ids or dicts of tensors, and run each input once in each call."
        )
    run, highest = tokens.run_inputs, max(tokens.input_numbers)
    if run.size not in (None, vectors) or highest >= vectors:
        found = run.size or f"at least {highest + 1}"
        raise InputError(f"Steer has vectors for {vectors} inputs, but there are {found} {run.unit}.")
    return inputs_by_slot(tokens)[:, tokens.past :]
