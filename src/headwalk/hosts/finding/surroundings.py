"""Follows the parts round an attention sublayer, to give each of its calls a `Frame` and the stream that it read.

A layer's first call is surveyed: what each part nearby takes and gives is kept until the block ends, and `fit_frame`
names the norms among them. Later calls need only the pre-norm's input, and the present values of a few parameters.
"""

import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.finding.frames import (
    Evidence,
    FrameForm,
    NormForm,
    Passage,
    Place,
    fit_frame,
    may_be_norm,
)
from headwalk.hosts.finding.linears import fetched, linears, unwrapped
from headwalk.hosts.finding.norms import is_norm
from headwalk.record import upload
from headwalk.tap import CallBuilder, Forward, Sublayer, Wiring, hidden_state, shared
from headwalk.tap.builder import surroundings_key
from headwalk.tap.checks import tolerance
from headwalk.tap.flags import read_together
from headwalk.tap.introspection import named_parts, users_hooks_on
from headwalk.transport.frames import Frame, Norm
from headwalk.transport.precision import at_least_fp32

_TRIAL_TOKENS = 16
# Of the norms outside a block, only those that ran next to it can be its own.
_NEAREST_OUTSIDE = 3
_NOT_A_MULTIPLIER = re.compile("drop|eps|prob|rate")
Values = Mapping[Place, Tensor]


@dataclass(eq=False)
class _Known:
    """What a survey showed, with the latest `Frame` that was read by it. It holds no module."""

    structure: list[Any]
    form: FrameForm
    # Whether dropout or a hook was at work. A survey without them is surer.
    was_disturbed: bool
    frame: Frame | None = None
    # Tells its frames from those of another survey.
    identity: object = field(default_factory=object)


_KNOWN: WeakKeyDictionary[nn.Module, _Known] = WeakKeyDictionary()
# For each forward call: copies on the CPU of its frames' parameters, read together so that no layer waits.
_READ_AHEAD: WeakKeyDictionary[Forward, dict[Hashable, Tensor]] = WeakKeyDictionary()


@dataclass(eq=False)
class _Call:
    part: nn.Module
    given: Tensor | None
    result: Tensor | None = None


@dataclass(eq=False)
class _Survey:
    before: dict[nn.Module, _Call] = field(default_factory=dict)
    after: dict[nn.Module, _Call] = field(default_factory=dict)
    module_gets_stream: bool = False
    # Set once the output projection has run. Sharded and offloaded parameters may be gone when the block ends.
    values: dict[Place, Tensor] | None = None
    builder: CallBuilder | None = None


def _numbers(part: nn.Module) -> dict[str, float]:
    return {name: value for name, value in vars(unwrapped(part)).items() if type(value) is float}


def _drops(part: nn.Module) -> bool:
    rates = (rate for name, rate in _numbers(part).items() if "drop" in name or isinstance(part, nn.Dropout))
    return part.training and any(rates)


def _is_sae(part: nn.Module) -> bool:
    return type(part).__module__.startswith("sae_lens")


def _is_hooked(part: nn.Module) -> bool:
    """TransformerLens wraps a user's hook in one of its own, sae-lens swaps the HookPoint, and nnsight the forward."""
    is_hooked_point = type(part).__name__ == "HookPoint" and bool(part.fwd_hooks)
    return bool(users_hooks_on(part)) or is_hooked_point or _is_sae(part) or "__nnsight__" in vars(part)


def _first_tensor(value: Any) -> Tensor | None:
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


def _stamp(parameter: Tensor) -> Hashable:
    """None for a parameter that cannot be read ahead of its layer."""
    if parameter.is_cpu or parameter.is_meta or parameter.is_inference() or hasattr(parameter, "device_mesh"):
        return None
    return id(parameter), parameter._version, parameter.data_ptr()


def _norm(form: NormForm, values: Values, copies: Values, device: torch.device) -> Norm:
    """`copies` are the same values on the CPU."""

    def made_of(parts: Values, device: torch.device | str) -> Norm:
        gain = torch.ones(1, device=device) if form.gain is None else parts[form.gain] + form.offset
        bias = None if form.bias is None else parts[form.bias] * form.factor
        return Norm(gain * form.factor, bias, form.eps, form.centres)

    return replace(made_of(values, device), is_readable=bool(made_of(copies, "cpu").readable.all()))


