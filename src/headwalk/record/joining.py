"""Consecutive decoding steps, each of one token, as the rows of one call."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import pad

from headwalk.record.tokens import Tokens
from headwalk.record.visibility import Visibility


def joined_tokens(steps: Sequence[Tokens]) -> Tokens:
    ended = None
    if (last := steps[-1].ended) is not None:
        ended = torch.cat([torch.zeros_like(last) if step.ended is None else step.ended for step in steps], 1)
    return replace(steps[-1], new=len(steps), ended=ended, by_step=True)


def joined_visibility(steps: Sequence[Visibility], slots: Sequence[range]) -> Visibility:
    """`slots` are those of each step's keys. In cross-attention they are the same for all."""
    first, stop = slots[0].start, slots[-1].stop
    query_real = torch.cat([step.query_real for step in steps], 1)
    key_real = query_real.new_zeros(len(query_real), stop - first)
    for step, own in zip(steps, slots, strict=True):
        key_real[:, own.start - first : own.stop - first] |= step.key_real
    reaches = [
        min(len(own), 1 + (len(own) if s.before is None else s.before))
        for s, own in zip(steps, slots, strict=True)
    ]
    sees_all = all(own.stop - reach == first for own, reach in zip(slots, reaches, strict=True))
    after = None if slots[0] == slots[-1] and (len(steps) > 1 or steps[0].after is None) else 0
    band = Visibility(query_real, key_real, None if sees_all else max(reaches) - 1, after)
    masks = [step.irregular for step in steps if step.irregular is not None]
    if sees_all and not masks:
        return band
    counts = torch.cat([step.edge_counts for step in steps], 1)
    if not masks and torch.equal(band.edge_counts, counts):
        return band
    device, heads = masks[0].device if masks else counts.device, max((m.shape[1] for m in masks), default=1)
    rows = [
        pad(
            step.allowed(slice(None), slice(0, 1), slice(0, len(own)), device),
            (own.start - first, stop - own.stop),
        )
        for step, own in zip(steps, slots, strict=True)
    ]
    irregular = torch.cat([row.expand(-1, heads, -1, -1) for row in rows], 2)
    return Visibility(query_real, key_real, None, after, irregular, counts)
