"""Whatever is done to a cache, statistics, edits and captures match eager float64 attention on that cache."""

import copy
import re
from contextlib import ExitStack
from functools import partial

import cache_reference as dense
import numpy as np
import pytest
import reference
import torch
from cache_histories import MARK, Block, History
from edit_cases import Boost, spec
from edit_reference import assert_close, edited_run
from head_reference import padded_stack
from models import padded, tiny, token_lists
from transformers import StaticCache

import headwalk as hw

DRAWS = {"dynamic": 80, "static": 10, "bridge": 10}


class ByPosition(hw.Edit):
    def values(self, values, tile):
        return values * (1 + tile.key_positions % 3)[:, None, :, None]


def everywhere(text):
    return text.gaps >= 0


EDITS = {
    "positions": (hw.Knockout(None, [1, 4]), spec("renormalize", edges=lambda text: text.at(1, 4))),
    "rows": (
        hw.Knockout(slice(8, None), slice(2, None, 3), mode="drop", heads=[0, 3]),
        spec(
            "drop",
            heads=[0, 3],
            edges=lambda text: (text.positions >= 8)[:, None] & (text.positions % 3 == 2),
        ),
    ),
    "matching": (
        hw.Knockout(None, hw.matching(MARK)),
        spec("renormalize", edges=lambda text: text.ids == MARK),
    ),
    "generated keys": (
        hw.Knockout(None, "generated", layers=1),
        spec("renormalize", layers=[1], edges=lambda text: text.generated),
    ),
    "generated rows": (
        hw.Knockout("generated", slice(0, 6), mode="drop"),
        spec("drop", edges=lambda text: text.generated[:, None] & (text.positions < 6)),
    ),
    "window": (
        hw.Knockout(None, ~(hw.recent(4) | slice(0, 2))),
        spec("renormalize", edges=lambda text: (text.gaps >= 4) & (text.positions >= 2)),
    ),
    "recent": (
        hw.Knockout(None, hw.recent(3), mode="drop", heads=[1, 2]),
        spec("drop", heads=[1, 2], edges=lambda text: text.gaps < 3),
    ),
    "sink": (hw.AblateSink(), spec("drop", edges=lambda text: text.at(0))),
    "sink masked": (
        hw.AblateSink(3, mode="renormalize", heads=[1, 2]),
        spec("renormalize", heads=[1, 2], edges=lambda text: text.at(3)),
    ),
    "scale": (
        hw.ScaleAttention(3.0, slice(3, 11)),
        spec("scale", factor=3.0, edges=lambda text: text.at(*range(3, 11))),
    ),
    "temperature": (hw.Temperature(0.5), spec("temperature", t=0.5, edges=everywhere)),
    "scores": (Boost(2.0), spec("bias", bias=lambda text: 2.0 * text.at(1, 2) - text.gaps.abs() / 4)),
    "values": (ByPosition(), spec("values", factors=lambda text: 1 + text.positions % 3)),
}
SPANS = {
    "first": (0, lambda text: text.at(0)),
    "middle": (slice(4, 11), lambda text: text.at(*range(4, 11))),
}
WORDS = {
    "mark": (hw.matching(MARK), lambda text: text.ids == MARK),
    "prompt": ("prompt", lambda text: ~text.generated),
}


def attention_to(spans):
    def statistic(**options):
        return hw.AttentionTo({name: span for name, (span, _) in spans.items()}, **options)

    return statistic, dense.attention_to([span for _, span in spans.values()])


