"""The way from each attention layer's output to the logits that passes through no later layer.

It is found by running a few tokens and fitting what each block and the head did to them, with no list of families.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.data.batches import Batch
from headwalk.data.running import inference, run_batch
from headwalk.errors import NotApplicableError
from headwalk.hosts import Host
from headwalk.hosts.arguments import hidden_state
from headwalk.hosts.attachment import Attachment
from headwalk.hosts.finding.norms import is_norm, outer_norms, read_norm
from headwalk.record import AttentionCall
from headwalk.tap import Forward, ForwardStopped, Hooks, Observer, Sublayer
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts, parameter_names
from headwalk.tap.threads import isolated
from headwalk.transport.frames import Norm
from headwalk.transport.precision import at_least_fp32, no_autocast

_TRIAL_TOKENS = 6
_CHECKED_LOGITS = 512


class Passed(NamedTuple):
    """What a module took and gave, where those are one vector for each token."""

    given: Tensor | None
    result: Tensor | None


class Entry(NamedTuple):
    """How a sublayer's output enters the stream: through any norm, and then times a factor."""

    norm: Norm | None
    factor: float


@dataclass(frozen=True, eq=False)
class DirectPath:
    # A text is the reason why a layer has no direct path.
    entries: dict[int, Entry | str]
    final_norm: Norm
    W_U: Float[Tensor, "d vocabulary"]
    factor: float
    soft_cap: float | None


def _tokens_of(value: Any) -> Tensor | None:
    if isinstance(value, tuple | list) and value:
        value = value[0]
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    # OPT's blocks flatten the batch.
    fits = value.shape[:-1] in ((1, _TRIAL_TOKENS), (_TRIAL_TOKENS,))
    return value.reshape(_TRIAL_TOKENS, -1).clone() if fits else None


class _Reader(Observer):
    """Keeps only what `read` makes of each layer's record, since all layers' weights may not fit in one process."""

    def __init__(self, sublayers: list[Sublayer], read: Callable[[int, AttentionCall], Any]) -> None:
        super().__init__(sublayers)
        self._read = read
        self.found: dict[int, Any] = {}

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        self.found[sublayer.layer] = self._read(sublayer.layer, call)

    def complete(self, forward: Forward) -> None:
        pass


def trial_run(
    host: Host, read: Callable[[int, AttentionCall], Any]
) -> tuple[dict[int, Any], dict[nn.Module, Passed], Any]:
    """What `read` makes of each layer, each module's states in the order in which they ended, and the output."""
    if host.has_decoder or host.vocabulary_size is None:
        raise NotApplicableError(
            "it needs a transformers or TransformerLens model with one stack of layers and a head that gives logits"
        )
    stack = host.sublayers[-1].stack
    # A model of images or sound may have a vocabulary too, of the tokens that it predicts.
    main_input = getattr(stack, "main_input_name", "input_ids")
    if "input_ids" not in (main_input, *parameter_names(stack)):
        raise NotApplicableError(f"it needs a model that runs on token ids, and this one reads {main_input}")
    reader = _Reader(host.sublayers, read)
    # HookPoints change nothing, and a hook on one would be taken for the user's.
    modules = [module for module in named_parts(stack) if type(module).__name__ != "HookPoint"]
    passed, output = run_trial_tokens(host, modules, reader)
    return reader.found, passed, output