class Surroundings:
    """One sublayer's, while a block that needs its weights is open. Its `CallBuilder` calls the public methods."""

    def __init__(self, sublayer: Sublayer, wiring: Wiring, lenders: Iterable[nn.Module] = ()) -> None:
        self._sublayer, self._wiring = sublayer, wiring
        self._inside = [part for part in named_parts(sublayer.block) if not _is_sae(part)]
        self._surveys: WeakKeyDictionary[Forward, _Survey] = WeakKeyDictionary()
        norms = [part for part in self._inside if is_norm(part)]
        self._structure = [
            (id(part), type(part), _numbers(part)) for part in (sublayer.block, sublayer.module, *norms)
        ]
        known = _KNOWN.get(sublayer.module)
        if known is not None and (
            known.structure != self._structure or (known.was_disturbed and not self._is_disturbed)
        ):
            known = None
        # A text is the reason why the layer has no frame.
        self._known: _Known | str | None = known
        self._wants_survey = known is None
        hooks = wiring.hooks
        hooks.enter_context(shared(surroundings_key(sublayer.module), partial(nullcontext, self)))
        self._all = hooks.enter_context(shared((id(sublayer.stack), "frames"), partial(nullcontext, [])))
        self._all.append(self)
        hooks.callback(self._all.remove, self)
        wiring.before(sublayer.block, self._enter_block)
        if self._wants_survey:
            self._hook_survey(lenders)
        elif (source := self._source) is not None:
            hooks.before(source, partial(self._took, source))

    @property
    def _is_disturbed(self) -> bool:
        return any(_drops(part) or _is_hooked(part) for part in named_parts(self._sublayer.block))

    @property
    def _source(self) -> nn.Module | None:
        """The part whose input is the stream."""
        known = self._known
        return known.form.pre_norm.part() if isinstance(known, _Known) and known.form.pre_norm else None

    def _hook_survey(self, lenders: Iterable[nn.Module]) -> None:
        block, module, stack = self._sublayer.block, self._sublayer.module, self._sublayer.stack
        norms = list(filter(may_be_norm, self._inside))
        # HookPoints change nothing, and a hook on one would be taken for the user's.
        children = [
            child
            for holder in (block, unwrapped(block))
            for child in holder.children()
            if type(child).__name__ != "HookPoint" and child is not unwrapped(block)
        ]
        # A block with no norm beside its attention module may be given the result of one from outside.
        is_bare = named_parts(module).keys() >= set(norms)
        everything = named_parts(stack) if lenders or is_bare else {}
        self._outside = {
            p for p in everything if is_bare and is_norm(p) and may_be_norm(p) and p not in norms
        }
        holders = [part for part in everything if any(lender in part._modules.values() for lender in lenders)]
        self._lenders = {child for holder in holders for child in holder.children() if may_be_norm(child)}
        for part in dict.fromkeys((block, module, *children, *norms, *self._outside, *self._lenders)):
            self._wiring.hooks.before(part, partial(self._took, part))
            self._wiring.hooks.after(part, partial(self._gave, part))

    def _enter_block(self, builder: CallBuilder, args: tuple, kwargs: dict) -> None:
        if builder.held is None and builder.needs_weights and builder.deliver is not None:
            self._read_ahead(builder.forward)

    def _read_ahead(self, forward: Forward) -> dict[Hashable, Tensor]:
        if forward not in _READ_AHEAD:
            forms = (other._known.form for other in self._all if isinstance(other._known, _Known))
            parameters = (getattr(place.owner(), place.name, None) for form in forms for place in form.places)
            wanted = {_stamp(parameter): parameter for parameter in parameters if parameter is not None}
            wanted.pop(None, None)
            copies = read_together([parameter.detach() for parameter in wanted.values()])
            _READ_AHEAD[forward] = dict(zip(wanted, copies, strict=True))
        return _READ_AHEAD[forward]

    def _kept(self, part: nn.Module, state: Tensor | None) -> Tensor | None:
        """A block may go on to change its states in place."""
        if state is None or part in self._outside or part in self._lenders:
            return state
        return state.detach().clone()

    def _took(self, part: nn.Module, args: tuple, kwargs: dict) -> None:
        if (forward := self._wiring.forward()) is None:
            return
        state = hidden_state(args, kwargs)
        if part is self._source:
            forward.residuals[self] = state
        if not self._wants_survey:
            return
        if forward not in self._surveys:
            builder = self._wiring.builder()
            is_observed = builder is not None and builder.deliver is not None and builder.held is None
            if not (is_observed or part in self._outside or part in self._lenders):
                return
        survey = self._surveys.setdefault(forward, _Survey())
        call = _Call(part, self._kept(part, _first_tensor(state)))
        if survey.builder is not None:
            survey.after.setdefault(part, call)
            return
        survey.before.pop(part, None)
        survey.before[part] = call
        # Only this tensor carries the gradient.
        forward.residuals[self, part] = state
        if part is self._sublayer.module:
            stream = forward.residuals.get((self, self._sublayer.block))
            survey.module_gets_stream = any(given is stream for given in (*args, *kwargs.values()))

    def _gave(self, part: nn.Module, args: tuple, result: Any) -> None:
        forward = self._wiring.forward()
        if not self._wants_survey or forward is None or (survey := self._surveys.get(forward)) is None:
            return
        if (call := survey.after.get(part) or survey.before.get(part)) is not None and call.result is None:
            call.result = self._kept(part, _first_tensor(result))
        if part is self._sublayer.block and survey.builder is None:
            del self._surveys[forward]
        elif (
            part is self._sublayer.block
            and survey.builder
            and not (survey.builder.postpones or self._outside)
        ):
            forward.backlog.clear()

    def stream(self, builder: CallBuilder) -> Tensor | None:
        """What the pre-norm has just read."""
        state = builder.forward.residuals.pop(self, None)
        return None if state is None else self._sublayer.laid_out(builder, state)

    def begins_survey(self, builder: CallBuilder) -> bool:
        """Called once the output projection has run. If true, the frame must wait for the rest of the block."""
        if not self._wants_survey or (survey := self._surveys.get(builder.forward)) is None:
            return False
        projections = {part for linear in linears(self._sublayer.block) for part in named_parts(linear)}
        parts = (part for part in (*self._inside, *self._outside, *self._lenders) if part not in projections)
        survey.builder, survey.values = builder, {}
        for part in dict.fromkeys(map(unwrapped, parts)):
            # FSDP turns parameters into plain attributes.
            for name in dict.fromkeys((*part._parameters, *(("weight", "bias") if is_norm(part) else ()))):
                value = getattr(part, name, None)
                if (
                    isinstance(value, Tensor)
                    and value.is_floating_point()
                    and value.shape.numel() == max(value.shape, default=1)
                ):
                    try:
                        survey.values[Place(ref(part), name)] = fetched(part, name).clone()
                    except NotApplicableError:
                        continue
        return True

    def frame(self, builder: CallBuilder, output: Tensor | None) -> Frame | str:
        """Also sets the builder's stream, if this call was surveyed."""
        survey = self._surveys.pop(builder.forward, None) if self._wants_survey else None
        values = None
        if survey is not None and survey.builder is builder and output is not None:
            values = survey.values
            self._settle(builder, survey, output)
        known = self._known
        if not isinstance(known, _Known):
            return known or "the parts round it were not seen to run"
        if known.form.pre_norm is not None and builder.stream is None:
            _KNOWN.pop(self._sublayer.module, None)
            return "its pre-norm was not seen to run on its tokens"
        try:
            return self._read(builder, known, values)
        except NotApplicableError as reason:
            return str(reason)

    def _settle(self, builder: CallBuilder, survey: _Survey, output: Tensor) -> None:
        seen = self._evidence(builder, survey, output)
        try:
            form = fit_frame(seen)
        except NotApplicableError as reason:
            self._known, self._wants_survey = str(reason), False
        else:
            self._known = _Known(self._structure, form, seen.is_disturbed)
            self._wants_survey = form.is_guess
            if not self._wants_survey:
                _KNOWN[self._sublayer.module] = self._known
        live = {part: builder.forward.residuals.pop((self, part), None) for part in survey.before}
        if (source := self._source) is not None:
            state = live[source] if builder.keeps_gradients else survey.before[source].given
            builder.stream = None if state is None else self._sublayer.laid_out(builder, state)

    @torch.no_grad()
    def _evidence(self, builder: CallBuilder, survey: _Survey, output: Tensor) -> Evidence:
        call, sublayer = builder.call, self._sublayer
        assert call is not None and survey.values is not None
        real = call.attention.visibility.query_real.nonzero()
        chosen = real[:: max(1, len(real) // _TRIAL_TOKENS)][-_TRIAL_TOKENS:]

        def few(rows: Tensor | None) -> np.ndarray | None:
            if rows is None or rows.shape[:2] != output.shape[:2]:
                return None
            inputs, queries = upload(chosen, rows.device).unbind(1)
            return rows[inputs, queries].detach().cpu().double().nan_to_num(0, 0, 0).numpy()

        def passage(own: _Call) -> Passage:
            tables = (None if t is None else sublayer.laid_out(builder, t) for t in (own.given, own.result))
            return Passage(own.part, *map(few, tables))

        ends = (sublayer.block, sublayer.module)
        block, module = (survey.before.get(part) or _Call(part, None) for part in ends)
        others = [own for own in survey.before.values() if own.part not in ends]
        far = [own for own in others if own.part in self._outside][:-_NEAREST_OUTSIDE]
        later = [own for own in survey.after.values() if own.part not in (*ends, *self._lenders)]
        far += [own for own in later if own.part in self._outside][_NEAREST_OUTSIDE:]
        written = few(output)
        assert written is not None
        return Evidence(
            block=passage(block),
            module=passage(module),
            state=few(builder.unedited_input),
            x=few(call.x) if call.source_tokens is None else None,
            is_latent=call.state is not None,
            output=written if output.isfinite().any() else np.zeros_like(written),
            before=[passage(own) for own in others if own not in far and own.part not in self._lenders],
            after=[passage(own) for own in later if own not in far],
            lenders=[passage(own) for own in others if own.part in self._lenders],
            parameters={
                p: value.detach().cpu().double().numpy().ravel() for p, value in survey.values.items()
            },
            constants=[
                c for name, c in _numbers(sublayer.block).items() if not _NOT_A_MULTIPLIER.search(name)
            ],
            tolerance=tolerance(output, call.v),
            is_disturbed=self._is_disturbed or block.result is None or not output.isfinite().all(),
            module_gets_stream=survey.module_gets_stream,
            outside=self._outside,
        )

    def _read(self, builder: CallBuilder, known: _Known, surveyed: Values | None) -> Frame:
        """With the parameters as they are now. It is the last call's frame again if they have not changed."""
        form, call = known.form, builder.call
        assert call is not None
        values = {p: fetched(p.module, p.name) if surveyed is None else surveyed[p] for p in form.places}
        ahead = {} if call.v.is_cpu else self._read_ahead(builder.forward)
        copies = {
            place: at_least_fp32(ahead.get(_stamp(value), value).detach().cpu()).flatten()
            for place, value in values.items()
        }
        mark = (
            known.identity,
            call.v.device,
            call.v.dtype,
            *(copy.numpy().tobytes() for copy in copies.values()),
        )
        if known.frame is not None and known.frame.mark == mark and not builder.keeps_gradients:
            return known.frame
        with torch.inference_mode(False), torch.set_grad_enabled(builder.keeps_gradients):
            if builder.keeps_gradients:
                own = {p: at_least_fp32(value).to(call.v.device).flatten() for p, value in values.items()}
            else:
                own = {place: upload(copy.clone(), call.v.device) for place, copy in copies.items()}
            pre, value, post = (
                None if norm is None else _norm(norm, own, copies, call.v.device) for norm in form.norms
            )
            frame = Frame(pre, value, post, None if form.gain is None else own[form.gain], form.factor, mark)
        if not builder.keeps_gradients:
            known.frame = frame
        return frame
