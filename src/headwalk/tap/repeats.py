"""A forward call while it runs. It makes a `Draft` for each layer that a client cares about.

Some models run the same attention module several times in one forward call, as ALBERT does. Each run counts as a layer
of its own, with the next free number. Nothing shows beforehand how many there will be, so the runs are counted as they
come, and a client that asked for all layers is offered each new one.
"""

from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from weakref import WeakSet

from torch import nn

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.tap.clients import Client, Editor, ForwardStopped
from headwalk.tap.draft import Draft
from headwalk.tap.entry import Needs
from headwalk.tap.queue import Queue
from headwalk.tap.steps import Step
from headwalk.tap.sublayer import Sublayer

SEEN_TO_REPEAT: WeakSet[nn.Module] = WeakSet()


class Running:
    def __init__(self, queue: Queue, clients: list[Client], editors: list[Editor]) -> None:
        self.forward = queue.forward
        self.queue = queue
        self.clients = clients
        self.editors = editors
        self.patches = ExitStack()
        # For each module, the points that its latest run has passed.
        self.passed: dict[nn.Module, set[str]] = {}
        self._counts: Counter[nn.Module] = Counter()
        # By role.
        self._latest: dict[Hashable, Sublayer] = {}

    def latest_of(self, sublayer: Sublayer) -> Sublayer:
        return sublayer.in_run(max(0, self._counts[sublayer.module] - 1))

    def start(self, sublayer: Sublayer) -> Draft | None:
        """The module begins a run."""
        module = sublayer.module
        latest = self._latest.get(sublayer.role)
        self._counts[module] += 1
        self.passed[module] = set()
        sublayer = self._latest[sublayer.role] = self.latest_of(sublayer)
        # Before a first run, a layer that nobody has hooked may have run since the latest.
        if latest and (sublayer.run or (latest.run and sublayer.previous == latest.first_run.layer)):
            self.forward.previous[sublayer.layer] = latest.layer
        if sublayer.run:
            SEEN_TO_REPEAT.add(module)
            for client in self.clients:
                if module in client.sublayers and sublayer.key not in client.sublayers:
                    client.offer(client.sublayers[module].in_run(sublayer.run))
        needs = self.queue.needs_at(sublayer.key)
        draft = self.new_draft(sublayer, needs or Needs())
        if needs is None:
            return draft if draft.edits else None
        draft.queue = self.queue
        if isinstance(self.queue, Step):
            draft.become_step()
        return draft

    def new_draft(self, sublayer: Sublayer, needs: Needs) -> Draft:
        key = sublayer.key
        edits = []
        for editor in self.editors:
            if key in editor.sublayers:
                edits += editor.edits(self.forward, editor.sublayers[key])
        draft = sublayer.draft_type(self.forward, sublayer.module, sublayer.layer, key, needs, edits=edits)
        draft.is_optional = all(key in c.optional_keys for c in self.clients if key in c.sublayers)
        return draft

    def end(self) -> None:
        """Refuse a call in which a chosen layer did not run."""
        missed = self.queue.end()
        passed_over = self.forward.passed_over
        for client in self.clients if missed else self.editors:
            for key, chosen in client.sublayers.items():
                count = self._counts[chosen.module]
                if 0 < count <= chosen.run and key not in client.optional_keys:
                    raise InputError(
                        f"Layer {chosen.layer} is out of range: it would be run {chosen.run + 1} of layer "
                        f"{chosen.first_run.layer}, which ran {'once' if count == 1 else f'{count} times'}."
                    )
        for editor in self.editors:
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
        if self.queue.stops_at_end:
            raise ForwardStopped
