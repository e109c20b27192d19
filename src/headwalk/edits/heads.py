"""`Trace`, the edit that only reads the heads' outputs, z."""

from collections.abc import Callable
from dataclasses import dataclass

from headwalk.edits.base import Edit
from headwalk.edits.plan import Place
from headwalk.record import AttentionCall
from headwalk.tap.draft import Amend, HeadOutputs


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace(Edit):
    """Shows z to `visit`, which must give the same values back.

    The point "attended" is before other edits to z, and "z" is after those that were given earlier.
    """

    point: str = "attended"
    visit: Callable[[Place, AttentionCall, HeadOutputs], HeadOutputs] = lambda place, call, z: z

    def __repr__(self) -> str:
        return f"heads={self.heads} with layers={self.layers}"

    def _description(self) -> str:
        return "Trace()"

    def _own_points(self) -> tuple[str, ...]:
        return (self.point,)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        return self.visit(place, call, z), lambda call: call
