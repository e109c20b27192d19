"""Finds a model's senders and receivers, from a run of a few tokens, and refuses a stream that is no sum of them.

Whatever a block adds to the stream beside its attention's output counts as its MLP's. That MLP's **entries** are the
modules by which the stream goes into it, which is usually one norm.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from headwalk.captures.direct_path import Passed, final_norm_of, joined_by, run_trial_tokens, trial_run
from headwalk.captures.stream.names import LayerShape, PathNames
from headwalk.captures.stream.readers import Readers, find_readers
from headwalk.errors import NotApplicableError
from headwalk.hosts import Host
from headwalk.hosts.arguments import hidden_state, with_every_use
from headwalk.record import AttentionCall
from headwalk.tap import ForwardStopped, Sublayer
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts
from headwalk.tap.stand_ins import standing_in
from headwalk.transport.frames import Norm
from headwalk.transport.precision import at_least_fp32, no_autocast


class Mlp(NamedTuple):
    entries: list[nn.Module]
    # Whether it reads the stream as it entered the block; and if so, whether by way of the attention's own norm.
    is_parallel: bool = False
    shares_norm: bool = False


@dataclass(frozen=True, eq=False)
class StreamLayer:
    """One block. Its attention adds `factor * post_norm(z W_O + b_O)` to the stream."""

    layer: int
    readers: Readers
    W_O: Float[Tensor, "head d_head d"]
    b_O: Float[Tensor, "d"]
    post_norm: Norm | None
    factor: float
    mlp: Mlp | None

    def _projected(self, z: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token d"]:
        z = at_least_fp32(z).to(self.W_O.device)
        return z.flatten(1) @ self.W_O.flatten(0, 1).to(z) + self.b_O.to(z)

    def written(self, z: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token d"]:
        """What the attention adds to the stream."""
        output = self._projected(z)
        return self.factor * (output if self.post_norm is None else self.post_norm.whole(output))

    def head_outputs(
        self, z: Float[Tensor, "token head d_head"], heads: Int[Tensor, "chosen"] | slice = slice(None)
    ) -> Float[Tensor, "token chosen d"]:
        """Each head's part of `written`, with any norm held at its real scale. What is left over is the biases'."""
        own = at_least_fp32(z[:, heads])
        parts = torch.einsum("the,hed->thd", own * self.factor, self.W_O[heads].to(own))
        return parts if self.post_norm is None else self.post_norm.held(parts, self._projected(z)[:, None])

    def head_changes(
        self, z: Tensor, source_z: Tensor, heads: Int[Tensor, "chosen"] | slice = slice(None)
    ) -> Float[Tensor, "token chosen d"]:
        """Each head's output in the source less its own. They sum to the change in `written`."""
        if self.post_norm is None:
            return self.head_outputs(at_least_fp32(source_z) - at_least_fp32(z), heads)
        # The norm's scale differs between the runs, and so does what it makes of b_O. The heads share that alike.
        share = self.factor * at_least_fp32(self.b_O) / len(self.W_O)
        source, own = (
            self.head_outputs(each, heads) + self.post_norm.held(share, self._projected(each)[:, None])
            for each in (source_z, z)
        )
        return source - own


@dataclass(frozen=True, eq=False)
class Stream:
    """`layers` are by place, which is a layer's index among the model's attention layers."""

    layers: list[StreamLayer]
    # The module by which the logits read the stream.
    final_norm: nn.Module
    names: PathNames

    def place_of(self, layer: int) -> int:
        return next(place for place, own in enumerate(self.layers) if own.layer == layer)


_FOUND: WeakKeyDictionary[Host, Stream] = WeakKeyDictionary()


def stream_of(host: Host) -> Stream:
    """It is found once for each host, and holds views of the model's weights."""
    if host not in _FOUND:
        try:
            # The logits are not needed, and would take a third of the time.
            stopping = {} if (head := host.head()) is None else {head: _stop}
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                no_autocast(host.device),
                standing_in(stopping),
            ):
                _FOUND[host] = _find(host)
        except NotApplicableError as reason:
            raise NotApplicableError(
                f"The stream of {host.name} cannot be split into senders and receivers: {reason}."
            ) from None
    return _FOUND[host]


def _stop(*args: Any, **kwargs: Any) -> None:
    raise ForwardStopped


def _find(host: Host) -> Stream:
    if host.sharding is not None:
        raise NotApplicableError("several processes hold its weights")
    calls, passed, _ = trial_run(host, lambda _, call: call)
    sublayers = [sublayer for sublayer in host.sublayers if sublayer.layer in calls]
    if len({sublayer.block for sublayer in sublayers}) < len(calls):
        raise NotApplicableError("one of its blocks attends more than once")
    layers = [_layer(sublayer, calls[sublayer.layer], passed) for sublayer in sublayers]
    final_norm = final_norm_of(host, passed)
    if final_norm is None:
        raise NotApplicableError("it does not end in a final norm")
    for earlier, later in pairwise([*(sublayer.block for sublayer in sublayers), final_norm]):
        if not _is_same(passed[earlier].result, passed[later].given):
            raise NotApplicableError(
                "it is not a sum of its heads and MLPs, since something else changes it between the blocks"
            )
    _require_all_readers_found(host, sublayers, layers, passed)
    shapes = [
        LayerShape(own.layer, len(own.W_O), own.mlp is not None, own.mlp is not None and own.mlp.is_parallel)
        for own in layers
    ]
    return Stream(layers, final_norm, PathNames(shapes))


