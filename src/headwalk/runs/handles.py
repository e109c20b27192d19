"""`attach`: edits and statistics that stay on a model until they are removed, as a notebook needs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, SupportsIndex

from headwalk._typing import Indices, checked
from headwalk.errors import InputError, warn
from headwalk.hooks import Client
from headwalk.hosts import Host, find_host
from headwalk.interventions import Edit
from headwalk.interventions.applier import Applier
from headwalk.record import whole_numbers
from headwalk.report import Report
from headwalk.runs.intervening import flat_edits, warn_of_convention
from headwalk.runs.watching import Probe, Stats, reusable
from headwalk.signals import uninterrupted


class Handle:
    """What `attach` returns. The model keeps it alive, and `attached` finds it again."""

    def __init__(self, host: Host, edits: list[Edit], new_probe: Callable[[], Probe] | None) -> None:
        self._host, self._new_probe, self._editing, self._watching = host, new_probe, ExitStack(), ExitStack()
        self._applier = Applier(host, edits) if edits else None
        self._probe: Probe | None = None
        self._is_on = True
        try:
            if self._applier is not None:
                self._keep(self._editing, self._applier)
            if new_probe is not None:
                self.reset()
        except BaseException:
            self.remove()
            raise

    def _keep(self, stack: ExitStack, client: Client) -> None:
        client.scope, client.owner = None, self
        uninterrupted(lambda: stack.enter_context(self._host.attached(client)))

    def _require_stats(self) -> None:
        if self._new_probe is None:
            raise InputError(
                "This handle only edits. To measure too, give hw.attach stats=, such as hw.Sinks()."
            )

    def report(self) -> Report:
        """The statistics of every call since `attach` or `reset`. It works after `remove` too."""
        self._require_stats()
        assert self._probe is not None
        if not self._probe._meter.current_totals().tallies and not self._probe._meter.unfinished_layers:
            raise InputError(
                "The model has not run since hw.attach or reset(), so there is nothing to report."
            )
        return self._probe.report()

    def reset(self) -> None:
        """Forget what has been measured."""
        self._require_stats()
        assert self._new_probe is not None
        uninterrupted(self._watching.close)
        self._probe = self._new_probe()
        if self._is_on:
            self._keep(self._watching, self._probe._fingerprinted()._meter)

    def remove(self) -> None:
        """Take it off the model. Doing so twice is harmless."""
        was_on, self._is_on = self._is_on, False
        self._editing.push(self._watching)
        uninterrupted(self._editing.close)
        if self._probe is not None:
            self._probe._meter.books.close()
        if was_on and self._applier is not None:
            self._applier.warn_of_late_matches()
            if idle := self._applier.idle_edit():
                warn(idle)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()

    def __repr__(self) -> str:
        parts = [
            *(self._applier.describe() if self._applier else ()),
            *map(repr, self._probe._meter.stats if self._probe else ()),
        ]
        return f"<Handle {'on' if self._is_on else 'removed from'} {self._host.name}: {', '.join(parts)}>"


@checked
def attach(
    model: Any,
    *edits: Any,
    stats: Stats = None,
    layers: Indices | None = None,
    max_rows: SupportsIndex | None = None,
) -> Handle:
    """Edit or measure every forward call of the model, in any thread, until `handle.remove()`.

    Args:
        edits: As for `intervene`.
        stats: As for `watch`. `None` measures nothing if there are edits, and the defaults if there are none.
        layers: The layers to measure. Each edit has `layers` of its own.
        max_rows: As for `watch`.
    """
    host, flat = find_host(model), flat_edits(edits, "attach")
    measures = stats is not None or not flat
    if layers is not None and not measures:
        raise InputError("layers= chooses what stats= measures. To narrow an edit, give layers= to the edit.")
    if max_rows is not None and not measures:
        raise InputError("max_rows= limits what stats= measures, and there is no stats=.")
    warn_of_convention(host, flat)
    kinds = {type(edit).__name__ for edit in flat}
    if earlier := [text for text in host.edits_in_force() if text.partition("(")[0] in kinds]:
        warn(
            f"{earlier[0]} is on this model already, so the old and the new edit both act. To start afresh, call "
            "hw.detach(model) before hw.attach."
        )
    stats = reusable(stats)
    layers = None if layers is None else whole_numbers(layers, "layers")
    return Handle(
        host, flat, partial(Probe, host, stats, layers, False, "auto", max_rows) if measures else None
    )


def attached(model: Any) -> list[Handle]:
    """The handles that `attach` has put on this model or on a part of it, and that are still there."""
    return list(dict.fromkeys(c.owner for c in find_host(model).clients() if isinstance(c.owner, Handle)))


def detach(model: Any) -> None:
    """Remove every handle in `attached(model)`."""
    for handle in attached(model):
        handle.remove()
