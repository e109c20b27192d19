"""The way from each attention layer's output to the logits that passes through no later layer.

It is found by running a few tokens and fitting what each block and the head did to them, with no list of families.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.captures import Connection
from headwalk.captures.recorder import Recorder
from headwalk.data.batches import Batch
from headwalk.data.running import inference, run_batch
from headwalk.errors import NotApplicableError
from headwalk.hosts import Host
from headwalk.hosts.attachment import Attachment
from headwalk.hosts.finding.norms import is_norm, outer_norms, read_norm
from headwalk.tap import Hooks, Sublayer, hidden_state
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts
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
    value = value[0] if isinstance(value, tuple | list) and value else value
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    # OPT's blocks flatten the batch.
    fits = value.shape[:-1] in ((1, _TRIAL_TOKENS), (_TRIAL_TOKENS,))
    return value.reshape(_TRIAL_TOKENS, -1).clone() if fits else None


def trial_run(host: Host) -> tuple[dict[int, Connection], dict[nn.Module, Passed], Any]:
    """Each layer's record, each module's states in the order in which they ended, and the model's output."""
    if host.has_decoder or host.vocabulary_size is None:
        raise NotApplicableError(
            "it needs a transformers or TransformerLens model with one stack of layers and a head that gives logits"
        )
    recorder = Recorder(host.sublayers)
    passed: dict[nn.Module, Passed] = {}
    given: dict[nn.Module, Tensor | None] = {}

    def enter(module: nn.Module, args: tuple, kwargs: dict) -> None:
        given[module] = _tokens_of(hidden_state(args, kwargs))

    def leave(module: nn.Module, args: tuple, output: Any) -> None:
        passed[module] = Passed(given.get(module), _tokens_of(output))

    ids = (torch.arange(_TRIAL_TOKENS, device="cpu")[None] * 7 + 11) % host.vocabulary_size
    with isolated(), inference(host), no_autocast(host.device), Hooks() as hooks:
        for module in named_parts(host.sublayers[-1].stack):
            # HookPoints change nothing, and a hook on one would be taken for the user's.
            if type(module).__name__ != "HookPoint":
                hooks.before(module, partial(enter, module))
                hooks.after(module, partial(leave, module))
        with Attachment(host, recorder):
            output = run_batch(
                host, Batch({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, None), None
            )
    return recorder.connections, passed, output


class Fit(NamedTuple):
    # In the token that fits worst, relative to its size.
    error: float
    factor: float


def _fit(target: Tensor, terms: list[Tensor], size: Tensor) -> Fit:
    """The first term's factor in the sum that comes nearest the target. It is 1 if that does nearly as well."""
    wanted, *columns = ((part.cpu().double() / size.cpu()).flatten() for part in (target, *terms))
    basis = torch.stack(columns, 1)
    best, plain = (
        Fit(float((basis @ factors - wanted).view(len(target), -1).norm(dim=1).max()), float(factors[0]))
        for factors in (torch.linalg.lstsq(basis, wanted, driver="gelsd").solution, torch.ones_like(basis[0]))
    )
    return plain if plain.error <= 1.5 * best.error + 1e-7 else best


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    return (
        a is not None
        and b is not None
        and a.shape == b.shape
        and torch.equal(a.cpu().float(), b.cpu().float())
    )


def _entry(sublayer: Sublayer, connection: Connection, passed: dict[nn.Module, Passed]) -> Entry | str:
    """A block must give the stream that it took, plus its attention's output, plus that of one other part."""
    output, (stream, following) = connection._call.output, passed.get(sublayer.block, Passed(None, None))
    if output is None or stream is None or following is None or output[0].shape != following.shape:
        return f"layer {sublayer.layer}'s output could not be followed into the residual stream"
    parts = [module for module in list(named_parts(sublayer.block))[1:] if module in passed]

    after = [module for module in parts if is_norm(module) and _is_same(passed[module].given, output[0])]
    if (norm := read_norm(after[0], output) if after else None) is None and after:
        return f"the norm after layer {sublayer.layer} is neither a LayerNorm nor an RMSNorm"
    added, stream, following = (
        output[0] if norm is None else norm.whole(output[0]),
        stream.cpu().double(),
        following.cpu().double(),
    )
    others = [
        [result] for m in parts if (result := passed[m].result) is not None and result.shape == stream.shape
    ]
    size = (following.norm(dim=1) + stream.norm(dim=1))[:, None]
    # A part that gives the sum of both branches would fit too, with nothing left for the attention.
    fits = [
        fit
        for rest in ([], *others)
        if abs((fit := _fit(following - stream, [added, *rest], size)).factor) > 0.02
    ]
    if fits and min(fits).error <= tolerance(output):
        return Entry(
            norm,
            1.0
            if any(fit.factor == 1 and fit.error <= 1.5 * min(fits).error + 1e-7 for fit in fits)
            else min(fits).factor,
        )
    return (
        f"layer {sublayer.layer}'s block does not just add to the residual stream: a norm, a scale or a hook acts "
        "on it"
    )


@torch.no_grad()
def direct_path(host: Host) -> DirectPath:
    connections, passed, output = trial_run(host)
    logits, (_, W_U, b_U) = _tokens_of(getattr(output, "logits", output)), host.embeddings()
    finals = list(filter(outer_norms(host.sublayers[-1]).__contains__, passed))[-1:]
    stream = passed[finals[0]].given if finals else None
    order = [module for module in passed if module in finals or module is host.sublayers[-1].block]
    if logits is None or stream is None or order[-1] is not finals[0] or len(W_U) != stream.shape[1]:
        raise NotApplicableError("the model does not end in a final norm and an unembedding")
    if (final_norm := read_norm(finals[0], stream)) is None:
        raise NotApplicableError("the model's final norm is neither a LayerNorm nor an RMSNorm")
    cap, some = host.logit_cap(), slice(0, _CHECKED_LOGITS)
    normed, real = final_norm.whole(stream).to(W_U.device), at_least_fp32(logits[:, some])
    plain, size = normed @ W_U[:, some].to(normed) + b_U[some], real.norm(dim=1, keepdim=True)
    fit = _fit(real, [plain if cap is None else (plain / cap).tanh() * cap], size)
    if fit.error > 2 * tolerance(logits, stream) or (cap is not None and fit.factor != 1):
        raise NotApplicableError("the model's logits are not its final norm's result times W_U")
    entries = {
        sublayer.layer: _entry(sublayer, connections[sublayer.layer], passed) for sublayer in host.sublayers
    }
    # What a layer adds must also come through every later block.
    blocked: str | None = None
    for layer in reversed(entries):
        blocked = entry if isinstance(entry := entries[layer], str) else blocked
        entries[layer] = blocked or entry
    return DirectPath(entries, final_norm, W_U.detach(), fit.factor, cap)
