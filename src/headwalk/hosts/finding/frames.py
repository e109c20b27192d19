"""Works out a sublayer's `Frame` from what the parts round it took and gave on a few tokens, with no list of families.

It names the parts and their parameters, so that later calls can read those afresh.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple
from weakref import ref

import numpy as np
from jaxtyping import Float
from torch import nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.finding.linears import unwrapped
from headwalk.hosts.finding.norms import is_norm, stated_epsilon

States = Float[np.ndarray, "token _"]
# For a norm that does not say which it has.
_EPSILONS = (1e-5, 1e-6, 2.0**-23, 1e-8, 1e-12)
_NO_USUAL_NORM = "what makes its input from the stream is neither a LayerNorm nor an RMSNorm"
# Hand-written norms differ by this much from the usual form, as when epsilon is added after the root.
_NORM_SLACK = 1e-3


class Place(NamedTuple):
    """A parameter. It keeps no module alive."""

    owner: ref
    name: str

    @property
    def module(self) -> nn.Module:
        if (module := self.owner()) is None:
            raise NotApplicableError("one of its norms was replaced while headwalk was attached")
        return module


class NormForm(NamedTuple):
    """`part`'s input is normalised, times (gain + offset), plus bias, and all of that times factor."""

    part: ref
    gain: Place | None
    bias: Place | None
    offset: int
    centres: bool
    eps: float
    factor: float = 1.0


class FrameForm(NamedTuple):
    """As `Frame`."""

    pre_norm: NormForm | None = None
    value_norm: NormForm | None = None
    post_norm: NormForm | None = None
    gain: Place | None = None
    factor: float = 1.0
    # Set where this call could not show what multiplies the output, so that the next call must be surveyed too.
    is_guess: bool = False

    @property
    def norms(self) -> tuple[NormForm | None, ...]:
        return self.pre_norm, self.value_norm, self.post_norm

    @property
    def places(self) -> list[Place]:
        own = (place for norm in self.norms if norm is not None for place in (norm.gain, norm.bias))
        return [place for place in (*own, self.gain) if place is not None]


@dataclass(eq=False)
class Passage:
    """What one call of a module took and gave, where those are one vector for each token."""

    part: nn.Module
    given: States | None
    result: States | None


@dataclass(eq=False)
class Evidence:
    """One call of a sublayer, on a few of its tokens."""

    block: Passage
    module: Passage
    # The attention module's input before any edit, and what W_V read, if that is of the same tokens.
    state: States | None
    x: States | None
    is_latent: bool
    output: States
    # The parts that began before the output projection ended, and those that began after it.
    before: list[Passage]
    after: list[Passage]
    # The norms of earlier layers whose values this one may borrow.
    lenders: list[Passage]
    # Each small parameter of those parts, and the block's numbers.
    parameters: dict[Place, Float[np.ndarray, "n"]]
    constants: list[float]
    # The relative error that rounding can explain.
    tolerance: float
    # Whether dropout or a hook may have changed the states on their way.
    is_disturbed: bool
    # Whether the attention module is given the stream, and so may add it to its result itself, as BLOOM's does.
    module_gets_stream: bool
    # The parts that lie outside the block.
    outside: set[nn.Module]


def _same(a: States | None, b: States | None) -> bool:
    return a is not None and b is not None and np.array_equal(a, b)


def _lengths(states: States) -> Float[np.ndarray, "token"]:
    return np.maximum(np.linalg.norm(states, axis=1), 1e-30)


def _norm_forms(part: nn.Module, width: int, seen: Evidence) -> Iterator[NormForm]:
    """The likeliest first, since untrained gains and a stream that is already centred leave ties."""
    inner, eps = unwrapped(part), stated_epsilon(part)
    own = [p for p, values in seen.parameters.items() if p.owner() is inner and len(values) in (1, width)]
    centrings = (False, True) if "rms" in type(inner).__name__.lower() else (True, False)
    for gain, bias in product([*own, None], repeat=2):
        if gain is None or gain != bias:
            offsets = (0,) if gain is None else (0, 1)
            for rest in product(offsets, centrings, _EPSILONS if eps is None else (eps,)):
                yield NormForm(ref(part), gain, bias, *rest)


