"""Works out how an attention layer is joined to the residual stream, from what the parts round it took and gave.

The answer has the shape of a `Frame`: the layer reads `pre_norm(stream)`, and adds `post_norm(output) * gain * factor`
to the stream. `fit_frame` looks for each piece in turn. A norm is the nearby part whose input, once normalised, gives
the state in question. The gain and the factor come from the later state that is a sum of the stream and the output.

Dropout or a user's hook may have changed the states on their way. Such a call is "disturbed": nothing need fit it
exactly, so the parts' names are trusted more, and what is only guessed is looked at again in the next call.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, cast
from weakref import ref

import numpy as np
from jaxtyping import Float
from torch import nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.finding.linears import unwrapped
from headwalk.hosts.finding.norms import NormForm, States, Vector, fit_norm, is_norm, lengths, may_be_norm

_NO_USUAL_NORM = "what makes its input from the stream is neither a LayerNorm nor an RMSNorm"
# Hand-written norms differ by this much from the usual form, as when epsilon is added after the root.
_NORM_SLACK = 1e-3


class ParameterRef(NamedTuple):
    """Where to read a parameter. It keeps no module alive."""

    owner: ref
    name: str

    @property
    def module(self) -> nn.Module:
        if (module := self.owner()) is None:
            raise NotApplicableError("one of its norms was replaced while headwalk was attached")
        return module


class FrameForm(NamedTuple):
    """A `Frame` with references in place of its values, so that each call can read those afresh."""

    pre_norm: NormForm | None = None
    value_norm: NormForm | None = None
    post_norm: NormForm | None = None
    gain: ParameterRef | None = None
    factor: float = 1.0
    # The part that holds the pre-norm, and so takes the stream as its input.
    reads_stream: ref | None = None
    # Set where this call could not show what multiplies the output, so that the next call must be surveyed too.
    is_guess: bool = False

    def parameters(self) -> list[ParameterRef]:
        norms = filter(None, (self.pre_norm, self.value_norm, self.post_norm))
        keys = [key for norm in norms for key in (norm.gain, norm.bias)]
        return [cast(ParameterRef, key) for key in (*keys, self.gain) if key is not None]


@dataclass(frozen=True, eq=False)
class PartStates:
    """What one call of a module took and gave, where those are one vector for each token."""

    part: nn.Module
    given: States | None
    result: States | None


@dataclass(frozen=True, eq=False)
class SurveyedCall:
    """One call of a sublayer, on a few of its tokens."""

    block: PartStates
    module: PartStates
    # The attention module's input before any edit, and what W_V read, if that is of the same tokens.
    state: States | None
    x: States | None
    is_latent: bool
    output: States
    # The parts that began before the output projection ended, and those that began after it.
    before: list[PartStates]
    after: list[PartStates]
    # Which of those parts lie outside the block.
    outside: set[nn.Module]
    # The norms of earlier layers whose values this one may borrow.
    lenders: list[PartStates]
    # Each small parameter of all these parts, and the block's numbers.
    parameters: dict[ParameterRef, Vector]
    constants: list[float]
    # The relative error that rounding can explain.
    tolerance: float
    is_disturbed: bool
    # Whether the attention module is given the stream, and so may add it to its result itself, as BLOOM's does.
    module_gets_stream: bool

    def parameters_of(self, part: nn.Module) -> dict[ParameterRef, Vector]:
        return {key: values for key, values in self.parameters.items() if key.owner() is unwrapped(part)}

    def gains(self, width: int) -> list[ParameterRef]:
        """The parameters that might multiply the sublayer's output."""
        fitting = (key for key, values in self.parameters.items() if len(values) in (1, width))
        return [key for key in fitting if "bias" not in key.name and not is_norm(key.module)]

    def nearest_constant(self, factor: float) -> float:
        return min([1.0, *self.constants], key=lambda constant: abs(constant - factor))


def fit_frame(seen: SurveyedCall) -> FrameForm:
    """Raises `NotApplicableError` where the sublayer is joined to the stream in a way that a `Frame` cannot hold."""
    form = FrameForm(value_norm=_value_norm(seen))
    # What W_V read is the layer's input, unless it is a latent or another layer's.
    own_x = None if seen.is_latent or form.value_norm is not None else seen.x
    inputs = [state for state in (own_x, seen.state) if state is not None]
    is_stream = any(_same(state, seen.block.given) for state in inputs)
    pre = _pre_norm(inputs, is_stream, seen)
    post_norm, added = _post_norm(seen)
    if not inputs or (pre is None and is_stream and post_norm is None):
        return form

    # The skip connection carries either what the pre-norm took, or what the layer itself took.
    form = form._replace(post_norm=post_norm)
    if pre is None:
        stream, state = seen.block.given, inputs[-1]
    else:
        pre_norm, states = pre
        stream, state = states.given, cast(States, states.result)
        form = form._replace(pre_norm=pre_norm, reads_stream=ref(states.part))
    join = _join(_shaped_like(added, stream, state), added, seen)
    if join is None or not (join.is_exact or seen.is_disturbed):
        return _unjoined(form, added, is_stream, seen)
    if join.skip is state:
        # Then that is the stream, and any norm that gave it is the post-norm of the sublayer before.
        form = form._replace(pre_norm=None, reads_stream=None)
    elif pre is None and not is_stream:
        raise NotApplicableError(_NO_USUAL_NORM)
    if form.pre_norm is None and post_norm is None:
        return form
    # A factor that the block does not hold may be a hook's, which can go.
    is_guess = seen.is_disturbed and join.factor not in (1, *seen.constants)
    return form._replace(gain=join.gain, factor=join.factor, is_guess=is_guess)


