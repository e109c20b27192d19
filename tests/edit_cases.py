"""Each edit as a user writes it, beside its description for the dense reference."""

from dataclasses import dataclass

import torch
from edit_reference import assert_close, edited_run
from models import logits_of, padded, token_lists

import headwalk as hw

MATRIX = torch.randn(4, 4, generator=torch.Generator().manual_seed(1))
INPUTS = token_lists(9, 5)


def spec(kind, **settings):
    return dict(kind=kind, **settings)


@dataclass(frozen=True, repr=False)
class Boost(hw.Edit):
    """Favours keys 1 and 2, and those near the query."""

    amount: float

    def scores(self, scores, tile):
        keys = tile.key_positions[:, None, None]
        gap = (tile.query_positions[:, None, :, None] - keys).abs()
        return scores + self.amount * ((keys == 1) | (keys == 2)) - gap / 4


def boosted(scores, amount=2.0):
    own = torch.arange(scores.shape[-1])
    return scores + amount * ((own == 1) | (own == 2)) - (own[:, None] - own).abs() / 4


class Hide(hw.Edit):
    def scores(self, scores, tile):
        return scores.masked_fill_(tile.key_positions[:, None, None] == 0, -torch.inf)


class Flatten(hw.Edit):
    """Needs whole rows, and would fill masked edges if it could."""

    def pattern(self, pattern, tile):
        return (pattern + pattern.amax(-1, keepdim=True)) / 3


def flattened(A):
    return (A + A.max(-1, keepdim=True).values) / 3


class Triple(hw.Edit):
    def residual(self, residual, tile):
        return 3 * residual

    x = residual


CASES = {
    "own scores": (
        [
            hw.Temperature(0.5),
            Boost(2.0, heads=[0, 2], queries=slice(2, None)),
            Hide(layers=1),
            hw.Temperature(3.0),
            hw.Knockout(None, 1),
        ],
        [
            spec("temperature", t=0.5),
            spec("scores", function=boosted, heads=[0, 2], queries=slice(2, None)),
            spec("renormalize", keys=[0], layers=[1]),
            spec("temperature", t=3.0),
            spec("renormalize", keys=[1]),
        ],
    ),
    "own pattern and states": (
        [hw.AblateSink(2), Flatten(heads=[1, 3]), hw.AblateSink(1), Triple(queries=3, layers=0)],
        [
            spec("drop", keys=[2]),
            spec("pattern", function=flattened, heads=[1, 3]),
            spec("drop", keys=[1]),
            *(spec(kind, token=3, factor=3.0, layers=[0]) for kind in ("residual", "attention_input")),
        ],
    ),
    "drop first": ([hw.AblateSink()], [spec("drop", keys=[0])]),
    "renormalize first": ([hw.AblateSink(mode="renormalize")], [spec("renormalize", keys=[0])]),
    "drop sink in one head": ([hw.AblateSink("sink", heads=[1])], [spec("drop", keys="sink", heads=[1])]),
    "renormalize sink": ([hw.AblateSink("sink", mode="renormalize")], [spec("renormalize", keys="sink")]),
    "drop for some queries": (
        [hw.AblateSink(2, queries=[3, -1], layers=1)],
        [spec("drop", keys=[2], queries=[3, -1], layers=[1])],
    ),
    "knockout in a circuit": (
        [hw.Knockout([-1, 3], [1, 2], heads=[(0, 3), (1, 0)])],
        [
            spec("renormalize", queries=[-1, 3], keys=[1, 2], heads=[h], layers=[n])
            for n, h in [(0, 3), (1, 0)]
        ],
    ),
    "drop a whole row": ([hw.Knockout(3, None, mode="drop")], [spec("drop", queries=[3], keys=slice(None))]),
    "temperature": (
        [hw.Temperature(0.4, heads=[0, 1, 2], queries=slice(2, None))],
        [spec("temperature", t=0.4, heads=[0, 1, 2], queries=slice(2, None))],
    ),
    "scale residual": (
        [hw.ScaleToken(1, 3.0, layers=0)],
        [spec("residual", token=1, factor=3.0, layers=[0])],
    ),
    "scale attention input": (
        [hw.ScaleToken(-2, 2.5, site="attention_input")],
        [spec("attention_input", token=-2, factor=2.5)],
    ),
    "scale some coordinates": (
        [
            hw.ScaleToken(0, 0.0, dims=[3, -1], layers=0),
            hw.ScaleToken(2, 4.0, dims=5, site="attention_input"),
        ],
        [
            spec("residual", token=0, factor=0.0, dims=[3, -1], layers=[0]),
            spec("attention_input", token=2, factor=4.0, dims=[5]),
        ],
    ),
    "scale attention": (
        [
            hw.ScaleAttention(4.0, [1, 3], heads=[0, 2], queries=slice(2, None)),
            hw.ScaleAttention(0.25, 0, layers=1),
        ],
        [
            spec("scale", factor=4.0, keys=[1, 3], heads=[0, 2], queries=slice(2, None)),
            spec("scale", factor=0.25, keys=[0], layers=[1]),
        ],
    ),
    "scale attention to nothing": ([hw.ScaleAttention(0, 0)], [spec("renormalize", keys=[0])]),
    "zero heads": ([hw.AblateHeads([2])], [spec("heads", heads=[2])]),
    "zero heads for a query": (
        [hw.AblateHeads([0, 3], queries=-1)],
        [spec("heads", heads=[0, 3], queries=[-1])],
    ),
    "low rank": ([hw.LowRankOV(2, heads=[0, 1, 3])], [spec("low_rank", rank=2, heads=[0, 1, 3])]),
    "route": ([hw.RouteHeads(MATRIX, layers=0)], [spec("route", matrix=MATRIX, layers=[0])]),
    "stacked against the order of sites": (
        [
            hw.AblateHeads([1], layers=1),
            hw.RouteHeads(MATRIX),
            hw.LowRankOV(3),
            hw.AblateSink(1),
            hw.Temperature(2.0),
            hw.Knockout(None, 0),
        ],
        [
            spec("heads", heads=[1], layers=[1]),
            spec("route", matrix=MATRIX),
            spec("low_rank", rank=3),
            spec("drop", keys=[1]),
            spec("temperature", t=2.0),
            spec("renormalize", keys=[0]),
        ],
    ),
}


