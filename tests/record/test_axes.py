"""Records are cut, joined and saved by their annotations alone. Each seed draws other sizes and other indices."""

import json
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import pytest
import torch
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor

from headwalk.engine.attending import full_pattern
from headwalk.record import Attention, AttentionCall, EdgeSet, Packing, Rewrite, Tokens, Visibility
from headwalk.record.attention import BlockScores
from headwalk.record.axes import Unsaved, as_saved, cat, declared, map_tensors, records_within, take
from headwalk.record.call import Routes
from headwalk.record.reindexing import ChosenRows, of_inputs, unpacked
from headwalk.record.tables import TokenIndex
from headwalk.transport.ov import OVWeights

SEEDS = range(5)
HEADS, GROUPS, WIDTH = 4, 2, 6


def full_call(seed):
    """A dense call with every optional tensor set, and each kind of edit in its recipe."""
    torch.manual_seed(seed)
    batch, n = int(torch.randint(2, 5, ())), int(torch.randint(6, 12, ()))
    real = torch.ones(batch, n, dtype=torch.bool)
    tokens = Tokens(real, n, n, ids=torch.randint(99, (batch, n)))

    def by_token(*rest):
        return torch.randn(batch, n, *rest)

    def edges():
        return EdgeSet(
            torch.rand(batch, HEADS, n) < 0.5, (torch.rand(batch, n) < 0.3) & (torch.arange(n) > 0)
        )

    def doubled(old, chosen, tile):
        return torch.where(chosen, 2 * old + tile.query_positions[:, None, :, None], old)

    plain = Attention(
        Visibility(real, real, None, 0),
        by_token(HEADS, 3).transpose(1, 2),
        by_token(GROUPS, 3).transpose(1, 2),
    )
    lent = Rewrite("lent", 0, None, edges(), tokens.positions, tokens.positions, replace(plain, q=-plain.q))
    attention = replace(
        plain,
        bias=torch.randn(n, n).expand(batch, HEADS, n, n),
        sink_logits=torch.randn(HEADS),
        row_scale=by_token(HEADS).mT.abs(),
        masked=(edges(),),
        dropped=(edges(), edges()),
        block_scores=BlockScores(
            torch.arange(HEADS) == 1, torch.randn(HEADS, 3, 3), torch.randint(3, (batch, n))
        ),
        score_rewrites=(Rewrite("own", 0, doubled, edges(), tokens.positions, tokens.positions),),
        pattern_rewrites=(lent,),
    )
    v = by_token(GROUPS, 3).transpose(1, 2)
    states = {name: by_token(WIDTH) for name in ("x", "state", "residual", "stream", "output", "query_state")}
    shapes = (GROUPS, WIDTH, 3), (GROUPS, 3), (HEADS, 3, WIDTH), (WIDTH,)
    return AttentionCall(
        attention,
        tokens,
        v,
        value_scale=by_token(GROUPS),
        gate=by_token(HEADS, 1),
        z=by_token(HEADS, 3),
        row_values=((edges().rows, -v),),
        weights=OVWeights(*map(torch.randn, shapes)),
        routes=Routes(torch.randn(HEADS, 16), by_token(16), by_token(16), 0.5),
        **states,
    )


def tensors_of(value, path=""):
    """By what the record holds, and not by what it declares."""
    if isinstance(value, Tensor):
        return {path: value}
    if is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
    else:
        parts = dict(enumerate(value)) if isinstance(value, tuple) else {}
    return {at: t for name, part in parts.items() for at, t in tensors_of(part, f"{path}.{name}").items()}


