"""Notes what each part near an attention layer takes and gives in one call, for `fit_frame` to work from.

The output projection divides the call in two. The parts that began before it ended may hold the pre-norm. Those that
begin after it may hold the post-norm, or take the sum of the output and the stream.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.arguments import hidden_state
from headwalk.hosts.finding.frames import ParameterRef, PartStates, SurveyedCall
from headwalk.hosts.finding.linears import linears, unwrapped
from headwalk.hosts.finding.norms import States, in_float64, is_norm, may_be_norm, vector_parameters
from headwalk.hosts.sharding import is_fsdp_unit
from headwalk.record import upload
from headwalk.tap import Draft, Sublayer
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts, users_hooks_on

_TRIAL_TOKENS = 16
# Of the norms outside a block, only those that ran next to it can be its own.
_NEAREST_OUTSIDE = 3
_NOT_A_MULTIPLIER = re.compile("drop|eps|prob|rate")


def float_attributes(part: nn.Module) -> dict[str, float]:
    return {name: value for name, value in vars(unwrapped(part)).items() if type(value) is float}


def is_sae(part: nn.Module) -> bool:
    return type(part).__module__.startswith("sae_lens")


def _is_hook_point(part: nn.Module) -> bool:
    return type(part).__name__ == "HookPoint"


def _drops(part: nn.Module) -> bool:
    numbers = float_attributes(part).items()
    return part.training and any(n for name, n in numbers if "drop" in name or isinstance(part, nn.Dropout))


def _is_hooked(part: nn.Module) -> bool:
    """TransformerLens wraps a user's hook in one of its own, sae-lens swaps the HookPoint, and nnsight the forward."""
    is_hooked_point = _is_hook_point(part) and bool(part.fwd_hooks)
    return bool(users_hooks_on(part)) or is_hooked_point or is_sae(part) or "__nnsight__" in vars(part)


def is_disturbed(block: nn.Module) -> bool:
    """Whether dropout or a hook may change the block's states on their way."""
    return any(_drops(part) or _is_hooked(part) for part in named_parts(block))


def require_readable_norms(block: nn.Module) -> None:
    """A gain that cannot be read would be left out of the frame, and one near 1 would seem to fit."""
    for unit in filter(is_fsdp_unit, named_parts(block)):
        if not list(linears(unit)) and any(map(may_be_norm, named_parts(unit))):
            raise NotApplicableError("FSDP wraps one of its norms on its own, and not with the whole block")


class Neighbours:
    """The parts that a survey follows. `lenders` are the earlier layers whose values this one may borrow."""

    def __init__(self, sublayer: Sublayer, lenders: Sequence[nn.Module]) -> None:
        block, module = sublayer.block, sublayer.module
        self.inside = [part for part in named_parts(block) if not is_sae(part)]
        norms = list(filter(may_be_norm, self.inside))

        # A block with no norm beside its attention module may be given the result of one from outside.
        self.outside: set[nn.Module] = set()
        if named_parts(module).keys() >= set(norms):
            everything = named_parts(sublayer.stack)
            self.outside = {part for part in everything if is_norm(part) and may_be_norm(part)} - set(norms)

        self.lenders_norms: set[nn.Module] = set()
        if lenders:
            for part in named_parts(sublayer.stack):
                if any(lender in part._modules.values() for lender in lenders):
                    self.lenders_norms.update(filter(may_be_norm, part.children()))

        self.elsewhere = self.outside | self.lenders_norms
        # HookPoints change nothing, and a hook on one would be taken for the user's.
        children = [*block.children(), *unwrapped(block).children()]
        children = [
            child for child in children if not _is_hook_point(child) and child is not unwrapped(block)
        ]
        self.followed = list(dict.fromkeys([block, module, *children, *norms, *self.elsewhere]))


@dataclass(eq=False)
class _PartCall:
    # The model's own input, which alone carries the gradient, and then the states as they were at the time.
    live: Tensor | None = None
    given: Tensor | None = None
    result: Tensor | None = None


