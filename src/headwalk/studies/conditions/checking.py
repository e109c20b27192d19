"""Finds which shortcuts a model allows, by trying them.

A probe edit is run whole, and the furthest shortcut that gives the same output is the one to use. The probe is on the
later tokens of the first edited layer, so whatever a condition's change passes through, the probe's does too.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwalk.data.running import run_batch
from headwalk.edits import Edit
from headwalk.edits.applier import Applier
from headwalk.hosts.attachment import Attachment
from headwalk.record import EditTile
from headwalk.studies.conditions.comparing import agree, differs
from headwalk.studies.conditions.replay import Replay, first_tensor
from headwalk.studies.conditions.shortcuts import Shortcut, Shortcuts
from headwalk.studies.metrics.unembedding import read_output
from headwalk.tap.draft import HeadOutputs
from headwalk.tap.stand_ins import standing_in


@dataclass(frozen=True, repr=False)
class _Probe(Edit):
    """Turns z round, in every input or in the first alone."""

    factor: float = -1
    inputs: int | None = None

    def z(self, z: HeadOutputs, tile: EditTile) -> HeadOutputs:
        z = z.clone()
        z[: self.inputs] *= self.factor
        return z


def _is_unchanged(final: Replay, clean: Replay, first_token: int) -> bool:
    """Whether the tokens before the probe have learnt nothing of it, as in a causal model."""
    ((block, output),) = final.outputs.items()
    new, old = (first_tensor(own)[:, :first_token] for own in (output, clean.outputs[block]))
    return first_token > 0 and not differs(new, old).any()


def _furthest_that_agrees(shortcuts: Shortcuts, first_edited: int, shortcut: Shortcut) -> Shortcut:
    host = shortcuts.host
    batch = shortcuts.batch
    # No block may need more of the earlier ones than their outputs.
    if not shortcut or not agree(shortcuts.unedited_from_last_block(), shortcuts.clean):
        return Shortcut.NONE

    first_token = 0
    if shortcut == Shortcut.EARLIER_TOKENS:
        mask = batch.payload.get("attention_mask", torch.ones_like(batch.payload["input_ids"]))
        first_token = int(mask.sum(1).min()) // 2
    place: dict[str, Any] = {
        "layers": host.sublayers[first_edited].layer,
        "queries": slice(first_token, None),
    }
    # The second shares the first one's calls, and shows a model whose inputs affect each other.
    probes = _Probe(**place), _Probe(-3, 1, **place)
    final = Replay([host.sublayers[-1].block], torch.inf)
    with Attachment(host, Applier(host, probes[:1])), standing_in(final.recording()):
        whole = read_output(host, shortcuts.reading, partial(run_batch, host, batch, None))

    if shortcut == Shortcut.EARLIER_TOKENS and not _is_unchanged(final, shortcuts.replay, first_token):
        shortcut = Shortcut.STACKING
    for trying in map(Shortcut, range(shortcut, Shortcut.NONE, -1)):
        with suppress(Exception):
            found, _ = shortcuts.run([Applier(host, [probe]) for probe in probes], trying)
            if agree(found(), whole):
                return trying
    return Shortcut.NONE


class _Passed(NamedTuple):
    shortcut: Shortcut
    # What the probe covered.
    first_edited: int
    length: int


class Checks:
    """One run's. A batch is checked if it is the first with padding or without, is longer, or has earlier edits."""

    def __init__(self) -> None:
        self._passed: dict[tuple[Shortcut, bool], _Passed] = {}

    def allowed(self, shortcuts: Shortcuts, first_edited: int) -> Shortcut:
        """`first_edited` is a place among the model's sublayers."""
        if not shortcuts.furthest:
            return Shortcut.NONE
        payload = shortcuts.batch.payload
        mask = payload.get("attention_mask") if isinstance(payload, Mapping) else None
        kind = shortcuts.furthest, isinstance(mask, Tensor) and not mask.all()
        states = first_tensor(next(iter(shortcuts.replay.outputs.values())))
        length = states.shape[-2] if states.ndim > 2 else 0
        known = self._passed.get(kind, _Passed(shortcuts.furthest, first_edited, -1))
        if first_edited < known.first_edited or length > known.length:
            shortcut = _furthest_that_agrees(shortcuts, first_edited, known.shortcut)
            known = self._passed[kind] = _Passed(shortcut, first_edited, length)
        return known.shortcut