def _same(a: States | None, b: States | None) -> bool:
    return a is not None and b is not None and np.array_equal(a, b)


def _shaped_like(like: States, *tables: States | None) -> list[States]:
    return [table for table in tables if table is not None and table.shape == like.shape]


def _as_norm(states: PartStates, seen: SurveyedCall, must_fit: bool = True) -> NormForm | None:
    """The norm that turns what the part took into what it gave. Unless it must fit, the nearest will do."""
    if states.given is None or states.result is None:
        return None
    slack = max(seen.tolerance, _NORM_SLACK) if must_fit else np.inf
    form = fit_norm(states.part, seen.parameters_of(states.part), states.given, states.result, slack)
    if form is not None and seen.is_disturbed:
        # A hook's own factor is an edit, and no part of the norm.
        return form._replace(factor=seen.nearest_constant(form.factor))
    return form


def _norm_behind(
    wanted: States | None, candidates: list[PartStates], seen: SurveyedCall
) -> tuple[NormForm, PartStates] | None:
    """The part whose input, once normalised, is `wanted`. Those that gave that very state are tried first."""
    for candidate in sorted(candidates, key=lambda states: not _same(states.result, wanted)):
        states = replace(candidate, result=wanted)
        if form := _as_norm(states, seen):
            return form, states
    return None


def _value_norm(seen: SurveyedCall) -> NormForm | None:
    """Where W_V reads a latent, or the state of an earlier layer."""
    if _same(seen.x, seen.state):
        return None
    candidates = [own for own in seen.before if may_be_norm(own.part)] if seen.is_latent else seen.lenders
    found = _norm_behind(seen.x, candidates, seen)
    return None if found is None else found[0]


def _pre_norm(
    inputs: list[States], is_stream: bool, seen: SurveyedCall
) -> tuple[NormForm, PartStates] | None:
    """The norm that gave the sublayer's input."""
    norms = [states for states in seen.before if may_be_norm(states.part)]
    for state in inputs:
        if found := _norm_behind(state, norms, seen):
            return found
    # A norm may be a function, in the attention module or in its block.
    for owner, state in product((seen.module, seen.block), inputs):
        if not _same(owner.given, state) and (found := _norm_behind(state, [owner], seen)):
            return found
    if seen.is_disturbed and not is_stream:
        for states in norms:
            if _same(states.given, seen.block.given) and is_norm(states.part):
                form = _as_norm(states, seen, must_fit=False)
                return None if form is None else (form, states)
    return None


def _only_multiplies(states: PartStates, seen: SurveyedCall) -> bool:
    """As a LayerScale does. On tokens of like size, a norm would fit that too."""
    given, result = states.given, states.result
    if is_norm(states.part) or given is None or result is None or given.shape != result.shape:
        return False
    own = seen.parameters_of(states.part)
    guesses = (given * own[gain] for gain in seen.gains(given.shape[1]) if gain in own)
    return any((lengths(guess - result) <= seen.tolerance * lengths(result)).all() for guess in guesses)


def _post_norm(seen: SurveyedCall) -> tuple[NormForm | None, States]:
    """Any norm of the output alone, and what then goes on towards the stream."""
    # Dropout or a hook may have changed the output on its way out of the attention module.
    hooked = seen.module.result if seen.is_disturbed and not seen.module_gets_stream else None
    for states in seen.after:
        takes_output = _same(states.given, seen.output) or _same(states.given, hooked)
        is_own_norm = may_be_norm(states.part) and states.part not in seen.outside
        if not (takes_output and is_own_norm) or _only_multiplies(states, seen):
            continue
        if form := _as_norm(states, seen, must_fit=not (seen.is_disturbed and is_norm(states.part))):
            return form, form.applied(seen.output, seen.parameters)
        if is_norm(states.part):
            raise NotApplicableError("the norm after it is neither a LayerNorm nor an RMSNorm")
    return None, _shaped_like(seen.output, hooked, seen.output)[0]


class _Join(NamedTuple):
    """A later state is `skip + added * gain * factor`, perhaps plus another part's result, up to a scale."""

    skip: States
    gain: ParameterRef | None
    factor: float
    is_exact: bool


