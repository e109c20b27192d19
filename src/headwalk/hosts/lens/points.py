"""TransformerLens shows a layer's tensors at HookPoints. They are followed here by their path, not as modules, since
sae-lens swaps one for a module of its own, even while headwalk is attached.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from headwalk.tap import Hooks, Wiring
from headwalk.tap.introspection import is_a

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


def others_may_edit(hooks: Hooks, point: nn.Module) -> bool:
    """Whether anything but these hooks and TransformerLens's cache is on a HookPoint, or in its place."""
    has_editor = any(not getattr(hook, "_is_caching_hook", False) for hook in hooks.others_after(point))
    is_replaced = "forward" in vars(point) or not is_a(point, "transformer_lens", "HookPoint")
    return has_editor or len(point._forward_pre_hooks) > 1 or is_replaced
