"""`intervene`: edits for the length of a `with` block."""

from collections.abc import Iterable
from typing import Any

from headwalk.api.attachment import Attachment
from headwalk.edits import Edit
from headwalk.edits.applier import Applier
from headwalk.errors import InputError, NotApplicableError
from headwalk.hosts import Folding, Host, find_host
from headwalk.signals import shielded
from headwalk.stats import Statistic


class Intervention(Attachment):
    """What `intervene` returns. It may be entered again."""

    def __init__(self, host: Host, edits: list[Edit], quiet: bool = False) -> None:
        """An experiment is `quiet`: it checks once for all its runs, and one of its batches may lack an edge."""
        self._quiet = quiet
        if not quiet:
            require_same_meaning(host, edits)
        self._applier = Applier(host, edits)
        super().__init__(host, self._applier)

    @shielded
    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None and not self._quiet:
            self._require_some_effect()

    def _require_some_effect(self) -> None:
        if self._applier.missed_other_thread:
            raise InputError(
                f"{self._applier.describe()[0]} missed a call of the model in another thread, which ran unedited. A "
                "block acts in the thread that opened it, so open hw.intervene in that thread, or use hw.attach, "
                "which acts in all."
            )
        self._applier.require_reached()
        self._applier.require_effect()
        self._applier.warn_of_late_matches()


# The option of TransformerLens that leaves each kind of processing out.
_OPTIONS = {
    Folding.NORMS_FOLDED: "fold_ln=False",
    Folding.OUTPUTS_CENTRED: "center_writing_weights=False",
    Folding.VALUE_BIASES_FOLDED: "fold_value_biases=False",
    Folding.PROCESSED: "no_processing=True",
}


def require_same_meaning(host: Host, edits: Iterable[Edit]) -> None:
    """Refuse an edit that would do something else on the original weights, which processing does not keep."""
    for edit in edits:
        if changes := edit._changed_in(host):
            mode = getattr(edit, "mode", "")
            what = f"mode {mode!r}" if mode else type(edit).__name__
            other = {"drop": "renormalize", "zero": "mean"}.get(mode)
            raise NotApplicableError(
                f"TransformerLens has changed this model's weights ({changes.in_words()}), so {what} would not do "
                f"what it does to the original model. Load it again with {' and '.join(_OPTIONS[c] for c in changes)}, "
                "in enable_compatibility_mode or from_pretrained"
                + (f"; or use the mode {other!r}, which is not affected." if other else ".")
            )


def flat_edits(edits: Iterable[Any], caller: str) -> list[Edit]:
    flat = [edit for item in edits for edit in (item if isinstance(item, list | tuple) else [item])]
    for edit in flat:
        if not isinstance(edit, Edit):
            is_statistic = isinstance(edit, Statistic)
            hint = " Statistics go in stats=, of hw.attach or hw.watch." if is_statistic else ""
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