def run_trial_tokens(
    host: Host, modules: Iterable[nn.Module], observer: Observer | None = None, first_token: int = 11
) -> tuple[dict[nn.Module, Passed], Any]:
    passed: dict[nn.Module, Passed] = {}
    given: dict[nn.Module, Tensor | None] = {}

    def enter(module: nn.Module, args: tuple, kwargs: dict) -> None:
        given[module] = _tokens_of(hidden_state(args, kwargs))

    def leave(module: nn.Module, args: tuple, output: Any) -> None:
        passed[module] = Passed(given.get(module), _tokens_of(output))

    assert host.vocabulary_size is not None
    ids = (torch.arange(_TRIAL_TOKENS, device="cpu")[None] * 7 + first_token) % host.vocabulary_size
    batch = Batch({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, None)
    with isolated(), inference(host), no_autocast(host.device), Hooks() as hooks:
        for module in modules:
            hooks.before(module, partial(enter, module))
            hooks.after(module, partial(leave, module))
        with nullcontext() if observer is None else Attachment(host, observer), suppress(ForwardStopped):
            return passed, run_batch(host, batch, None)
    return passed, None


class Fit(NamedTuple):
    # In the token that fits worst, relative to its size.
    error: float
    factor: float

    def is_nearly_as_good_as(self, other: "Fit") -> bool:
        return self.error <= 1.5 * other.error + 1e-7


def _fit(target: Tensor, terms: list[Tensor], size: Tensor) -> Fit:
    """The first term's factor in the sum that comes nearest the target. It is 1 if that does nearly as well."""
    wanted, *columns = ((part.cpu().double() / size.cpu()).flatten() for part in (target, *terms))
    basis = torch.stack(columns, 1)

    def fit_with(factors: Tensor) -> Fit:
        errors = (basis @ factors - wanted).view(len(target), -1).norm(dim=1)
        return Fit(float(errors.max()), float(factors[0]))

    best = fit_with(torch.linalg.lstsq(basis, wanted, driver="gelsd").solution)
    plain = fit_with(torch.ones_like(basis[0]))
    return plain if plain.is_nearly_as_good_as(best) else best


def _is_same(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and torch.equal(a.cpu().float(), b.cpu().float())


def joined_by(sublayer: Sublayer, output: Tensor | None, passed: dict[nn.Module, Passed]) -> Entry | str:
    """A block must give the stream that it took, plus its attention's output, plus that of one other part."""
    stream, following = passed.get(sublayer.block, Passed(None, None))
    if output is None or stream is None or following is None or output[0].shape != following.shape:
        return f"layer {sublayer.layer}'s output could not be followed into the residual stream"
    parts = [module for module in list(named_parts(sublayer.block))[1:] if module in passed]

    norm, added = None, output[0]
    norms_after = [module for module in parts if is_norm(module) and _is_same(passed[module].given, added)]
    if norms_after:
        norm = read_norm(norms_after[0], output)
        if norm is None:
            return f"the norm after layer {sublayer.layer} is neither a LayerNorm nor an RMSNorm"
        added = norm.whole(added)

    stream, following = stream.cpu().double(), following.cpu().double()
    size = (following.norm(dim=1) + stream.norm(dim=1))[:, None]
    results = [passed[module].result for module in parts]
    sums = [[added, other] for other in results if other is not None and other.shape == stream.shape]
    fits = [_fit(following - stream, terms, size) for terms in ([added], *sums)]
    # A part that gives the sum of both branches would fit too, with nothing left for the attention.
    fits = [fit for fit in fits if abs(fit.factor) > 0.02]
    best = min(fits, default=None)
    if best is not None and best.error <= tolerance(output):
        is_plain = any(fit.factor == 1 and fit.is_nearly_as_good_as(best) for fit in fits)
        return Entry(norm, 1.0 if is_plain else best.factor)
    return (
        f"layer {sublayer.layer}'s block does not just add to the residual stream: a norm, a scale or a hook acts "
        "on it"
    )


def final_norm_of(host: Host, passed: dict[nn.Module, Passed]) -> nn.Module | None:
    """The last of the norms outside the blocks to run, if it ran after the last block."""
    last = host.sublayers[-1]
    norms = outer_norms(last)
    in_order = [module for module in passed if module in norms or module is last.block]
    return in_order[-1] if in_order and in_order[-1] in norms else None


@torch.no_grad()
def direct_path(host: Host) -> DirectPath:
    written, passed, output = trial_run(
        host, lambda _, call: None if call.output is None else call.output.clone()
    )
    logits = _tokens_of(getattr(output, "logits", output))
    _, W_U, b_U = host.embeddings()
    module = final_norm_of(host, passed)
    stream = None if module is None else passed[module].given
    if logits is None or module is None or stream is None or len(W_U) != stream.shape[1]:
        raise NotApplicableError("the model does not end in a final norm and an unembedding")
    final_norm = read_norm(module, stream)
    if final_norm is None:
        raise NotApplicableError("the model's final norm is neither a LayerNorm nor an RMSNorm")

    normed = final_norm.whole(stream).to(W_U.device)
    expected = normed @ W_U[:, :_CHECKED_LOGITS].to(normed) + b_U[:_CHECKED_LOGITS]
    cap = host.logit_cap()
    if cap is not None:
        expected = (expected / cap).tanh() * cap
    real = at_least_fp32(logits[:, :_CHECKED_LOGITS])
    fit = _fit(real, [expected], real.norm(dim=1, keepdim=True))
    if fit.error > 2 * tolerance(logits, stream) or (cap is not None and fit.factor != 1):
        raise NotApplicableError("the model's logits are not its final norm's result times W_U")

    # What a layer adds must also come through every later block. An optional layer may not have run.
    entries: dict[int, Entry | str] = {}
    obstacle = None
    for sublayer in reversed(host.sublayers):
        if sublayer.layer in written:
            entry = joined_by(sublayer, written[sublayer.layer], passed)
            if isinstance(entry, str):
                obstacle = entry
            entries[sublayer.layer] = obstacle or entry
    return DirectPath(entries, final_norm, W_U.detach(), fit.factor, cap)
