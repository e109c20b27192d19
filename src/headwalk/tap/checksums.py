"""Tells whether a decoding step read the same cache and weights as the step before, and chose the same keys to edit.

A version counter would not do, since a write through `.data` or under inference mode leaves it as it was. So each step
adds up every vector that it read, and the sums must agree to the last bit. A false alarm only costs time. A change that
left every sum as it was would still have to pass the checks on v, z and the output.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.record.key_sets import by_zone
from headwalk.tap.entry import Entry
from headwalk.tap.layer_steps import StepRow, by_key, lasting_of, with_each_tensor
from headwalk.tap.verdicts import joined


def _sums(tensor: Tensor) -> Float[Tensor, "..."]:
    """Along memory, which is quickest. A bias or a gain is small enough to compare whole."""
    if tensor.ndim < 3:
        return tensor.float()
    strides = tensor.stride()
    return tensor.sum(strides.index(1) if 1 in strides else -1, dtype=torch.float32)


def _end_to_end(tensors: Iterable[Tensor]) -> list[Tensor]:
    """One copy for each device and dtype."""
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return [joined(group) if len(group) > 1 else group[0].flatten().clone() for group in groups.values()]


def _bits(tensor: Tensor) -> Tensor:
    """Padding may hold NaN, which does not equal itself."""
    return tensor.view(torch.int32) if tensor.is_floating_point() else tensor


class Checksums:
    """Of one step, for all its layers. They stay on the device."""

    def __init__(
        self,
        entries: Mapping[Hashable, Entry],
        rows: Mapping[Hashable, StepRow],
        of_cache: bool,
        of_weights: bool,
    ) -> None:
        # Each has the keys first, so that a range of them is contiguous, and comes with their slots.
        self._by_key: list[tuple[Tensor, range]] = []
        # What can be compared without asking the device.
        self._layout: list[object] = []
        # Layers share a few edge sets.
        places: dict[object, int] = {}
        lasting_sums = []

        def add_lasting(tensor: Tensor) -> Tensor:
            lasting_sums.append(_sums(tensor))
            self._layout.append((tensor.shape, tensor.stride(), tensor.device))
            return tensor

        for key, entry in entries.items():
            slots = rows[key].key_slots
            for edges in rows[key].edge_sets:
                if edges not in places:
                    places[edges] = len(places)
                    self._by_key.append((by_zone(edges.keys).movedim(2, 0), slots))
                self._layout.append(places[edges])
            if of_cache:
                self._by_key += [(p.movedim(2, 0).sum(-1, dtype=torch.float32), slots) for p in by_key(entry)]
            if of_weights:
                lasting = with_each_tensor(lasting_of(entry), add_lasting)
                frame = lasting.frame if isinstance(lasting.frame, str) else lasting.frame.mark
                self._layout.append((lasting.no_transport, frame))
        self._lasting = _end_to_end(lasting_sums)

    def agree_with(self, earlier: "Checksums") -> bool:
        """Those of the step before. This waits for the device."""
        if self._layout != earlier._layout:
            return False
        before, now = list(earlier._lasting), list(self._lasting)
        for (old, old_slots), (new, slots) in zip(earlier._by_key, self._by_key, strict=True):
            dropped = slots.start - old_slots.start
            before.append(old[dropped:] if dropped else old)
            now.append(new[: len(old_slots) - dropped])
        pairs = zip(_end_to_end(before), _end_to_end(now), strict=True)
        return all(torch.equal(_bits(old), _bits(new)) for old, new in pairs)