def _normed(form: NormForm, given: States, seen: Evidence) -> States:
    given = given - given.mean(1, keepdims=True) if form.centres else given
    result = given / np.sqrt(np.square(given).mean(1, keepdims=True) + form.eps + 1e-300)
    if form.gain is not None:
        result = result * (seen.parameters[form.gain] + form.offset)
    return result if form.bias is None else result + seen.parameters[form.bias]


def _nearest_constant(factor: float, seen: Evidence) -> float:
    return min([1.0, *seen.constants], key=lambda constant: abs(constant - factor))


def _fit_norm(passage: Passage, wanted: States | None, seen: Evidence, slack: float) -> NormForm | None:
    """The form by which a part's input gives `wanted`, to within `slack` in the median token."""
    if passage.given is None or wanted is None or passage.given.shape != wanted.shape:
        return None
    forms = list(_norm_forms(passage.part, wanted.shape[1], seen))
    guesses = np.stack([_normed(form, passage.given, seen) for form in forms])
    ratios = np.median((guesses * wanted).sum(2) / np.maximum(np.square(guesses).sum(2), 1e-300), 1)
    for factors in (np.ones_like(ratios), ratios):
        gaps = np.linalg.norm(guesses * factors[:, None, None] - wanted, axis=2)
        errors = np.median(gaps / _lengths(wanted), 1)
        if errors.min() <= slack:
            first = int(np.argmax(errors <= 1.5 * errors.min() + 3e-7))
            factor = float(factors[first])
            # A hook's own factor is an edit, and no part of the norm.
            factor = _nearest_constant(factor, seen) if seen.is_disturbed else factor
            return forms[first]._replace(factor=factor)
    return None


class _Source(NamedTuple):
    """A norm, with what it took and gave."""

    form: NormForm
    given: States | None
    result: States | None


def _source_of(wanted: States | None, passages: list[Passage], seen: Evidence) -> _Source | None:
    """The norm that gave `wanted`."""
    for passage in sorted(passages, key=lambda passage: not _same(passage.result, wanted)):
        if (form := _fit_norm(passage, wanted, seen, max(seen.tolerance, _NORM_SLACK))) is not None:
            return _Source(form, passage.given, wanted)
    return None


def may_be_norm(part: nn.Module) -> bool:
    """By its name, or by having only vectors for parameters. A wrapper round a norm and a layer is none."""
    inner = unwrapped(part)
    sizes = [parameter.ndim for parameter in inner.parameters(recurse=False)]
    if is_norm(part):
        return not any(True for child in inner.children() for _ in child.parameters())
    return bool(sizes) and max(sizes) <= 1 and not inner._modules


def _pre_norm(states: list[States], seen: Evidence) -> _Source | None:
    """The norm that gave the sublayer's input. It may yet prove to be the post-norm of the sublayer before."""
    norms = [passage for passage in seen.before if may_be_norm(passage.part)]
    for state in states:
        if (found := _source_of(state, norms, seen)) is not None:
            return found
    # A norm may be a function, in the attention module or in its block.
    for holder, state in product((seen.module, seen.block), states):
        if not _same(holder.given, state) and (found := _source_of(state, [holder], seen)) is not None:
            return found
    if seen.is_disturbed and not any(_same(seen.block.given, state) for state in states):
        for passage in norms:
            if _same(passage.given, seen.block.given) and is_norm(passage.part):
                form = _fit_norm(passage, passage.result, seen, np.inf)
                return None if form is None else _Source(form, passage.given, passage.result)
    return None


def _only_multiplies(passage: Passage, seen: Evidence) -> bool:
    """As a LayerScale does. On tokens of like size, a norm would fit that too."""
    given, result = passage.given, passage.result
    if is_norm(passage.part) or given is None or result is None or given.shape != result.shape:
        return False
    gains = (seen.parameters[gain] for gain in _gains(given, seen) if gain.owner() is unwrapped(passage.part))
    return any((_lengths(given * gain - result) <= seen.tolerance * _lengths(result)).all() for gain in gains)


