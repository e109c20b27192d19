"""`attach`: edits and statistics that stay on a model until they are removed, as a notebook needs.

A `Handle` puts on the same two clients that `intervene` and `watch` do, but for every thread and with no block to end
them. The model's hooks hold the clients, and each client holds its handle, so a handle that the user has dropped can
still be found and removed.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, SupportsIndex

from headwalk._typing import Indices, checked
from headwalk.api.intervene import flat_edits
from headwalk.api.watch import Probe, Stats, reusable
from headwalk.edits import Edit, fitted
from headwalk.edits.applier import Applier, require_effect, require_same_meaning
from headwalk.errors import InputError, warn
from headwalk.hosts import Host, find_host
from headwalk.record import whole_numbers
from headwalk.results import Report
from headwalk.select import found_late
from headwalk.signals import uninterrupted
from headwalk.tap import Client

_ONLY_EDITS = "This handle only edits. To measure too, give hw.attach stats=, such as hw.Sinks()."


class Handle:
    """What `attach` returns. The model keeps it alive, and `attached` finds it again."""

    def __init__(self, host: Host, edits: list[Edit], new_probe: Callable[[], Probe] | None) -> None:
        self._host = host
        self._new_probe = new_probe
        self._editing = ExitStack()
        self._watching = ExitStack()
        self._applier = Applier(host, fitted(host, edits))
        self._probe: Probe | None = None
        self._is_on = True
        try:
            if self._applier.plans:
                self._keep(self._editing, self._applier)
            if new_probe is not None:
                self.reset()
        except BaseException:
            self._take_off()
            raise

    def _keep(self, stack: ExitStack, client: Client) -> None:
        client.scope = None
        client.owner = self
        uninterrupted(lambda: stack.enter_context(self._host.attached(client)))

    def report(self) -> Report:
        """The statistics of every call since `attach` or `reset`. It works after `remove` too."""
        with self._applier.named_in_errors() if self._is_on else nullcontext():
            require_effect(self._applier.plans.values(), self._applier.facts())
        if self._probe is None:
            raise InputError(_ONLY_EDITS)
        if not self._probe._has_run:
            raise InputError(
                "The model has not run since hw.attach or reset(), so there is nothing to report."
            )
        return self._probe.report()

    def reset(self) -> None:
        """Forget what has been measured."""
        if self._new_probe is None:
            raise InputError(_ONLY_EDITS)
        uninterrupted(self._watching.close)
        self._probe = self._new_probe()
        if self._is_on:
            self._keep(self._watching, self._probe._client_for_attach())

    def _take_off(self) -> None:
        self._is_on = False
        self._editing.push(self._watching)
        uninterrupted(self._editing.close)
        if self._probe is not None:
            self._probe._close()

    def remove(self) -> None:
        """Take it off the model, and then raise if an edit has run but found nothing to change. Twice is harmless."""
        was_on = self._is_on
        self._take_off()
        if was_on:
            facts = self._applier.facts()
            require_effect(self._applier.plans.values(), facts)
            for message in found_late(facts):
                warn(message)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self.remove()
        else:
            self._take_off()

    def __repr__(self) -> str:
        parts = list(self._applier.describe())
        if self._probe is not None:
            parts += map(repr, self._probe._stats)
        return f"<Handle {'on' if self._is_on else 'removed from'} {self._host.name}: {', '.join(parts)}>"


def _handles(host: Host) -> list[Handle]:
    return list(dict.fromkeys(c.owner for c in host.clients() if isinstance(c.owner, Handle)))


def _refuse_repeats(host: Host, edits: list[Edit]) -> None:
    # By name and not by value: a cell that is run again may define the class anew, or change a setting.
    kinds = {type(edit).__name__ for edit in edits}
    for earlier in (edit for handle in _handles(host) for edit in handle._applier.plans.values()):
        if type(earlier).__name__ in kinds:
            raise InputError(
                f"{earlier._description()} is on this model already, so the old and the new edit would both act. "
                "To start afresh, call hw.detach(model) before hw.attach. To keep both, pass compound=True."
            )


@checked
def attach(
    model: Any,
    *edits: Any,
    stats: Stats = None,
    layers: Indices | None = None,
    max_rows: SupportsIndex | None = None,
    compound: bool = False,
) -> Handle:
    """Edit or measure every forward call of the model, in any thread, until `handle.remove()`.

    Args:
        edits: As for `intervene`.
        stats: As for `watch`. `None` measures nothing if there are edits, and the defaults if there are none.
        layers: The layers to measure. Each edit has `layers` of its own.
        max_rows: As for `watch`.
        compound: Add an edit although one of its class is attached already. Otherwise that is refused, since it
            is what running a notebook's cell again does.
    """
    host = find_host(model)
    flat = flat_edits(edits, "attach")
    measures = stats is not None or not flat
    if layers is not None and not measures:
        raise InputError("layers= chooses what stats= measures. To narrow an edit, give layers= to the edit.")
    if max_rows is not None and not measures:
        raise InputError("max_rows= limits what stats= measures, and there is no stats=.")
    require_same_meaning(host, flat)
    if not compound:
        _refuse_repeats(host, flat)
    if not measures:
        return Handle(host, flat, None)
    # Each `reset` reads these again, which an iterator would not last for.
    layers = None if layers is None else whole_numbers(layers, "layers")
    return Handle(host, flat, partial(Probe, host, reusable(stats), layers, False, "auto", max_rows))


def attached(model: Any) -> list[Handle]:
    """The handles that `attach` has put on this model or on a part of it, and that are still there."""
    return _handles(find_host(model))


def detach(model: Any) -> None:
    """Remove every handle in `attached(model)`."""
    # One that raises does not leave the others on.
    with ExitStack() as stack:
        for handle in attached(model):
            stack.callback(handle.remove)
