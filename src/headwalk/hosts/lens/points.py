"""HookPoints by their path, since sae-lens swaps one for a module of its own, even inside a block."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from headwalk.tap import Wiring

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
    """Notes a HookPoint's final value as the builder's `name`. The last one to fire wins."""
    return lambda point: wiring.after(point, lambda builder, args, output: setattr(builder, name, output))