def _gains(like: States, seen: Evidence) -> list[Place]:
    """The parameters that might multiply the sublayer's output."""
    fitting = (place for place, values in seen.parameters.items() if len(values) in (1, like.shape[1]))
    return [place for place in fitting if not is_norm(place.module) and "bias" not in place.name]


def _post_norm(seen: Evidence) -> tuple[NormForm | None, States]:
    """Any norm of the output alone, and what then goes on towards the stream."""
    # Dropout or a hook may have changed the output on its way out of the attention module.
    hooked = seen.module.result if seen.is_disturbed and not seen.module_gets_stream else None
    for passage in seen.after:
        takes_output = _same(passage.given, seen.output) or _same(passage.given, hooked)
        is_own_norm = may_be_norm(passage.part) and passage.part not in seen.outside
        if takes_output and is_own_norm and not _only_multiplies(passage, seen):
            slack = (
                np.inf if seen.is_disturbed and is_norm(passage.part) else max(seen.tolerance, _NORM_SLACK)
            )
            if (form := _fit_norm(passage, passage.result, seen, slack)) is not None:
                return form, _normed(form, seen.output, seen)
            if is_norm(passage.part):
                raise NotApplicableError("the norm after it is neither a LayerNorm nor an RMSNorm")
    return None, hooked if hooked is not None and hooked.shape == seen.output.shape else seen.output


class _Entry(NamedTuple):
    """A later state is `skips[skip] + added * gain * factor`, perhaps plus another part's result, up to a scale."""

    skip: int
    gain: Place | None
    factor: float
    is_exact: bool


def _entry(skips: list[States], added: States, seen: Evidence) -> _Entry | None:
    """The best of the sums in which both a skip and what the sublayer adds play a part."""

    def alike(tables: list[States | None]) -> list[States]:
        return [table for table in tables if table is not None and table.shape == added.shape]

    gains = _gains(added, seen)
    terms = [*(added * seen.parameters[gain] for gain in gains), added]
    targets = alike([*(passage.given for passage in seen.after), seen.module.result, seen.block.result])
    others = [np.zeros_like(added), *alike([passage.result for passage in (*seen.after, *seen.before)])]
    if not targets or len(alike(list(skips))) < len(skips):
        return None
    # A block may add the output projection's bias itself, or give its skip connection a gain.
    biases = (
        values
        for place, values in seen.parameters.items()
        if "bias" in place.name and not is_norm(place.module)
    )
    others += [np.broadcast_to(bias, added.shape) for bias in biases if len(bias) == added.shape[1]]
    carried = [*skips, *(skip * seen.parameters[gain] for gain in gains for skip in skips)]
    # Each token counts alike, however large its state.
    sizes = (_lengths(skips[0]) + _lengths(added))[:, None]
    groups = others, targets, carried, terms
    vectors = np.stack([(table / sizes).ravel() for group in groups for table in group])
    lengths = np.maximum(np.linalg.norm(vectors, axis=1), 1e-30)
    gram = (vectors @ vectors.T) / np.outer(lengths, lengths)
    starts = np.cumsum([0, *map(len, groups)])
    other, target, skip, term = np.array(list(product(*map(range, starts[:-1], starts[1:])))).T
    columns = np.stack([skip, term, other], 1)
    products = gram[columns, target[:, None]]
    inverse = np.linalg.pinv(gram[columns[:, :, None], columns[:, None]], 1e-14, hermitian=True)
    shares = (inverse @ products[..., None])[..., 0]
    errors = np.sqrt(np.maximum(1 - (shares * products).sum(1), 1e-14))
    # A column plays a part if leaving it out would add to the error.
    needed = np.abs(shares) / np.sqrt(np.maximum(inverse.diagonal(0, 1, 2), 1e-30))
    is_distinct = np.linalg.matrix_rank(gram[columns[:, :, None], columns[:, None]], 1e-12) == 2 + (other > 0)
    counts = is_distinct & (needed[:, :2] > errors[:, None] + 3e-7).all(1)
    if not counts.any():
        return None
    factors = shares[:, 1] * lengths[skip] / np.where(counts, shares[:, 0] * lengths[term], 1)
    slack = errors / np.maximum(needed[:, :2].min(1), 1e-30) + 1e-6
    least = errors[counts].min()
    # Fits that differ only by rounding are tied. Of those, the first that needs no factor is the likeliest.
    tied = np.flatnonzero(counts & (errors <= (1.5 if least <= seen.tolerance else 1) * least + 3e-7))
    best = min(tied, key=lambda fit: abs(factors[fit] - 1) > slack[fit])
    factor, is_exact = float(factors[best]), bool(errors[best] <= seen.tolerance)
    nearest = _nearest_constant(factor, seen)
    # Under dropout a fit is rough, and a dropped path makes what it keeps larger.
    is_rough = not is_exact or (seen.is_disturbed and factor > nearest)
    if abs(nearest - factor) <= (0.5 if is_rough else slack[best]) * abs(factor):
        factor = nearest
    return _Entry(
        int(skip[best] - starts[2]) % len(skips), [*gains, None][term[best] - starts[3]], factor, is_exact
    )


