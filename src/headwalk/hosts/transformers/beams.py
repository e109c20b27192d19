"""Listens to transformers' beam search, for how its rows move and which sequences it will return.

Both show only in the results of two private methods. If a version lacks either, beam search is refused.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from jaxtyping import Int
from torch import Tensor

from headwalk.tap import shadow, shared
from headwalk.tap.decoding import GENERATION, Beams

# For each sequence and step, the row that wrote that token; -1 after its end.
Rows = Int[Tensor, "input beam step"]


def _moved(beams: Beams, rows: Rows) -> None:
    steps = int((rows[0, 0] >= 0).sum())
    beams.parents = rows[:, :, steps - 1].flatten().long()


def _ranked(beams: Beams, rows: Rows) -> None:
    # The best come first, and one that has been pushed down never comes back.
    best = rows[:, : beams.kept].long()
    steps = (best >= 0).sum(-1, keepdim=True)
    last_rows = best.gather(-1, (steps - 1).clamp(min=0))
    endings = [
        [(row, step) for (row,), (step,) in zip(own, counts, strict=True) if step]
        for own, counts in zip(last_rows.tolist(), steps.tolist(), strict=True)
    ]
    for listener in beams.listeners:
        listener(endings)


BEAM_STEPS = {"_get_running_beams_for_next_iteration": _moved, "_update_finished_beams": _ranked}


def _heard(listen: Callable[[Beams, Rows], None], method: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    if (generation := GENERATION.value) is not None and generation.beams is not None:
        listen(generation.beams, result[2].cpu())
    return result


def follow_beams(model: Any, stack: ExitStack) -> None:
    for name, listen in BEAM_STEPS.items():
        if hasattr(model, name):
            stack.enter_context(
                shared((id(model), name), partial(shadow, model, name, partial(_heard, listen)))
            )
