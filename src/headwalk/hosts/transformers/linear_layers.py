"""Sublayers whose projections are linear modules.

Their names differ from family to family, so nothing here goes by name. Hooks note what each linear module takes and
gives. On a layer's first call that shows which of them gave v and which reads z, and later calls rely on it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.arguments import hidden_state, with_hidden_state
from headwalk.hosts.block_layers import BlockSublayer
from headwalk.hosts.finding.linears import Projections, affine_weights, input_width, linears, output_width
from headwalk.hosts.finding.scalings import OutputScaling, ValueSource, find_output_scaling, find_values
from headwalk.hosts.finding.surroundings import Surroundings
from headwalk.record import Attention, AttentionCall, Tokens
from headwalk.tap import Arguments, Draft, ValueOrigin, Wiring
from headwalk.tap.introspection import named_parts
from headwalk.tap.threads import IN_A_HOOK
from headwalk.transport.ov import OVWeights, is_absent
from headwalk.transport.precision import at_least_fp32

# How many earlier layers may be the one whose values a layer borrows.
_LENDERS = 8
_NOT_THE_OUTPUT = re.compile("^g_|gate|query|key")


@dataclass(eq=False)
class _Found:
    """What a layer's first call showed. It holds no module, since their hooks would keep a dropped model alive."""

    candidates: int
    values: ValueSource
    output: int
    scaling: OutputScaling | None = None

    @property
    def is_plain(self) -> bool:
        """Whether no norm or gate needs a linear layer's output in later calls."""
        return self.values.norm is None and self.scaling is not None and not any(self.scaling)


_FOUND: WeakKeyDictionary[nn.Module, _Found] = WeakKeyDictionary()


def _borrows_values(module: nn.Module) -> bool:
    """Whether its only projections are for the queries and the output."""
    own = list(linears(module))
    return len(own) == 2 and output_width(own[0]) == input_width(own[1])


def find_cache(args: tuple, kwargs: dict) -> Any:
    return next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)


@dataclass(eq=False)
class LinearDraft(Draft):
    # In cross-attention, the states that the keys come from.
    source: Tensor | None = None
    # The state as the module got it, and all its arguments.
    given: Tensor | None = None
    arguments: tuple = ()
    attends_again: bool = False
    # Of a `ChunkedSublayer`'s chunks.
    bounds: Tensor | None = None
    # What each linear layer took and gave, by its place among the candidates.
    inputs: dict[int, Tensor | None] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)

    def lay_out_states(self, as_rows: Callable[[Tensor], Tensor], *names: str) -> None:
        for name in names:
            if (state := getattr(self, name)) is not None:
                setattr(self, name, as_rows(state))

    def follow_on_from(self, earlier: Draft) -> None:
        assert isinstance(earlier, LinearDraft)
        super().follow_on_from(earlier)
        self.source = earlier.source
        self.given = earlier.given
        self.attends_again = True
        new = self.forward.history.tokens
        if new is not None and self.given is not None and self.given.shape[:-1].numel() > new.size * new.new:
            raise UnsupportedModelError(
                f"Layer {earlier.layer} attends over a part of its tokens at a time, as in windows or chunks, which "
                "is not supported."
            )