def steers(width, d_head):
    """Vectors at the output and at z, in each shape that all inputs share."""
    generator = torch.Generator().manual_seed(4)
    out, other, one, by_head = (
        torch.randn(shape, generator=generator) for shape in (width, width, d_head, (4, d_head))
    )
    edits = [
        hw.Steer(out, layers=0, queries=[1, -1]),
        hw.Steer(other[None].numpy()),
        hw.Steer(one.tolist(), heads=[(1, 2), (0, 1)], queries=slice(2, None)),
        hw.Steer(by_head, heads=[3, 0], layers=1),
    ]
    specs = [
        spec("steer", vector=out, layers=[0], queries=[1, -1]),
        spec("steer", vector=other),
        spec("z", function=lambda z: z + one, layers=[1], heads=[2], queries=slice(2, None)),
        spec("z", function=lambda z: z + one, layers=[0], heads=[1], queries=slice(2, None)),
        spec("z", function=lambda z: z + by_head[:, None], layers=[1], heads=[0, 3]),
    ]
    return edits, specs


def random_routing(model, strength=0.7, size=0.2):
    routing, generator = hw.CrossHeadRouting(model, strength=strength), torch.Generator().manual_seed(2)
    with torch.no_grad():
        for parameter in routing.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * size)
    gates = routing.gates.items()
    return routing, [
        spec("routing", layers=[int(n)], gate=(g.weight, g.bias), strength=strength) for n, g in gates
    ]


def assert_edits_match(model, hosted, edits, specs, side="left"):
    batch = padded(INPUTS, side)
    with torch.no_grad():
        with hw.intervene(hosted, *edits):
            logits = logits_of(hosted, batch)
        for row, ids in enumerate(INPUTS):
            assert_close(logits[row, batch["attention_mask"][row] == 1], edited_run(model, ids, specs)[0])