def _value_norm(seen: Evidence) -> NormForm | None:
    """Where W_V reads a latent, or the state of an earlier layer."""
    passages = [p for p in seen.before if may_be_norm(p.part)] if seen.is_latent else seen.lenders
    found = None if _same(seen.x, seen.state) else _source_of(seen.x, passages, seen)
    return None if found is None else found.form


def fit_frame(seen: Evidence) -> FrameForm:
    """Raises `NotApplicableError` where the sublayer is joined to the stream in a way that a `Frame` cannot hold."""
    value_norm = _value_norm(seen)
    own_x = None if seen.is_latent or value_norm is not None else seen.x
    states = [state for state in (own_x, seen.state) if state is not None]
    found, (post_norm, added) = _pre_norm(states, seen), _post_norm(seen)
    is_stream = any(_same(state, seen.block.given) for state in states)
    if not states or (found is None and is_stream and post_norm is None):
        return FrameForm(value_norm=value_norm)
    stream, state = (seen.block.given, states[-1]) if found is None else found[1:]
    skips = [skip for skip in (stream, state) if skip is not None and skip.shape == added.shape]
    entry = _entry(skips, added, seen) if skips else None
    form = FrameForm(None if found is None else found.form, value_norm, post_norm)
    if entry is None or not (entry.is_exact or seen.is_disturbed):
        return _unjoined(form, added, is_stream, seen)
    if found is None and not (is_stream or skips[entry.skip] is state):
        raise NotApplicableError(_NO_USUAL_NORM)
    # Where the skip connection carries the norm's result, that is the stream, and the norm is no pre-norm.
    if skips[entry.skip] is state:
        form = form._replace(pre_norm=None)
    if form.pre_norm is not None or post_norm is not None:
        form = form._replace(gain=entry.gain, factor=entry.factor)
    # A factor that the block does not hold may be a hook's, which can go.
    return form._replace(is_guess=seen.is_disturbed and form.factor not in (1, *seen.constants))


def _unjoined(form: FrameForm, added: States, is_stream: bool, seen: Evidence) -> FrameForm:
    """For a sublayer whose output was not seen to join a skip connection."""
    has_norms = any(is_norm(p.part) and p.part not in seen.outside for p in seen.before)
    if form.pre_norm is None and has_norms and not is_stream:
        raise NotApplicableError(_NO_USUAL_NORM)
    # With nothing after the output projection, any skip connection lies outside the block.
    if _same(seen.block.result, seen.output) or (form.pre_norm is None and form.post_norm is None):
        return form
    gain = next(iter(_gains(added, seen)), None)
    factor = seen.constants[0] if len(seen.constants) == 1 else 1.0
    written = factor * (added if gain is None else added * seen.parameters[gain])
    # A first token's stream may be so large that its sum with the output rounds the output away.
    stream = seen.block.result
    is_lost = stream is not None and np.median(_lengths(written) / _lengths(stream)) <= seen.tolerance
    if seen.is_disturbed or is_lost:
        return form._replace(gain=gain, factor=factor, is_guess=True)
    raise NotApplicableError("its output does not join the stream by a sum, after a norm or a multiplier")