@dataclass(eq=False)
class LinearSublayer(BlockSublayer):
    """Notes what each linear module takes and gives. A subclass sees the attention itself, and opens the record."""

    draft_type = LinearDraft
    # Where BERT-like models keep the output projection: after the attention module, in its parent.
    parent: nn.Module | None = None
    candidates: list[nn.Module] = field(default_factory=list)
    owners: list[nn.Module] = field(default_factory=list)
    wiring: Wiring = field(init=False, repr=False)

    def attending(self) -> Any:
        """The draft, for the hook that sees the attention itself. Each call after the first begins another run."""
        return self.wiring.draft("attention")

    def install(self, wiring: Wiring) -> None:
        self.wiring = wiring
        wiring.entering(self.module, self._enter)
        wiring.after(self.module, self._exit)

    def read_projections(self, wiring: Wiring) -> None:
        own = self.own_linears()
        nearby = [] if self.parent is None else list(linears(self.parent))
        self.candidates = list(own)
        if own and own[-1] in nearby:
            self.candidates += nearby[nearby.index(own[-1]) + 1 :][:1]
        self.owners = [self.module] * len(self.candidates)
        for place, linear in enumerate(self.candidates):
            wiring.after(linear, partial(self._after_linear, place))
        lenders = []
        if len(own) <= 2 and _borrows_values(self.module):
            alike = [part for part in named_parts(self.stack) if type(part) is type(self.module)]
            lenders = [part for part in alike[: alike.index(self.module)] if not _borrows_values(part)]
            for lender in lenders[-_LENDERS:]:
                for linear in list(linears(lender))[1:-1]:
                    wiring.hooks.after(linear, partial(self._keep_lent, len(self.candidates)))
                    self.candidates.append(linear)
                    self.owners.append(lender)
        Surroundings(self, wiring, lenders[-_LENDERS:])

    def laid_out(self, draft: Draft, state: Tensor) -> Tensor | None:
        return super().laid_out(draft, self.as_rows(state))

    def own_linears(self) -> list[nn.Module]:
        return list(linears(self.module))

    def _keep_lent(self, place: int, args: tuple, output: Tensor) -> None:
        found = self._found()
        if (forward := self.wiring.forward()) is not None and (found is None or found.values.linear == place):
            forward.lent.setdefault(self.module, {})[place] = self.passed_through(place, args[0], output)

    def passed_through(self, place: int, given: Tensor | None, output: Tensor) -> tuple[Any, Tensor]:
        """What one of the candidates took and gave, for all of the layer's heads."""
        return given, output

    def _found(self) -> _Found | None:
        found = _FOUND.get(self.module)
        return found if found is not None and found.candidates == len(self.candidates) else None

    @property
    def sees_the_stream(self) -> bool:
        """A bare attention module may be given the stream or a norm of it, and nothing shows which."""
        return self.block is not self.module

    def enter_block(self, draft: Draft, args: tuple, kwargs: dict) -> Arguments | None:
        if draft.edits_at("residual") and not self.sees_the_stream:
            raise UnsupportedModelError(
                f"Layer {self.layer} has no block round it, so its residual stream cannot be found. Use "
                "site='attention_input'."
            )
        return super().enter_block(draft, args, kwargs)

    def read_residual(self, wiring: Wiring) -> None:
        if self.sees_the_stream:
            super().read_residual(wiring)

    def _exit(self, draft: LinearDraft, args: tuple, output: Any) -> None:
        if not draft.needs.weights and not draft.awaits_output_edit:
            draft.finish(None)

    def _enter(self, draft: LinearDraft, args: tuple, kwargs: dict) -> Arguments | None:
        if (x := hidden_state(args, kwargs)) is None:
            return None
        if not draft.forward.cache.exists:
            draft.forward.cache.saw(find_cache(args, kwargs))
        draft.source = self.source_among(args, kwargs)
        draft.arguments = (*args, *kwargs.values())
        draft.lay_out_states(self.as_rows, "residual", "source")
        rows = self.as_rows(x)
        edited = draft.edit_state("x", rows)
        draft.given = x if edited is rows else self.as_given(edited, x)
        return None if edited is rows else self.with_state(args, kwargs, draft.given)

    def source_among(self, args: tuple, kwargs: dict) -> Tensor | None:
        given = (
            kwargs.get(name)
            for name in ("key_value_states", "encoder_hidden_states", "cross_attention_states")
        )
        return next((states for states in given if isinstance(states, Tensor)), None)

    def with_state(self, args: tuple, kwargs: dict, state: Tensor) -> Arguments:
        return with_hidden_state(args, kwargs, state)

    def _after_linear(self, place: int, draft: LinearDraft, args: tuple, result: Any) -> Any:
        """Returns the linear layer's result, if an edit has changed it."""
        own = result[0] if isinstance(result, tuple) else result
        given, output = self.passed_through(place, args[0] if args else None, self.as_rows(own))
        if not (draft.is_started and given is not draft.given and self._could_read_z(place, draft.call)):
            if draft.needs.weights:
                draft.inputs[place] = given
                draft.outputs[place] = output
            return None
        edited = output
        with IN_A_HOOK.set_to(True):
            if draft.awaits_output_edit and self.candidates[place] not in self._named_otherwise():
                edited = draft.edit_output(output)
            draft.finish(edited, *self._output_scaling(draft, given))
        draft.outputs = {}
        if edited is output:
            return None
        edited = self.as_given(edited, own)
        return (edited, *result[1:]) if isinstance(result, tuple) else edited

    def _named_otherwise(self) -> set[nn.Module]:
        """The parts whose names say that they are not the output projection."""
        return {part for name, part in self.module.named_children() if _NOT_THE_OUTPUT.search(name)}

    def _could_read_z(self, place: int, call: AttentionCall) -> bool:
        return input_width(self.candidates[place]) == call.attention.source.shape[1] * call.v.shape[3]

    def _output_scaling(self, draft: LinearDraft, given: Tensor | None) -> tuple[Tensor | None, ...]:
        """Any gate and gain that lie between z and what the output projection was `given`."""
        found = self._found()
        z = draft.z
        if found is None or given is None or not (draft.needs.weights and draft.awaits_output):
            return ()
        given = self.as_rows(given)
        scaling = found.scaling = found.scaling or find_output_scaling(self.module, draft.outputs, z, given)
        if scaling is None or not any(scaling):
            return ()
        try:
            if scaling.norm is not None and draft.call.dropout:
                raise NotApplicableError("its norm on z sees the attention's dropout; call model.eval()")
            with torch.set_grad_enabled(draft.needs.gradients):
                return scaling.read(self.module, draft.outputs, z)
        except NotApplicableError as reason:
            draft.refuse_transport(str(reason))
            return ()

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (affine_weights(linear) for linear in linears(self.module))

    def other_keys(self, queries: int, keys: int) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"Layer {self.layer} has {queries} queries and {keys} keys that are not the same tokens, as with a "
            "learned prefix or pooled keys."
        )

    def start(
        self, draft: LinearDraft, attention: Attention, v: Tensor, dropout: float, source: Tokens | None
    ) -> AttentionCall:
        origin = partial(self._value_origin, draft, v, *attention.shape[1:3])
        return draft.start(attention, v, origin, dropout, source_tokens=source)

    def _value_origin(self, draft: LinearDraft, v: Tensor, heads: int, queries: int) -> ValueOrigin:
        if draft.attends_again:
            raise NotApplicableError(
                "it attends more than once in one call, so its projections cannot be told apart"
            )
        inputs = draft.inputs
        outputs = dict(draft.outputs)
        draft.inputs = {}
        for place, lent in draft.forward.lent.pop(self.module, {}).items():
            inputs[place], outputs[place] = lent
        found = self._found()
        source = draft.source
        _, groups, _, size = v.shape
        # Cross-attention computes its values once, and then reads them from the cache.
        if found is None or (found.values.linear not in outputs and source is None):
            output = self._output_projection(outputs, heads * size)
            found = _Found(len(self.candidates), find_values(self.owners, outputs, v), output)
            _FOUND[self.module] = found
        if found.scaling is not None and found.scaling.gate is None:
            draft.outputs = {}
        values = found.values
        given = inputs.get(values.linear, source)
        x = given if given is None or given is source else self.as_rows(given)
        if x is None or len(x) != len(v) or x.shape[1:-2].numel() != 1 or x.shape[-2] > v.shape[2]:
            raise NotApplicableError("the input of its value projection is not one vector per token")
        if source is not None and x.shape[-2] != v.shape[2]:
            raise NotApplicableError("one softmax covers its own tokens and the encoder's")
        # Latent attention projects every cached token again.
        x = x.flatten(1, -2)
        x = x[:, -queries:] if source is None and x.shape[1] > queries else x
        scale = None
        if values.norm is not None:
            if source is not None:
                raise NotApplicableError("it is cross-attention with a norm on its values")
            with torch.set_grad_enabled(torch.is_grad_enabled() and draft.takes_part):
                scale = values.scale(self.owners[values.linear], outputs[values.linear], groups, size)
        state = draft.attention_input
        is_latent = (
            state is not None
            and state.shape[2] != x.shape[2]
            and source is None
            and any(other is draft.given for other in inputs.values())
            and not any(given is argument for argument in draft.arguments)
        )
        return ValueOrigin(
            x,
            partial(self._read_weights, found, groups, heads, size),
            None if scale is None else scale[:, -queries:],
            state if is_latent else None,
        )

    def _output_projection(self, outputs: dict[int, Tensor], width: int) -> int:
        """The first linear layer that has yet to run and could take z. A gate's may be waiting too, or be idle."""
        others = self._named_otherwise()
        for place, linear in enumerate(self.candidates):
            if place not in outputs and input_width(linear) == width and linear not in others:
                return place
        raise NotApplicableError(
            "no one linear layer reads its z alone: it has no output projection, or shares it with experts or another "
            "branch"
        )

    def _read_weights(self, found: _Found, groups: int, heads: int, size: int) -> OVWeights:
        values = found.values
        owner = self.owners[values.linear]
        projections = Projections(
            self.candidates[values.linear], values.layout, self.candidates[found.output]
        )
        weights = projections.read(groups, heads, size)
        if values.shift is not None:
            weights = replace(weights, b_V=weights.b_V + getattr(owner, values.shift).view(groups, size))
        if (gain := values.gain(owner, groups, size)) is None:
            return weights
        W_V = at_least_fp32(weights.W_V) * (gain[:, None] if isinstance(gain, Tensor) else gain)
        return replace(weights, W_V=W_V, b_V=weights.b_V if is_absent(weights.b_V) else weights.b_V * gain)