def _join(skips: list[States], added: States, seen: SurveyedCall) -> _Join | None:
    """How what the sublayer adds is joined to one of the skips."""
    later = [states.given for states in seen.after]
    targets = _shaped_like(added, *later, seen.module.result, seen.block.result)
    if not skips or not targets:
        return None
    gains = seen.gains(added.shape[1])
    terms = [added * seen.parameters[gain] for gain in gains]
    # A block may give its skip connection a gain, or add the output projection's bias itself.
    carried = [skip * seen.parameters[gain] for gain in gains for skip in skips]
    biases = [
        np.broadcast_to(values, added.shape)
        for key, values in seen.parameters.items()
        if len(values) == added.shape[1] and "bias" in key.name and not is_norm(key.module)
    ]
    results = _shaped_like(added, *(states.result for states in (*seen.after, *seen.before)))
    # Each token counts alike, however large its state.
    sizes = lengths(skips[0]) + lengths(added)
    best = _best_sum(targets, skips + carried, [*terms, added], results + biases, sizes, seen.tolerance)
    if best is None:
        return None

    factor, nearest = best.factor, seen.nearest_constant(best.factor)
    is_exact = best.error <= seen.tolerance
    # Under dropout a fit is rough, and a dropped path makes what it keeps larger.
    is_rough = not is_exact or (seen.is_disturbed and factor > nearest)
    if abs(nearest - factor) <= (0.5 if is_rough else best.factor_slack) * abs(factor):
        factor = nearest
    return _Join(skips[best.skip % len(skips)], [*gains, None][best.term], factor, is_exact)


class _Sum(NamedTuple):
    # Places in the lists of skips and of terms.
    skip: int
    term: int
    # The term's weight over the skip's, and by how much the fit's error could move that.
    factor: float
    factor_slack: float
    error: float


def _best_sum(
    targets: list[States],
    skips: list[States],
    terms: list[States],
    others: list[States],
    sizes: Float[np.ndarray, "token"],
    tolerance: float,
) -> _Sum | None:
    """Fits each target by each skip, term and at most one other, and keeps the best that needs its skip and term."""
    # All the least-squares fits are solved at once, from one table of the vectors' cosines.
    groups = [np.zeros_like(targets[0]), *others], targets, skips, terms
    vectors = np.stack([(table / sizes[:, None]).ravel() for group in groups for table in group])
    norms = lengths(vectors)
    cosines = (vectors @ vectors.T) / np.outer(norms, norms)
    starts = np.cumsum([0, *map(len, groups)])
    other, target, skip, term = np.array(list(product(*map(range, starts[:-1], starts[1:])))).T
    columns = np.stack([skip, term, other], 1)
    gram = cosines[columns[:, :, None], columns[:, None]]
    products = cosines[columns, target[:, None]]
    inverse = np.linalg.pinv(gram, 1e-14, hermitian=True)
    weights = (inverse @ products[..., None])[..., 0]
    errors = np.sqrt(np.maximum(1 - (weights * products).sum(1), 1e-14))

    # A column is needed if leaving it out would add to the error.
    losses = np.abs(weights) / np.sqrt(np.maximum(inverse.diagonal(0, 1, 2), 1e-30))
    least_loss = losses[:, :2].min(1)
    are_independent = np.linalg.matrix_rank(gram, 1e-12) == np.where(other > 0, 3, 2)
    is_valid = are_independent & (least_loss > errors + 3e-7)
    if not is_valid.any():
        return None
    factors = weights[:, 1] * norms[skip] / np.where(is_valid, weights[:, 0] * norms[term], 1)
    slacks = errors / np.maximum(least_loss, 1e-30) + 1e-6

    # Fits that differ only by rounding are tied. Of those, the first that needs no factor is the likeliest.
    least = errors[is_valid].min()
    margin = 1.5 if least <= tolerance else 1
    tied = np.flatnonzero(is_valid & (errors <= margin * least + 3e-7))
    best = min(tied, key=lambda fit: abs(factors[fit] - 1) > slacks[fit])
    places = int(skip[best] - starts[2]), int(term[best] - starts[3])
    return _Sum(*places, float(factors[best]), float(slacks[best]), float(errors[best]))


def _unjoined(form: FrameForm, added: States, is_stream: bool, seen: SurveyedCall) -> FrameForm:
    """For a sublayer whose output was not seen to join a skip connection."""
    has_norms = any(is_norm(own.part) and own.part not in seen.outside for own in seen.before)
    if form.pre_norm is None and has_norms and not is_stream:
        raise NotApplicableError(_NO_USUAL_NORM)
    # With nothing after the output projection, any skip connection lies outside the block.
    if _same(seen.block.result, seen.output) or (form.pre_norm is None and form.post_norm is None):
        return form
    gain = next(iter(seen.gains(added.shape[1])), None)
    factor = seen.constants[0] if len(seen.constants) == 1 else 1.0
    written = factor * (added if gain is None else added * seen.parameters[gain])
    # A first token's stream may be so large that its sum with the output rounds the output away.
    stream = seen.block.result
    is_lost = stream is not None and np.median(lengths(written) / lengths(stream)) <= seen.tolerance
    if seen.is_disturbed or is_lost:
        return form._replace(gain=gain, factor=factor, is_guess=True)
    raise NotApplicableError("its output does not join the stream by a sum, after a norm or a multiplier")
