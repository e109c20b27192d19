"""Each input's sums: how they grow from one decoding step to the next, and how they give a sample's error.

A statistic gives sums rather than means, because an input's tokens may come in many forward calls. Only once an input
has ended are its sums turned into values.

Where rows were sampled, each sum is also known for eight replicates of the sample. The values are worked out for every
replicate as if it were another input, and their spread is the sampling error (balanced repeated replication). So ratios
and roots need no formula of their own.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.stats.rows import REPLICATES
from headwalk.transport.precision import fp64
from headwalk.transport.tally import SAMPLING_VARIANCE

# Each has the inputs as its first dimension. A last dimension that runs over slots may grow.
Sums = dict[str, Tensor]
# Sums add up, unless their name ends in one of these: rows that are laid end to end, and a maximum.
JOINED = "\0joined"
HIGHEST = "\0highest"
# A key that is a maximum over key tokens keeps each token's own sum, `[batch, ..., slot]`, under this ending.
BY_TOKEN = "\0by token"
# Every statistic's sums also hold the number of rows that they cover, under this name.
ROWS = "\0rows"
# Sums under a name with this ending are how far each replicate's differ from the estimate's.
_SHIFT = "\0shift"
# Relative. No estimate is closer to the exact value than fp32 sums allow.
_ROUNDING = 1e-6


def _padded_to(old: Tensor, width: int) -> Tensor:
    return old if old.shape[-1] == width else pad(old, (0, width - old.shape[-1]))


def add_sums(earlier: Sums, later: Sums) -> Sums:
    sums = earlier | later
    for name in earlier.keys() & later.keys():
        old, new = earlier[name], later[name]
        if name.endswith(JOINED):
            sums[name] = torch.cat([old, new], -1)
        elif name.endswith(HIGHEST):
            sums[name] = torch.maximum(old, new)
        else:
            sums[name] = _padded_to(old, new.shape[-1]) + new
    return sums


def along_inputs(per_input: Tensor, like: Tensor) -> Tensor:
    """One number for each input, shaped to broadcast against `like`."""
    return per_input.view(-1, *[1] * (like.ndim - 1))


def with_shifts(replicated: Sums) -> Sums:
    """From sums in which each input is followed by its replicates."""
    sums = {}
    for name, part in replicated.items():
        part = part.unflatten(0, (-1, 1 + REPLICATES))
        sums[name] = part[:, 0].clone()
        sums[name + _SHIFT] = (part[:, 1:] - part[:, :1]).float()
    return sums


class FinalSums(dict[str, Tensor]):
    """What `Statistic.finish_sums` is given: the sums of inputs that have ended, by name.

    Attributes:
        rows: `[input]`. How many rows each input's sums cover.
    """

    # A statistic whose last dimension runs over positions sets this to those that these inputs have.
    positions: tuple[int, ...] | None = None

    def __init__(self, sums: Sums) -> None:
        # Where rows were sampled: how far each replicate's sum is from the estimate's, `[input, replicate, ...]`.
        self.shifts: Sums = {}
        for name, part in sums.items():
            if name.endswith(_SHIFT):
                self.shifts[name.removesuffix(_SHIFT)] = part
            else:
                self[name] = part
        self.rows = self.pop(ROWS)

    def mean(self, name: str) -> Tensor:
        """A sum divided by its input's number of rows. It is NaN for an input that has none."""
        return self[name] / along_inputs(self.rows, self[name])

    def replicates(self) -> "FinalSums":
        """Where rows were sampled: the sums of each input's replicates, as if those were the inputs."""
        sums = {}
        for name, estimate in {**self, ROWS: self.rows}.items():
            shifts = self.shifts[name]
            if estimate.ndim > 1:
                # Decoding may have added slots since the rows were drawn.
                shifts = _padded_to(shifts, estimate.shape[-1])
            sums[name] = (estimate[:, None] + shifts).flatten(0, 1)
        return FinalSums(sums)


def variances(values: dict[str, Tensor], of_replicates: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each key's sampling variance. There are no replicates where the rows were not sampled."""
    found = {}
    for key, value in values.items():
        if key.endswith(SAMPLING_VARIANCE):
            continue
        # A statistic that samples edges gives that part of the variance itself.
        variance = values.get(key + SAMPLING_VARIANCE, value * 0)
        if of_replicates:
            gaps = fp64(of_replicates[key]).unflatten(0, (-1, REPLICATES)) - value[:, None]
            spread = gaps.square().nanmean(1).nan_to_num()
            variance = variance + spread + (spread > 0) * (_ROUNDING * value) ** 2
        found[key + SAMPLING_VARIANCE] = variance
    return found


def highest_of(
    scores: Float[Tensor, "inputs *middle key"],
    shifts: Float[Tensor, "inputs replicate *middle drawn_key"] | None,
) -> tuple[Float[Tensor, "inputs *middle"], Int[Tensor, "inputs *middle choice"]]:
    """The highest score, and the keys that were taken for it.

    The key that leads a sample is often one that the sample happened to favour, so a plain maximum is too high. Each
    replicate, which leans on half of the rows, therefore chooses a key, and its mirror image, which leans on the
    other half, gives that key's score.
    """
    if shifts is None:
        highest, keys = scores.max(-1)
        return highest, keys[..., None]
    shifts = _padded_to(shifts, scores.shape[-1])
    shifts = torch.cat([shifts, -shifts], 1)
    keys = (scores[:, None] + shifts).argmax(-1, keepdim=True)
    highest = (scores[:, None] - shifts).gather(-1, keys).mean((1, -1))
    return highest, keys[..., 0].movedim(1, -1)
