"""TransformerLens shows a layer's tensors at HookPoints, where the user's own hooks may also be.

They are followed here by their path, not as modules, since sae-lens swaps one for a module of its own, even while
headwalk is attached. Edits go in ahead of the user's hooks, which for q and k takes `QueryKeyHooks`.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from headwalk.engine.rewrites import rescored
from headwalk.errors import UnsupportedModelError
from headwalk.tap import Draft, Wiring, shadow
from headwalk.tap.attaching import is_own
from headwalk.tap.introspection import is_a
from headwalk.transport.ov import per_head

# For each path, what adds its hooks to the module that stands there.
Points = Mapping[str, Callable[[nn.Module], None]]


def part_of(module: Any, path: str) -> Any:
    """A registered submodule or None, without falling through to the wrapped module's attributes."""
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def hook_points(wiring: Wiring, parent: nn.Module, points: Points) -> None:
    """Hook what stands at each path now, and move the hooks whenever `parent` starts with something else there."""
    hooked: dict[str, nn.Module | None] = {}

    def catch_up(*called: object) -> None:
        for path, add_hooks in points.items():
            if (point := part_of(parent, path)) is not (old := hooked.get(path)):
                hooked[path] = point
                if old is not None:
                    wiring.hooks.release(old)
                if point is not None:
                    add_hooks(point)

    catch_up()
    wiring.hooks.before(parent, catch_up)


def keeping(wiring: Wiring, name: str) -> Callable[[nn.Module], None]:
    """Notes a HookPoint's final value as the draft's `name`. The last one to fire wins."""
    return lambda point: wiring.after(point, lambda draft, args, output: setattr(draft, name, output))


def others_may_edit(point: nn.Module) -> bool:
    """Whether anything but headwalk's hooks and TransformerLens's cache is on a HookPoint, or in its place."""
    hooks = point._forward_hooks.values()
    only_reads = all(is_own(hook) or getattr(hook, "_is_caching_hook", False) for hook in hooks)
    is_replaced = "forward" in vars(point) or not is_a(point, "transformer_lens", "HookPoint")
    return not only_reads or len(point._forward_pre_hooks) > 1 or is_replaced


def _by_head(tensor: Tensor, like: Tensor) -> Tensor:
    """A HookPoint's tensor, or a table of its shape, as `[batch, head, pos, d]`."""
    if tensor.ndim == 3:
        return tensor.unflatten(-1, (like.shape[1], -1)).transpose(1, 2)
    # With as many tokens as heads, only the values can tell.
    heads = like.shape[1]
    is_as_given = tensor.shape[1] == heads and (
        tensor.shape[2] != heads or torch.equal(tensor.to(like), like)
    )
    return tensor if is_as_given else tensor.transpose(1, 2)


class QueryKeyHooks:
    """For one call of a layer whose q or k is patched. It is made as the attention module begins.

    A patch needs the layer's whole record, which opens only at the scores. So the last HookPoint that q or k passes is
    held back until then, and fired on the patched tensor. Any other comes before the patch, which must not undo it.
    """

    def __init__(
        self, draft: Draft, module: nn.Module, paths: Mapping[str, Sequence[str]], has_cache: bool
    ) -> None:
        """`paths` are those of the HookPoints that q and k may pass, in order."""
        self._draft = draft
        self._thread = threading.get_ident()
        self._shadows = ExitStack()
        self._held: dict[str, tuple[Callable[[Tensor], Tensor], Tensor]] = {}
        self._changed: dict[str, list[tuple[str, Bool[Tensor, "..."]]]] = {"q": [], "k": []}
        draft.forward.undo.enter_context(self._shadows)
        for site in filter(draft.edits_at, paths):
            points = {path: point for path in paths[site] if (point := part_of(module, path)) is not None}
            for path, point in points.items():
                # The cache takes k at once, as the hooks leave it.
                holds = path == list(points)[-1] and not (site == "k" and has_cache)
                # sae-lens puts a module of its own in a HookPoint's place.
                if getattr(point, "fwd_hooks", True):
                    around = partial(self._passing, site, path, holds)
                    self._shadows.enter_context(shadow(point, "_call_impl", around))

    def _passing(self, site: str, path: str, holds: bool, fire: Callable[..., Any], tensor: Tensor) -> Tensor:
        if threading.get_ident() != self._thread:
            return fire(tensor)
        if holds:
            self._held[site] = fire, tensor
            setattr(self._draft, site, tensor)
            return tensor
        before = tensor.detach().clone()
        result = fire(tensor)
        self._changed[site].append((path, result != before))
        return result

    def edit(self) -> None:
        """Patch the open record's q and k, and then run the hooks that were held back."""
        self._shadows.close()
        for site in ("q", "k"):
            before = self._draft.call.attention
            after = self._draft.edit(site).attention
            old, new = getattr(before, site), getattr(after, site)
            if old is None:
                continue
            by_group = new[:, :: new.shape[1] // old.shape[1]]
            new = by_group if torch.equal(per_head(by_group, new.shape[1], 1), new) else new
            # A patch of k for only some rows, or for some heads of a KV group, is no tensor that a hook could take.
            is_one_tensor = new.shape == old.shape and after.score_rewrites == before.score_rewrites
            if site in self._held:
                hooked = self._fired(site, old, new if is_one_tensor else old)
                if is_one_tensor:
                    self._draft.call = replace(self._draft.call, attention=rescored(after, **{site: hooked}))
                else:
                    self._changed[site].append(("the last HookPoint", hooked != old))
            if after is not before:
                self._require_untouched(site, old, (new != old).any(-1) if is_one_tensor else None)

    def _fired(self, site: str, unpatched: Tensor, patched: Tensor) -> Tensor:
        fire, given = self._held.pop(site)
        if not torch.equal(_by_head(given, unpatched).to(unpatched), unpatched):
            raise UnsupportedModelError(
                f"Layer {self._draft.layer} changes {site} after its last HookPoint, so a hook there cannot follow "
                f"a patch of {site}. Remove that hook, or patch site='pattern'."
            )
        is_by_head = _by_head(given, unpatched) is given
        laid_out = patched if is_by_head else patched.transpose(1, 2).reshape(given.shape)
        result = fire(laid_out.to(given).clone()).to(patched)
        return result if is_by_head else result.reshape(patched.transpose(1, 2).shape).transpose(1, 2)

    def _require_untouched(
        self, site: str, like: Tensor, patched: Bool[Tensor, "batch head pos"] | None
    ) -> None:
        for path, changed in self._changed[site]:
            if patched is not None:
                changed = _by_head(changed, like).any(-1)
                changed = changed & patched[:, :, -changed.shape[2] :]
            self._draft.refuse_if(
                changed,
                f"A hook on {path} changed layer {self._draft.layer}'s {site} before the patch, which would undo "
                f"that. The patch takes {site} as the softmax sees it, so on a rotary model hook hook_rot_{site} "
                "instead. For k, also pass use_cache=False, and patch every row of a whole KV group.",
            )
