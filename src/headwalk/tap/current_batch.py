"""What `profile` or an experiment knows of the batch that it is about to run, and the model may not be told."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.errors import InputError
from headwalk.record import GivenLayout
from headwalk.record.inputs import RunInputs
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.threads import PerThread


class CurrentBatch(NamedTuple):
    """`run_batch` sets this just before it runs a batch, and the `Forward` reads it."""

    payload: Any = None
    layout: GivenLayout | None = None
    numbers: Int[Tensor, "input"] | None = None
    run_inputs: RunInputs | None = None
    appended: Bool[Tensor, "batch slot"] | None = None

    def places(self, inputs: int, own: RunInputs) -> dict[str, Any]:
        """`Tokens.numbers` and `Tokens.run_inputs` for a call of so many inputs. `own` serves a call of the user's."""
        if self.run_inputs is None:
            return {"numbers": torch.arange(inputs, device="cpu"), "run_inputs": own}
        fits = self.numbers is not None and len(self.numbers) == inputs
        return {"numbers": self.numbers if fits else None, "run_inputs": self.run_inputs}

    def field(self, name: str) -> Tensor | None:
        value = self.payload.get(name) if isinstance(self.payload, Mapping) else None
        return value.cpu() if isinstance(value, Tensor) and value.ndim == 2 else None

    def layout_of(self, real: Bool[Tensor, "batch slot"]) -> GivenLayout | None:
        mask = self.field("attention_mask")
        fits = self.layout is not None and self.layout.slots.shape == real.shape
        return self.layout if fits and (mask is None or torch.equal(mask != 0, real)) else None

    def appended_in(
        self, inputs: ForwardInputs, real: Bool[Tensor, "batch new"]
    ) -> Bool[Tensor, "batch new"] | None:
        """The slots of the appended answers, if this is the stack that reads them. It may add tokens at the start."""
        if self.appended is None or inputs.is_companion:
            return None
        if inputs.has_other_side:
            own = self.field("decoder_input_ids")
            if own is None or inputs.ids is None or not torch.equal(own, inputs.ids.cpu()):
                return None
        added = real.shape[1] - self.appended.shape[1]
        if len(real) != len(self.appended) or added < 0:
            raise InputError(
                "log_prob appends each answer to its input, but the model was then run on other tokens. "
                "Have forward= pass the whole batch on."
            )
        return pad(self.appended, (added, 0))

    def added_tokens(self, ids: Tensor | None, real: Bool[Tensor, "batch slot"]) -> int:
        """How many more slots the layers got than the batch has, where the model embedded the ids itself."""
        own = self.field("input_ids")
        if own is None or ids is not None or len(own) != len(real):
            return 0
        return max(0, real.shape[1] - own.shape[1])

    def require_understood(self, ids: Tensor | None, real: Bool[Tensor, "batch slot"]) -> None:
        """Refuse a model that took this batch's padding for tokens, or its rows for positions."""
        own, mask = self.field("input_ids"), self.field("attention_mask")
        if own is None or ids is None or not torch.equal(own, ids):
            return
        if real.shape == own.T.shape != own.shape:
            raise InputError(
                "The model read the [batch, pos] token ids as [pos, batch]. Pass a forward= that transposes them."
            )
        if mask is not None and real.shape == mask.shape and real.all() and not mask.all():
            raise InputError(
                "The batch is padded, but the model was not given its attention_mask, so the pads would count as "
                "tokens. Pass the mask on, or use batch_size=1 with unpadded inputs."
            )


CURRENT_BATCH = PerThread(CurrentBatch())
