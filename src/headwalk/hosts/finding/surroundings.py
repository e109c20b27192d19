"""Gives each call of an attention layer its `Frame`, and the residual stream that it read.

The layer's first call is followed by a `Survey`, from which `fit_frame` names the norms and multipliers round it. That
`FrameForm` is kept for as long as the model lives and its block stays the same. Every later call needs only one hook,
on the pre-norm's input, and the present values of the few parameters that the form names.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.arguments import hidden_state
from headwalk.hosts.finding.frames import FrameForm, ParameterRef, fit_frame
from headwalk.hosts.finding.linears import fetched
from headwalk.hosts.finding.norms import NormForm, is_norm
from headwalk.hosts.finding.survey import (
    Neighbours,
    Survey,
    float_attributes,
    is_disturbed,
    is_sae,
    require_readable_norms,
)
from headwalk.record import upload
from headwalk.tap import Draft, Entry, Forward, Sublayer, Wiring, shared
from headwalk.tap.entry import surroundings_key
from headwalk.tap.introspection import named_parts
from headwalk.tap.verdicts import read_together
from headwalk.transport.frames import Frame, Norm
from headwalk.transport.precision import at_least_fp32


@dataclass(eq=False)
class _Fit:
    """What a survey showed, with the latest `Frame` that was read by it. It holds no module."""

    form: FrameForm
    parameters: list[ParameterRef]
    # The block's norms and numbers at the time. The fit holds only while they stay the same.
    structure: list[Any]
    was_disturbed: bool
    frame: Frame | None = None
    # Tells its frames from those of another survey.
    identity: object = field(default_factory=object)


# By attention module.
_FITS: WeakKeyDictionary[nn.Module, _Fit] = WeakKeyDictionary()
# For each forward call, the parameters that were read ahead, by their stamps.
_COPIES: WeakKeyDictionary[Forward, dict[Hashable, Tensor]] = WeakKeyDictionary()


def _stamp(parameter: Tensor) -> Hashable:
    """None for a parameter that cannot be read ahead of its layer."""
    if parameter.is_cpu or parameter.is_meta or parameter.is_inference() or hasattr(parameter, "device_mesh"):
        return None
    return id(parameter), parameter._version, parameter.data_ptr()


def _is_observed(draft: Draft | None) -> bool:
    """Whether someone is waiting for this call's record. A decoding step's waits for later steps instead."""
    return draft is not None and draft.queue is not None and not draft.is_step


class Surroundings:
    """One sublayer's, while a block that needs its weights is open. Its `Draft` calls the public methods."""

    def __init__(self, sublayer: Sublayer, wiring: Wiring, lenders: Sequence[nn.Module] = ()) -> None:
        self._sublayer = sublayer
        self._wiring = wiring
        self._streams: WeakKeyDictionary[Forward, Tensor | None] = WeakKeyDictionary()
        self._surveys: WeakKeyDictionary[Forward, Survey] = WeakKeyDictionary()
        norms = [part for part in named_parts(sublayer.block) if is_norm(part) and not is_sae(part)]
        self._structure = [
            (id(part), type(part), float_attributes(part))
            for part in (sublayer.block, sublayer.module, *norms)
        ]
        fit = _FITS.get(sublayer.module)
        # A survey without dropout or hooks is surer, so one is made as soon as it can be.
        is_unsure = fit is not None and fit.was_disturbed and not is_disturbed(sublayer.block)
        self.fit = None if fit is None or is_unsure or fit.structure != self._structure else fit
        self._why_no_fit = "the parts round it were not seen to run"
        self._wants_survey = self.fit is None

        hooks = wiring.hooks
        hooks.enter_context(shared(surroundings_key(sublayer.module), partial(nullcontext, self)))
        self._whole_stack: list[Surroundings] = hooks.enter_context(
            shared((id(sublayer.stack), "frames"), lambda: nullcontext([]))
        )
        self._whole_stack.append(self)
        hooks.callback(self._whole_stack.remove, self)
        wiring.before(sublayer.block, self._enter_block)
        if self._wants_survey:
            self._neighbours = Neighbours(sublayer, lenders)
            for part in self._neighbours.followed:
                hooks.before(part, partial(self._took, part))
                hooks.after(part, partial(self._gave, part))
        elif (reader := self._stream_reader()) is not None:
            hooks.before(reader, partial(self._took, reader))

    def _stream_reader(self) -> nn.Module | None:
        if self.fit is None or self.fit.form.reads_stream is None:
            return None
        return self.fit.form.reads_stream()

    def _read_ahead(self, forward: Forward) -> dict[Hashable, Tensor]:
        """Copies the parameters of the whole stack's frames to the CPU once in each call, so that no layer waits."""
        if forward not in _COPIES:
            keys = (
                key for layer in self._whole_stack if layer.fit is not None for key in layer.fit.parameters
            )
            parameters = (getattr(key.owner(), key.name, None) for key in keys)
            wanted = {_stamp(parameter): parameter for parameter in parameters if parameter is not None}
            wanted.pop(None, None)
            copies = read_together([parameter.detach() for parameter in wanted.values()])
            _COPIES[forward] = dict(zip(wanted, copies, strict=True))
        return _COPIES[forward]

    def _enter_block(self, draft: Draft, args: tuple, kwargs: dict) -> None:
        if draft.needs.weights and _is_observed(draft):
            self._read_ahead(draft.forward)

    def _took(self, part: nn.Module, args: tuple, kwargs: dict) -> None:
        if (forward := self._wiring.forward()) is None:
            return
        if part is self._stream_reader():
            self._streams[forward] = hidden_state(args, kwargs)
        if not self._wants_survey:
            return
        if forward not in self._surveys:
            # A part outside the block runs before it is known whether anyone observes the layer.
            if not (_is_observed(self._wiring.draft()) or part in self._neighbours.elsewhere):
                return
            self._surveys[forward] = Survey(self._sublayer, self._neighbours)
        self._surveys[forward].took(part, args, kwargs)

    def _gave(self, part: nn.Module, args: tuple, result: Any) -> None:
        forward = self._wiring.forward()
        if not self._wants_survey or forward is None or (survey := self._surveys.get(forward)) is None:
            return
        survey.gave(part, result)
        if part is not self._sublayer.block:
            return
        if survey.draft is None:
            del self._surveys[forward]
        elif survey.draft.queue is not None and not self._neighbours.outside:
            # The survey is complete, so the record that waits for its frame can be closed.
            survey.draft.queue.drain()

    def stream(self, draft: Draft) -> Tensor | None:
        """What the pre-norm has just read."""
        state = self._streams.pop(draft.forward, None)
        return None if state is None else self._sublayer.laid_out(draft, state)

    def begins_survey(self, draft: Draft) -> bool:
        """Called once the output projection has run. If true, the frame must wait for the rest of the block."""
        if not self._wants_survey or (survey := self._surveys.get(draft.forward)) is None:
            return False
        survey.reached_output(draft)
        return True

    def frame(self, entry: Entry, output: Tensor | None) -> Frame | str:
        """A text is the reason why there is none. Also sets the entry's stream, if this call was surveyed."""
        survey = self._surveys.pop(entry.forward, None) if self._wants_survey else None
        surveyed = None
        if survey is not None and survey.draft is entry and output is not None:
            self._learn_from(survey, entry, output)
            surveyed = survey.parameters
        if self.fit is None:
            return self._why_no_fit
        if self.fit.form.pre_norm is not None and entry.stream is None:
            _FITS.pop(self._sublayer.module, None)
            return "its pre-norm was not seen to run on its tokens"
        try:
            values = surveyed or {key: fetched(key.module, key.name) for key in self.fit.parameters}
        except NotApplicableError as reason:
            return str(reason)
        return self._filled_in(self.fit, values, entry)

    def _learn_from(self, survey: Survey, entry: Entry, output: Tensor) -> None:
        seen = survey.findings(output)
        try:
            require_readable_norms(self._sublayer.block)
            form = fit_frame(seen)
        except NotApplicableError as reason:
            self.fit = None
            self._why_no_fit = str(reason)
            self._wants_survey = False
            return
        self.fit = _Fit(form, form.parameters(), self._structure, seen.is_disturbed)
        self._wants_survey = form.is_guess
        if not form.is_guess:
            _FITS[self._sublayer.module] = self.fit
        if (part := self._stream_reader()) is not None:
            entry.stream = survey.input_of(part)

    def _filled_in(self, fit: _Fit, values: Mapping[ParameterRef, Tensor], entry: Entry) -> Frame:
        """The last call's frame again, if the values have not changed."""
        v, form = entry.call.v, fit.form
        ahead = {} if v.is_cpu else self._read_ahead(entry.forward)
        on_cpu = {
            key: at_least_fp32(ahead.get(_stamp(values[key]), values[key]).detach().cpu()).flatten()
            for key in fit.parameters
        }
        mark = fit.identity, v.device, v.dtype, *(copy.numpy().tobytes() for copy in on_cpu.values())
        if fit.frame is not None and fit.frame.mark == mark and not entry.needs.gradients:
            return fit.frame

        def norm(own: NormForm | None) -> Norm | None:
            if own is None:
                return None
            is_readable = bool(own.filled_in(on_cpu, "cpu").readable.all())
            return replace(own.filled_in(on_device, v.device), is_readable=is_readable)

        with torch.inference_mode(False), torch.set_grad_enabled(entry.needs.gradients):
            if entry.needs.gradients:
                on_device = {key: at_least_fp32(values[key]).to(v.device).flatten() for key in on_cpu}
            else:
                on_device = {key: upload(copy.clone(), v.device) for key, copy in on_cpu.items()}
            gain = None if form.gain is None else on_device[form.gain]
            frame = Frame(
                norm(form.pre_norm), norm(form.value_norm), norm(form.post_norm), gain, form.factor, mark
            )
        if not entry.needs.gradients:
            fit.frame = frame
        return frame