def assert_same(found, expected):
    torch.testing.assert_close(tensors_of(found), tensors_of(expected), rtol=0, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("axis", ["batch", "query", "key"])
def test_the_pieces_of_a_record_join_into_the_original(seed, axis):
    call = full_call(seed)
    size = call.tokens.size if axis == "batch" else call.tokens.slots
    cut = int(torch.randint(1, size, ()))
    pieces = take(call, {axis: slice(0, cut)}), take(call, {axis: torch.arange(cut, size)})
    assert_same(cat(pieces, axis), call)


@pytest.mark.parametrize("seed", SEEDS)
def test_map_reaches_every_tensor(seed):
    call = full_call(seed)
    before, after = tensors_of(call), tensors_of(map_tensors(call, lambda tensor, *_: tensor.clone()))
    assert before.keys() == after.keys()
    assert [path for path in before if before[path] is after[path]] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_chosen_rows_have_the_whole_calls_attention(seed):
    call = full_call(seed)
    rows = ChosenRows.where(torch.rand(call.tokens.real.shape) < 0.4)
    part = rows.call(call)
    expected = rows.of(full_pattern(call.attention), 2) * rows.real[:, None, :, None]
    torch.testing.assert_close(full_pattern(part.attention), expected)
    assert torch.equal(part.z, rows.of(call.z))
    assert all(
        getattr(part, name) is getattr(call, name) for name in ("x", "v", "tokens", "weights", "stream")
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_each_unpacked_document_is_its_own_part_of_the_row(seed):
    call = full_call(seed)
    opens = torch.rand(call.tokens.real.shape) < 0.2
    opens[0, 3] = True
    packing = Packing.of(call.tokens.real, opens)
    attention = replace(call.attention, visibility=replace(call.attention.visibility, packing=packing))
    call = replace(call, attention=attention, tokens=replace(call.tokens, packing=packing))
    apart = unpacked(call)
    for document in range(len(packing)):
        row, start, stop = (int(table[document]) for table in (packing.rows, packing.starts, packing.stops))

        def only(record, row, slots):
            indices = dict.fromkeys(("query", "key", "new", "pos", "scaled_key"), slots)
            found = tensors_of(take(record, {"batch": slice(row, row + 1), **indices}))
            return {path: t for path, t in found.items() if t.is_floating_point()}

        found, expected = only(apart, document, slice(0, stop - start)), only(call, row, slice(start, stop))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_layers_of_one_shape_stack_along_the_batch():
    first = replace(full_call(0).attention, score_rewrites=(), pattern_rewrites=())
    second = replace(first, q=first.q.flip(2), k=-first.k)
    expected = torch.cat([full_pattern(first), full_pattern(second)])
    torch.testing.assert_close(full_pattern(cat([first, second], "batch")), expected)


@pytest.mark.parametrize(
    "change", [{"scale": 2.0}, {"sink_logits": torch.zeros(HEADS)}, {"bias": None}, {"masked": ()}], ids=str
)
def test_records_that_differ_off_the_joined_axis_are_refused(change):
    first = full_call(0).attention
    for pair in ([first, replace(first, **change)], [replace(first, **change), first]):
        with pytest.raises(ValueError, match=f"differ in {next(iter(change))}"):
            cat(pair, "batch")


@dataclass(frozen=True)
class Step:
    scores: Float[Tensor, "batch head query key"]
    x: Float[Tensor, "batch new d"]
    note: Unsaved[str] = ""


def test_steps_that_see_different_keys_are_padded_as_they_join():
    steps = [Step(torch.ones(1, 1, 1, keys), torch.full((1, 1, 2), float(keys))) for keys in (2, 3)]
    joined = cat(steps, "query", "new", key_margins=[(0, 2), (1, 0)])
    assert joined.scores[0, 0].tolist() == [[1, 1, 0, 0], [0, 1, 1, 1]]
    assert joined.x[0, :, 0].tolist() == [2, 3]
    assert as_saved(replace(joined, note="for now")).note == ""


def test_a_broadcast_is_not_written_out():
    call = full_call(0)
    n = call.tokens.slots
    assert of_inputs(call, [1, 0, 1]).attention.bias.untyped_storage().nbytes() == 4 * n * n
    backwards = TokenIndex(torch.tensor([[1]]), torch.arange(n).flip(0)[None])
    bias = take(call.attention, {"query": backwards, "key": backwards}, sink_logits=None).bias
    assert bias.untyped_storage().nbytes() == 4 * n * n
    assert torch.equal(bias[0], call.attention.bias[1].flip(1, 2))


@pytest.mark.parametrize(
    "hint",
    [
        Tensor,
        Tensor | None,
        tuple[Tensor, ...],
        Any,
        Float[Tensor, "batch query *rest"],
        Float[Tensor, "..."],
        Float[Tensor, "batch token d"],
        Float[Tensor, "head batch query"],
        dict[str, Float[Tensor, "batch query"]],
        list[EdgeSet],
    ],
    ids=str,
)
def test_a_tensor_that_does_not_declare_its_axes_is_refused(hint):
    kind = dataclass(type("Careless", (), {"__annotations__": {"extra": hint}}))
    with pytest.raises(TypeError, match=r"Careless\.extra"):
        take(kind(None), {"batch": slice(1)})


def test_every_part_of_the_record_is_declared():
    assert {Attention, Tokens, Visibility, OVWeights, Packing, Rewrite} <= records_within(AttentionCall)


def test_a_capture_saves_the_fields_that_its_format_has():
    """A new field is saved unless it is marked `Unsaved`, and that changes the format."""
    path = Path(__file__).parents[1] / "fixtures" / "capture-v2.safetensors"
    saved = {}

    def note(entry):
        if "kind" in entry:
            saved[entry["kind"]] = entry.keys() - {"kind"}

    with safe_open(path, "pt") as file:
        json.loads(file.metadata()["content"], object_hook=note)
    # These were added before the format's release, and a file without them gets their defaults.
    saved["OVWeights"].add("unedited_groups")
    saved["AttentionCall"] |= {"held_slots", "unknown_keys"}
    saved["AttentionCall"].add("residual_is_edited")
    kinds = {kind.__name__: kind for kind in records_within(AttentionCall)}
    assert saved == {name: {own.name for own in declared(kinds[name]) if own.is_saved} for name in saved}
