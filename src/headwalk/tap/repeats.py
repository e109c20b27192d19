"""Some models run the same attention module several times in one forward call, as ALBERT does.

Each run counts as a layer of its own, with the next free number. Nothing shows beforehand how many there will be, so
the runs are counted as they come, and a client that asked for all layers is offered each new one.
"""

from collections import Counter
from collections.abc import Hashable
from weakref import WeakSet

from torch import nn

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.tap.clients import Client, Editor
from headwalk.tap.forward import Forward
from headwalk.tap.sublayer import Sublayer

SEEN_TO_REPEAT: WeakSet[nn.Module] = WeakSet()


class RunCounter:
    """The `Tap` calls `start` as each run begins, and `comes_round_to` at the points that a run passes once."""

    def __init__(self, forward: Forward, clients: list[Client]) -> None:
        self._forward = forward
        self._clients = clients
        self._counts: Counter[nn.Module] = Counter()
        self._passed: dict[nn.Module, set[str]] = {}
        self._latest: dict[Hashable, Sublayer] = {}

    def latest_of(self, sublayer: Sublayer) -> Sublayer:
        return sublayer.in_run(max(0, self._counts[sublayer.module] - 1))

    def start(self, sublayer: Sublayer) -> Sublayer:
        module = sublayer.module
        latest = self._latest.get(sublayer.role)
        self._counts[module] += 1
        sublayer = self.latest_of(sublayer)
        self._passed[module] = set()
        self._latest[sublayer.role] = sublayer
        if latest is not None and (sublayer.run or (latest.run and self._follows(sublayer, latest))):
            self._forward.previous[sublayer.layer] = latest.layer
        if sublayer.run:
            SEEN_TO_REPEAT.add(module)
            for client in self._clients:
                if module in client.sublayers and sublayer.key not in client.sublayers:
                    client.offer(client.sublayers[module].in_run(sublayer.run))
        return sublayer

    @staticmethod
    def _follows(sublayer: Sublayer, latest: Sublayer) -> bool:
        """Otherwise a layer that nobody has hooked may have run between them."""
        return sublayer.previous == latest.first_run.layer

    def comes_round_to(self, sublayer: Sublayer, point: str) -> bool:
        """Whether a run begins here: the point has been passed, or the block's `forward` was called directly."""
        is_again = sublayer.module not in self._passed or point in self._passed[sublayer.module]
        passed = self._passed.setdefault(sublayer.module, set())
        passed.add(point)
        return is_again

    def require_all_ran(self, missed: list[int], stack: nn.Module) -> None:
        """`missed` are the layers that observers waited for in vain."""
        editors = [client for client in self._clients if isinstance(client, Editor)]
        passed_over = self._forward.passed_over
        for client in self._clients if missed else editors:
            for key, chosen in client.sublayers.items():
                count = self._counts[chosen.module]
                if chosen.stack is stack and 0 < count <= chosen.run and key not in client.optional_keys:
                    raise InputError(
                        f"Layer {chosen.layer} is out of range: it would be run {chosen.run + 1} of layer "
                        f"{chosen.first_run.layer}, which ran {'once' if count == 1 else f'{count} times'}."
                    )
        for editor in editors:
            ran = {s.name for s in editor.sublayers.values() if s.run < self._counts[s.module]}
            if ran and ran <= passed_over.keys():
                raise UnsupportedModelError(f"No layer could be edited: {min(ran)} {passed_over[min(ran)]}.")
        if missed and passed_over:
            name, reason = next(iter(passed_over.items()))
            raise UnsupportedModelError(f"Layers {missed} could not be measured: {name} {reason}.")
        if missed:
            raise UnsupportedModelError(
                f"The model ran, but the attention of layers {missed} did not: it was skipped, or it took a "
                "fused path that headwalk cannot see. Pass layers= to choose the ones that run."
            )