class Survey:
    """One layer in one forward call. Its hooks call `took` and `gave`."""

    def __init__(self, sublayer: Sublayer, neighbours: Neighbours) -> None:
        self._sublayer = sublayer
        self._neighbours = neighbours
        self._before: dict[nn.Module, _PartCall] = {}
        self._after: dict[nn.Module, _PartCall] = {}
        self._module_gets_stream = False
        # These are set once the output projection has run.
        self.draft: Draft | None = None
        self.parameters: dict[ParameterRef, Tensor] = {}

    def _kept(self, part: nn.Module, value: Any) -> Tensor | None:
        if isinstance(value, tuple | list) and value:
            value = value[0]
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return None
        # A block may go on to change its states in place.
        return value if part in self._neighbours.elsewhere else value.detach().clone()

    def took(self, part: nn.Module, args: tuple, kwargs: dict) -> None:
        """Of a part that runs several times, the calls nearest to the output projection are kept."""
        state = hidden_state(args, kwargs)
        call = _PartCall(state, self._kept(part, state))
        if self.draft is not None:
            self._after.setdefault(part, call)
            return
        self._before.pop(part, None)
        self._before[part] = call
        if part is self._sublayer.module:
            stream = self._before.get(self._sublayer.block, _PartCall()).live
            self._module_gets_stream = any(given is stream for given in (*args, *kwargs.values()))

    def gave(self, part: nn.Module, result: Any) -> None:
        call = self._after.get(part) or self._before.get(part)
        if call is not None and call.result is None:
            call.result = self._kept(part, result)

    def reached_output(self, draft: Draft) -> None:
        """Copies the parameters too, since sharded and offloaded ones may be gone when the block ends."""
        self.draft = draft
        projections = {part for linear in linears(self._sublayer.block) for part in named_parts(linear)}
        parts = [*self._neighbours.inside, *self._neighbours.elsewhere]
        for part in dict.fromkeys(unwrapped(part) for part in parts if part not in projections):
            for name, value in vector_parameters(part).items():
                self.parameters[ParameterRef(ref(part), name)] = value.clone()

    def input_of(self, part: nn.Module) -> Tensor | None:
        assert self.draft is not None
        state = self._before[part].live if self.draft.needs.gradients else self._before[part].given
        return None if state is None else self._sublayer.laid_out(self.draft, state)

    @torch.no_grad()
    def findings(self, output: Tensor) -> SurveyedCall:
        draft, sublayer = self.draft, self._sublayer
        assert draft is not None
        call = draft.call
        real = call.attention.visibility.query_real.nonzero()
        chosen = real[:: max(1, len(real) // _TRIAL_TOKENS)][-_TRIAL_TOKENS:]

        def few(rows: Tensor | None) -> States | None:
            if rows is None or rows.shape[:2] != output.shape[:2]:
                return None
            inputs, queries = upload(chosen, rows.device).unbind(1)
            return np.nan_to_num(in_float64(rows[inputs, queries]), posinf=0, neginf=0)

        def states(calls: dict[nn.Module, _PartCall], part: nn.Module) -> PartStates:
            own = calls.get(part, _PartCall())
            tables = (None if t is None else sublayer.laid_out(draft, t) for t in (own.given, own.result))
            return PartStates(part, *map(few, tables))

        outside, lent = self._neighbours.outside, self._neighbours.lenders_norms
        skipped = {sublayer.block, sublayer.module, *lent}
        too_early = [part for part in self._before if part in outside][:-_NEAREST_OUTSIDE]
        too_late = [part for part in self._after if part in outside and part not in lent][_NEAREST_OUTSIDE:]
        before = [part for part in self._before if part not in skipped and part not in too_early]
        after = [part for part in self._after if part not in skipped and part not in too_late]
        block_ended = self._before.get(sublayer.block, _PartCall()).result is not None
        numbers = float_attributes(sublayer.block)
        written = few(output)
        assert written is not None
        return SurveyedCall(
            block=states(self._before, sublayer.block),
            module=states(self._before, sublayer.module),
            state=few(draft.unedited_input),
            x=few(call.x) if call.source_tokens is None else None,
            is_latent=call.state is not None,
            output=written,
            before=[states(self._before, part) for part in before],
            after=[states(self._after, part) for part in after],
            outside=outside,
            lenders=[states(self._before, part) for part in self._before if part in lent],
            parameters={key: in_float64(value).ravel() for key, value in self.parameters.items()},
            constants=[value for name, value in numbers.items() if not _NOT_A_MULTIPLIER.search(name)],
            tolerance=tolerance(output, call.v),
            is_disturbed=is_disturbed(sublayer.block) or not block_ended or not output.isfinite().all(),
            module_gets_stream=self._module_gets_stream,
        )