STATISTICS = {
    "sinks": (hw.Sinks, dense.sinks),
    "received": (hw.Received, dense.received),
    "roles": (hw.HeadRoles, dense.head_roles),
    "walk": (hw.Walk, dense.walk),
    "spans": attention_to(SPANS),
    "words": attention_to(WORDS),
    "distance": (hw.Distance, dense.distance),
    "coverage": (partial(hw.Coverage, [4, 7], sinks=2), dense.coverage([4, 7], sinks=2)),
    "transport": (hw.Transport, dense.transport),
    "energy": (hw.Energy, dense.energy),
    "contribution": (hw.Contribution, dense.contribution),
    "writes": (hw.HeadWrites, dense.head_writes),
}
NEED_OV_MAPS = {"spans", "words", "transport", "energy", "contribution", "writes"}
NEED_GENERATED = {"generated", "generated keys", "generated rows", "words"}
NEED_IDS = {"matching", "roles", "words"}
# The rows that a statistic counts. Every call of a history has some of the first two.
QUERIES = {
    "all": (None, lambda text: text.positions >= 0),
    "late": (slice(3, None), lambda text: text.positions >= 3),
    "generated": ("generated", lambda text: text.generated),
}


def assert_report_matches(report, history, block, statistics, chosen):
    assert report.protocol["inputs"] == len(block.inputs)
    for name in statistics:
        each = []
        for one in block.inputs:
            text = dense.Text(one.tokens)
            rows = text.positions[chosen(text) & (text.positions >= one.first_row)].tolist()
            values = dense.measured(STATISTICS[name][1], history.twin.dense_layers(text), text, rows or [0])
            is_left_out = not rows or (name == "energy" and one.has_past)
            each.append({key: part * np.nan if is_left_out else part for key, part in values.items()})
        if name == "energy" and any(one.has_past for one in block.inputs):
            assert "Energy" in report.protocol["skipped"]
        for key in each[0]:
            expected = padded_stack([values[key] for values in each])
            found = report.per_input(f"{name}_{key}") if f"{name}_{key}" in report else np.nan
            np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-5, err_msg=key)


def assert_capture_matches(layer, number, rows):
    pattern = layer.pattern().double()
    for row, (text, is_real) in enumerate(rows):
        positions = layer.key_positions[row]
        assert not pattern[row][..., positions < 0].any()
        found = torch.zeros(*pattern.shape[1:3], len(text.tokens), dtype=torch.float64)
        found[..., positions[positions >= 0]] = pattern[row][..., positions >= 0]
        for query, token in zip(found[:, is_real].unbind(1), text.tokens[-sum(is_real) :], strict=True):
            expected = token.layers[number].A
            expected = torch.nn.functional.pad(expected, (0, query.shape[1] - expected.shape[1]))
            torch.testing.assert_close(query, expected, rtol=0, atol=2e-5)


def assert_calls_match(run, block, path):
    for call, expected in zip(run.calls, block.calls, strict=True):
        for number in call:
            assert_capture_matches(call[number], number, expected)
    run.calls[-1].save(path)
    loaded = hw.load_capture(path)
    for number in run.calls[-1]:
        assert_capture_matches(loaded[number], number, block.calls[-1])


def is_rightly_refused(error, history, names):
    """Only what the history has made unknowable may be refused."""
    block, message = history.block, str(error)
    if history.may_be_ambiguous and "copies of one token look alike" in message:
        return True
    if history.may_lack_positions and "fewer keys than tokens have run" in message:
        return True
    if history.lacks_ids and names & NEED_IDS and re.search(r"\bids\b", message):
        return True
    if "selected nothing" in message:
        return any("edges" in edit and "has_acted" not in edit for edit in block.edits)
    new_tokens = [token for call in block.calls for text, new in call for token in text.tokens[-sum(new) :]]
    has_no_rows = "generated" in names and not any(token.is_generated for token in new_tokens)
    return has_no_rows and "selected no row" in message


