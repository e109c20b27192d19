"""`intervene`: edits for the length of a `with` block."""

from collections.abc import Iterable
from typing import Any

from headwalk.errors import InputError, warn
from headwalk.hosts import Folding, Host, find_host
from headwalk.interventions import Edit
from headwalk.interventions.applier import Applier
from headwalk.runs.attachment import Attachment
from headwalk.signals import shielded
from headwalk.stats import Statistic


class Intervention(Attachment):
    """What `intervene` returns. It may be entered again."""

    def __init__(self, host: Host, edits: list[Edit], quiet: bool = False) -> None:
        """An experiment is `quiet`: it warns once for all its runs, and one of its batches may lack an edge."""
        self._quiet = quiet
        if not quiet:
            warn_of_convention(host, edits)
        self._applier = Applier(host, edits)
        super().__init__(host, self._applier)

    @shielded
    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is not None or self._quiet:
            return
        if not self._applier.saw_forward and self._applier.missed_other_thread:
            raise InputError(
                f"{self._applier.describe()[0]} selected nothing: the model ran only in another thread, unedited. "
                "A block acts in the thread that opened it, so open hw.intervene in that thread."
            )
        if not self._applier.saw_forward:
            warn(
                "The model never ran inside hw.intervene, so nothing was edited. Call it in the same thread."
            )
        self._require_some_effect()

    def _require_some_effect(self) -> None:
        self._applier.warn_of_late_matches()
        if idle := self._applier.idle_edit():
            raise InputError(idle)


def warn_of_convention(host: Host, edits: Iterable[Edit]) -> None:
    sensitive = [edit for edit in edits if edit._changed_by()]
    folding = host.folding() if sensitive else Folding.NOTHING
    for edit in sensitive:
        if changes := edit._changed_by() & folding:
            warn(
                f"This model has its {changes.in_words(' and ')}, so {type(edit).__name__} does not do what it would "
                "on the original weights. Process the weights with fold_value_biases=False and fold_ln=False "
                "to match them."
            )


def flat_edits(edits: Iterable[Any], caller: str) -> list[Edit]:
    flat = [edit for item in edits for edit in (item if isinstance(item, list | tuple) else [item])]
    for edit in flat:
        if not isinstance(edit, Edit):
            hint = " Statistics go in stats=, of hw.attach or hw.watch." * isinstance(edit, Statistic)
            raise InputError(f"{caller} takes edits such as hw.AblateSink(), not {edit!r}.{hint}")
    return flat


def intervene(model: Any, *edits: Edit | Iterable[Any]) -> Intervention:
    """Apply edits to every forward call made inside the `with` block, in this thread.

    Edits act point by point (residual, x, scores, pattern, values, z), and at each point in the order given,
    outer blocks first. They keep gradients and never change the model's weights.
    """
    if not (flat := flat_edits(edits, "intervene")):
        raise InputError("intervene needs at least one edit, such as hw.AblateSink().")
    return Intervention(find_host(model), flat)