def _is_same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first, second.to(first))


def _is_near(found: Tensor | None, wanted: Tensor, like: Tensor) -> bool:
    """Within the rounding of a stream such as `like`."""
    if found is None or found.shape != wanted.shape:
        return False
    gaps = (found.to(wanted) - wanted).norm(dim=1)
    sizes = wanted.norm(dim=1) + like.to(wanted).norm(dim=1)
    return bool((gaps <= tolerance(like) * sizes).all())


def _layer(sublayer: Sublayer, call: AttentionCall, passed: dict[nn.Module, Passed]) -> StreamLayer:
    entry = joined_by(sublayer, call.output, passed)
    if isinstance(entry, str):
        raise NotApplicableError(f"it is not a sum of its heads and MLPs, since {entry}")
    stream = passed[sublayer.block].given
    assert stream is not None and call.output is not None
    stream = stream.to(call.v.device)
    try:
        readers = find_readers(sublayer, stream[None], call)
    except NotApplicableError as reason:
        raise NotApplicableError(f"in layer {sublayer.layer}, {reason}") from None
    output = at_least_fp32(call.output[0])
    middle = stream + entry.factor * (output if entry.norm is None else entry.norm.whole(output))
    weights = call.unscaled_weights()
    mlp = _mlp(sublayer, middle, passed)
    return StreamLayer(sublayer.layer, readers, weights.W_O, weights.b_O, entry.norm, entry.factor, mlp)


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    modules = list(modules)
    inner = {part for module in modules for part in list(named_parts(module))[1:]}
    return [module for module in modules if module not in inner]


def _beside_attention(sublayer: Sublayer, passed: dict[nn.Module, Passed]) -> list[nn.Module]:
    """The block's parts that ran, in the order in which they ended, but for those in or round its attention."""
    inside, attention = named_parts(sublayer.block), named_parts(sublayer.module)
    parts = (part for part in passed if part in inside and part not in attention)
    return [part for part in parts if sublayer.module not in named_parts(part)]


def _attention_entry(sublayer: Sublayer, passed: dict[nn.Module, Passed]) -> nn.Module:
    """The norm that makes the attention's input from the stream, or else the attention module itself."""
    stream, x = passed[sublayer.block].given, passed[sublayer.module].given
    parts = _beside_attention(sublayer, passed)
    norms = [
        part for part in parts if _is_same(passed[part].given, stream) and _is_same(passed[part].result, x)
    ]
    return next(iter(_outermost(norms)), sublayer.module)


def _mlp(sublayer: Sublayer, middle: Float[Tensor, "token d"], passed: dict[nn.Module, Passed]) -> Mlp | None:
    stream, following = passed[sublayer.block]
    assert stream is not None
    of_attention = named_parts(_attention_entry(sublayer, passed))
    parts = [part for part in _beside_attention(sublayer, passed) if part not in of_attention]

    def given(is_wanted: Callable[[Tensor | None], bool]) -> list[nn.Module]:
        return _outermost(part for part in parts if is_wanted(passed[part].given))

    if entries := given(partial(_is_same, stream)):
        return Mlp(entries, is_parallel=True)
    if entries := given(lambda state: _is_near(state, middle, stream)):
        return Mlp(entries)
    if entries := given(partial(_is_same, passed[sublayer.module].given)):
        return Mlp(entries, is_parallel=True, shares_norm=True)
    if _is_near(following, middle, stream):
        return None
    raise NotApplicableError(f"no module was seen to take the stream into the MLP of layer {sublayer.layer}")


def given_instead(state: Tensor, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A stand-in that runs a module on this state, in the shape and dtype of the one that it was given."""
    own = hidden_state(args, kwargs)
    assert own is not None
    args, kwargs = with_every_use(args, kwargs, own, state.reshape(own.shape).to(own))
    return call(*args, **kwargs)


def _require_all_readers_found(
    host: Host, sublayers: list[Sublayer], layers: list[StreamLayer], passed: dict[nn.Module, Passed]
) -> None:
    """Run other tokens, but give every receiver what it had. Each block must then add just what it added before."""
    stand_ins = {}
    for sublayer, layer in zip(sublayers, layers, strict=True):
        for entry in (_attention_entry(sublayer, passed), *(layer.mlp.entries if layer.mlp else ())):
            given = passed[entry].given
            assert given is not None
            stand_ins[entry] = partial(given_instead, given)
    with standing_in(stand_ins):
        again = run_trial_tokens(host, [sublayer.block for sublayer in sublayers], first_token=3)[0]
    for sublayer in sublayers:
        (stream, following), (other, other_following) = passed[sublayer.block], again[sublayer.block]
        assert stream is not None and following is not None and other is not None
        wanted = at_least_fp32(following) - at_least_fp32(stream) + at_least_fp32(other)
        if not _is_near(other_following, wanted, stream):
            raise NotApplicableError(
                f"layer {sublayer.layer}'s block reads more than the stream, or reads it in more ways than by its "
                "heads and its MLP"
            )