def run_block(history, path):
    """Draws a block, runs some of the history inside it, and checks what it gives."""
    draw, model = history.draw, history.model
    reader = draw.choice(["watch", "watch", "watch", "capture", None])
    # Nothing shows which tokens were generated where no block saw them.
    unknown = NEED_GENERATED if history.lacks_ids else set()
    edits = draw.sample(sorted(EDITS.keys() - unknown), draw.choice([0, 0, 1, 1, 2] if reader else [1, 2]))
    allowed = sorted(STATISTICS.keys() - unknown - (NEED_OV_MAPS if "values" in edits else set()))
    statistics = draw.sample(allowed, 2) if reader == "watch" else []
    rows = draw.choice(["all", "all", "all", "late", "generated"])
    rows = rows if statistics and rows not in unknown else "all"
    history.log.append(f"block: {reader} {statistics} of {rows} rows, under {edits}")
    history.block = block = Block([dict(EDITS[name][1]) for name in edits])
    history.may_lack_positions |= reader is None and all("layers" in edit for edit in block.edits)
    try:
        with ExitStack() as blocks:
            if edits:
                blocks.enter_context(hw.intervene(model, *(EDITS[name][0] for name in edits)))
            if reader == "watch":
                stats = [
                    STATISTICS[name][0](prefix=f"{name}_", queries=QUERIES[rows][0]) for name in statistics
                ]
                probe = blocks.enter_context(hw.watch(model, stats=stats, per_input=True))
            elif reader == "capture":
                run = blocks.enter_context(hw.capture(model))
            if not history.branches or draw.random() < 0.15:
                history.prefill()
            for _ in range(draw.randint(1, 4)):
                history.act()
        if reader == "watch":
            assert_report_matches(probe.report(), history, block, statistics, QUERIES[rows][1])
        elif reader == "capture":
            assert_calls_match(run, block, path)
    except hw.HeadwalkError as error:
        if not is_rightly_refused(error, history, {*edits, *statistics, rows}):
            raise
        # The call may have stopped between two layers.
        history.branches.clear()
        history.log.append(f"  refused: {error}")
    history.block = None


def run_history(seed, kind, path):
    history = History(seed, kind)
    try:
        with history.draw.choice([torch.no_grad, torch.inference_mode])():
            for _ in range(history.draw.randint(1, 3)):
                if history.draw.random() < 0.2:
                    history.act_outside()
                run_block(history, path)
    except Exception as error:
        error.add_note("\n".join(history.log))
        raise
    return history


@pytest.mark.filterwarnings("ignore::headwalk.HeadwalkWarning")
@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind in DRAWS for seed in range(DRAWS[kind])])
def test_any_history_matches_eager_attention_on_the_same_cache(kind, seed, tmp_path):
    run_history(seed, kind, tmp_path / "call.safetensors")


@pytest.mark.parametrize("rows", [[1, 0], [1]], ids=["reordered", "dropped"])
@pytest.mark.parametrize(
    "keys", [hw.each([2, 5]), torch.arange(9) == torch.tensor([[2], [5]])], ids=["each", "mask"]
)
@torch.no_grad()
def test_a_choice_for_each_input_follows_its_row(keys, rows):
    model, ids = tiny("llama"), torch.tensor(token_lists(10, 10))
    with hw.intervene(model, hw.Knockout(None, keys)):
        cache = model(ids[:, :9]).past_key_values
        cache.batch_select_indices(torch.tensor(rows))
        logits = model(ids[rows, 9:], past_key_values=cache).logits
    for found, row in zip(logits, rows, strict=True):
        expected, _ = edited_run(model, ids[row].tolist(), [spec("renormalize", keys=[[2], [5]][row])])
        assert_close(found, expected[-1:])


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("lengths", [(12, 12), (12, 10)], ids=["whole", "padded"])
@torch.no_grad()
def test_generate_goes_on_from_a_copy_of_a_static_cache_that_no_block_saw(family, lengths):
    model, texts = tiny(family), token_lists(*lengths)
    batch, cache = padded(texts, "left"), StaticCache(model.config, max_cache_len=20)
    model(**{name: part[:, :-3] for name, part in batch.items()}, past_key_values=cache)
    del batch["position_ids"]
    with hw.watch(model, stats=hw.Sinks(), per_input=True) as probe:
        output = model.generate(**batch, past_key_values=copy.deepcopy(cache), max_new_tokens=3)
    for row, text in enumerate(texts):
        ids = text + output[row, -3:-1].tolist()
        expected = reference.statistics(model, [ids], rows=list(range(len(text) - 3, len(ids))))
        for key in reference.SINKS:
            found = probe.report().per_input(key)[row]
            np.testing.assert_allclose(found, expected[key][0], rtol=1e-4, atol=1e-6, err_msg=key)
