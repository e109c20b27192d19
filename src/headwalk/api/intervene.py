"""`intervene`: edits for the length of a `with` block.

The block puts an `Applier` on the model. As it ends, it raises if one of the edits has changed nothing.
"""

from collections.abc import Iterable
from typing import Any

from headwalk.edits import Edit, fitted
from headwalk.edits.applier import Applier, require_same_meaning
from headwalk.errors import InputError
from headwalk.hosts import Host, find_host
from headwalk.hosts.attachment import Attachment
from headwalk.signals import shielded
from headwalk.stats import Statistic


class Intervention(Attachment):
    """What `intervene` returns. It may be entered again."""

    def __init__(self, host: Host, edits: list[Edit]) -> None:
        require_same_meaning(host, edits)
        self._applier = Applier(host, fitted(host, edits))
        super().__init__(host, self._applier)

    @shielded
    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None:
            self._applier.check(self._applier.facts())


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

    Edits act point by point (residual, x, scores, pattern, values, z, output), and at each point in the order
    given, outer blocks first. They keep gradients and never change the model's weights.
    """
    flat = flat_edits(edits, "intervene")
    if not flat:
        raise InputError("intervene needs at least one edit, such as hw.AblateSink().")
    return Intervention(find_host(model), flat)
