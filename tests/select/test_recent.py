"""`hw.recent` against the dense reference, in which a choice of keys is a function of the two positions."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import reference
import torch
import written_models
from circuit_reference import assert_near, change_without, with_gradients
from edit_cases import INPUTS, Flatten, assert_edits_match, flattened, spec
from edit_reference import assert_close, edited_run
from graph_models import Net, random_graphs
from head_reference import messages
from models import FAMILIES, HOSTS, build, in_host, packed, padded, tiny, token_lists
from torch.nn.functional import cross_entropy
from transformers import DynamicCache
from work import Work

import headwalk as hw
from headwalk.api.meter import Meter
from headwalk.engine import tiles

STREAMING = ~(hw.recent(3) | slice(0, 1))
SPANS = {"far": STREAMING, "ring": hw.recent(4) & ~hw.recent(1), "first": 0}


def last(n):
    return lambda i, j: (i - j >= 0) & (i - j < n)


def streaming(i, j):
    return ~last(3)(i, j) & (j >= 1)


class ByHand(hw.Edit):
    """The same knockout as a user's own edit, for what the dense reference cannot run."""

    def __init__(self, is_key):
        super().__init__()
        self._is_key = is_key

    def scores(self, scores, tile):
        ends = tile.query_positions[:, None, :, None], tile.key_positions[:, None, None]
        return scores.masked_fill(self._is_key(*ends), -torch.inf)


def table(is_key, length):
    return is_key(torch.arange(length)[:, None], torch.arange(length)).expand(length, -1)


@torch.no_grad()
def assert_spans_match(report, model, inputs, specs=(), rows=slice(None)):
    spans = streaming, lambda i, j: last(4)(i, j) & (i != j), lambda i, j: j == 0
    for number, ids in enumerate(inputs):
        for place, layer in enumerate(edited_run(model, ids, specs)[1]):
            for name, is_key in zip(SPANS, spans, strict=True):
                inside = table(is_key, len(ids)).expand_as(layer.A)
                on_span = layer.A * inside
                expected = {
                    "attention_to": on_span.sum(-1),
                    "write_from": (on_span @ messages(layer)).norm(dim=-1),
                    "top_key_in": inside.gather(2, layer.A.argmax(-1, keepdim=True))[..., 0].double(),
                }
                for key, by_row in expected.items():
                    found = report.per_input(key)[number, place].sel(span=name)
                    np.testing.assert_allclose(found, by_row[:, rows].mean(-1), 1e-4, 1e-6, err_msg=key)


def drawn_keys(draw, depth=2):
    """A random expression that uses `recent`, and the same as a function."""
    if depth == 0:
        n = draw.randint(1, 6)
        return hw.recent(n), last(n)
    left, is_left = drawn_keys(draw, draw.randrange(depth))
    start, step = draw.randint(0, 4), draw.randint(1, 3)
    right, is_right = draw.choice(
        [
            drawn_keys(draw, depth - 1),
            (slice(start, None, step), lambda i, j: (j >= start) & ((j - start) % step == 0)),
            ([start, step], lambda i, j: (j == start) | (j == step)),
        ]
    )
    return draw.choice(
        [
            (left & right, lambda i, j: is_left(i, j) & is_right(i, j)),
            (right | left, lambda i, j: is_left(i, j) | is_right(i, j)),
            (right & ~left, lambda i, j: ~is_left(i, j) & is_right(i, j)),
            (~(left | right), lambda i, j: ~(is_left(i, j) | is_right(i, j))),
        ]
    )


def drawn_edit(draw):
    keys, is_key = drawn_keys(draw) if draw.random() < 0.8 else (slice(0, 2), slice(0, 2))
    where = {}
    if draw.random() < 0.4:
        where["heads"] = draw.sample(range(4), 2)
    if draw.random() < 0.4:
        where["queries"] = slice(draw.randint(0, 4), None, draw.randint(1, 2))
    kind = draw.choice(["renormalize", "renormalize", "renormalize", "drop", "scale"])
    if kind == "scale":
        return hw.ScaleAttention(3.0, keys, **where), spec(kind, factor=3.0, keys=is_key, **where)
    edit = hw.Knockout(where.get("queries"), keys, mode=kind, heads=where.get("heads"))
    return edit, spec(kind, keys=is_key, **where)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_random_expressions_in_random_edits(seed):
    draw = random.Random(seed)
    model = tiny(draw.choice(["llama", "gpt2", "mistral", "gemma3", "bert"]), draw.choice(["eager", "sdpa"]))
    edits, specs = zip(*(drawn_edit(draw) for _ in range(draw.randint(1, 3))), strict=True)
    layout = draw.choice(["left", "right", "packed", "alone"])
    is_bidirectional = model.config.model_type == "bert"
    if layout == "packed" and not is_bidirectional:
        batch, places = packed([INPUTS])
    else:
        batch = padded(INPUTS[:1] if layout == "alone" else INPUTS, "left" if layout == "left" else "right")
        places = list(enumerate(batch["attention_mask"] == 1))
    try:
        with hw.intervene(model, *edits):
            logits = model(**batch).logits
    except hw.InputError as error:
        idle = next(
            own for edit, own in zip(edits, specs, strict=True) if f"{edit} selected nothing" in str(error)
        )
        assert_close(*(edited_run(model, INPUTS[0], own)[0] for own in ([idle], [])), rtol=1e-12)
    for place, ids in zip(places, INPUTS, strict=False):
        assert_close(logits[place], edited_run(model, ids, specs)[0])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("mode", ["renormalize", "drop"])
def test_every_host(host, mode):
    model = tiny("llama")
    edits = [hw.Knockout(None, STREAMING, mode=mode)]
    assert_edits_match(model, in_host(model, host), edits, [spec(mode, keys=streaming)])


@pytest.mark.parametrize("style", ["fused", "spelled_out"])
@torch.no_grad()
def test_a_hand_written_model(style):
    model, ids = written_models.Small(style), INPUTS[0]
    with hw.intervene(model, hw.Knockout(None, STREAMING, layers=0)), hw.capture(model) as capture:
        edited = model(torch.tensor([ids]))
    kept = written_models.dense_layers(model, ids)[0].A * ~table(streaming, len(ids))
    assert_close(capture[0].pattern()[0], kept / kept.sum(-1, keepdim=True))
    assert not torch.allclose(edited, model(torch.tensor([ids])), atol=1e-3)


def test_a_row_keeps_a_key_through_several_knockouts():
    """The second would leave the later rows nothing, and the third the earlier ones."""
    model = tiny("llama")
    edits = [
        hw.Knockout(None, ~hw.recent(4)),
        hw.Knockout(None, slice(3, None)),
        hw.Knockout(None, hw.recent(2) | 1),
    ]
    keys = [lambda i, j: ~last(4)(i, j), slice(3, None), lambda i, j: last(2)(i, j) | (j == 1)]
    assert_edits_match(model, model, edits, [spec("renormalize", keys=own) for own in keys])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_so_does_a_row_under_a_mask_that_differs_by_head(attention):
    model, ids = tiny("llama", attention), torch.tensor(INPUTS[:1])
    seen = torch.rand(1, 4, 9, 9, generator=torch.Generator().manual_seed(0)) < 0.4
    seen = (seen | torch.eye(9, dtype=torch.bool)).tril()
    mask = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)
    with hw.intervene(model, hw.Knockout(None, hw.recent(2)), hw.Knockout(None, ~hw.recent(5))):
        logits = model(ids, attention_mask=mask).logits
    with hw.intervene(model, ByHand(last(2)), ByHand(lambda i, j: ~last(5)(i, j))):
        assert_close(logits, model(ids, attention_mask=mask).logits)


@torch.no_grad()
def test_distance_skips_padding_between_the_tokens():
    model, (ids, _) = tiny("llama"), INPUTS
    mask = torch.tensor([[1, 1, 1, 0, 0, 1, 1, 0, 1, 1, 1, 1]])
    given = torch.zeros_like(mask).masked_scatter(mask == 1, torch.tensor(ids))
    with hw.intervene(model, hw.Knockout(None, STREAMING)):
        logits = model(given, attention_mask=mask, position_ids=(mask.cumsum(-1) - 1).clamp(min=0)).logits
    assert_close(logits[mask == 1], edited_run(model, ids, [spec("renormalize", keys=streaming)])[0])


@pytest.mark.parametrize("family", ["llama", "gemma3", "bert"])
def test_a_long_input_skips_the_masked_keys_and_keeps_its_gradient(family):
    model = tiny(family, "sdpa", max_position_embeddings=512).double()
    inputs = token_lists(300, 270)
    batch = padded(inputs, "left")
    with hw.intervene(model, hw.Knockout(None, STREAMING)):
        logits = model(**batch).logits
    assert_close(logits[1, 30:], edited_run(model, inputs[1], [spec("renormalize", keys=streaming)])[0])
    with hw.intervene(model, ByHand(streaming)):
        by_hand = model(**batch).logits
    weight = model.get_input_embeddings().weight
    assert_close(*(torch.autograd.grad(own[:, -1].square().sum(), weight)[0] for own in (logits, by_hand)))


@pytest.mark.parametrize("mode", ["renormalize", "drop", "scale"])
@torch.no_grad()
def test_it_takes_no_square_tensor(mode):
    length = 4096
    model, ids = (
        tiny("llama", "sdpa", num_hidden_layers=1, max_position_embeddings=length),
        torch.tensor(token_lists(length)),
    )
    keys = ~(hw.recent(60) | slice(0, 4))
    edit = hw.ScaleAttention(0.5, keys) if mode == "scale" else hw.Knockout(None, keys, mode=mode)
    stats = [hw.Sinks(), hw.AttentionTo({"far": keys})]
    with Work() as work, hw.intervene(model, edit, hw.Knockout(None, hw.recent(2) & ~hw.recent(1))):
        with hw.watch(model, stats=stats):
            model(ids)
        with hw.capture(model):
            model(ids)
    # One byte for each edge would be the smallest mask.
    assert work.largest < length**2 / 2


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("mode", ["renormalize", "drop"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_decoding_steps_are_joined_and_equal_one_pass(family, mode, cache, monkeypatch):
    rows, observe = [], Meter.observe_layers

    def counting(meter, forward, layers, edits):
        rows.extend(call.tokens.new for sublayer, call in layers if sublayer.layer == 0)
        observe(meter, forward, layers, edits)

    monkeypatch.setattr(Meter, "observe_layers", counting)
    model, batch = tiny(family), padded(INPUTS, "left")
    del batch["position_ids"]
    specs = [spec(mode, keys=streaming)]
    with (
        hw.intervene(model, hw.Knockout(None, STREAMING, mode=mode)),
        hw.watch(model, stats=hw.AttentionTo(SPANS), per_input=True) as probe,
    ):
        result = model.generate(
            **batch,
            max_new_tokens=7,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
            cache_implementation=cache,
        )
    assert rows == [9, 6]
    texts = [ids + row[9:-1].tolist() for ids, row in zip(INPUTS, result.sequences, strict=True)]
    for ids, logits in zip(texts, torch.stack(result.logits, 1), strict=True):
        assert_close(logits, edited_run(model, ids, specs)[0][-7:])
    assert_spans_match(probe.report(), model, texts, specs)


@torch.no_grad()
def test_a_loop_of_the_users_own_may_start_inside_the_window():
    model, (ids, _) = tiny("gpt2"), INPUTS
    cache, given = DynamicCache(), torch.tensor([ids])
    with (
        hw.intervene(model, hw.Knockout(None, STREAMING)),
        hw.watch(model, stats=hw.AttentionTo(SPANS), per_input=True) as probe,
    ):
        logits = [model(part, past_key_values=cache).logits[0] for part in given.split([2, *[1] * 7], 1)]
    specs = [spec("renormalize", keys=streaming)]
    assert_close(torch.cat(logits), edited_run(model, ids, specs)[0])
    assert_spans_match(probe.report(), model, [ids], specs)


def test_a_capture_of_an_edited_call_saves_and_patches(tmp_path):
    model, (ids, _) = tiny("llama"), INPUTS
    with (
        hw.intervene(model, hw.Knockout(None, STREAMING), hw.Knockout(None, hw.recent(1), mode="drop")),
        hw.capture(model) as capture,
    ):
        model(**padded(INPUTS, "left"))
    capture.save(tmp_path / "window.safetensors")
    loaded = hw.load_capture(tmp_path / "window.safetensors")
    specs = [spec("renormalize", keys=streaming), spec("drop", keys=last(1))]
    layers = edited_run(model, ids, specs)[1]
    for number, layer in enumerate(layers):
        assert_close(loaded[number].pattern()[0], layer.A)
    assert_edits_match(model, model, [hw.Patch(loaded, "pattern")], specs, side="right")


def test_evaluate_takes_its_shortcuts_under_a_window():
    model, inputs = tiny("llama"), token_lists(12, 7, 9)
    conditions = {f"{n}": hw.Knockout(None, ~hw.recent(n), layers=0) for n in (2, 5, 8)}
    result = hw.evaluate(model, inputs, conditions, progress=False).per_input("value")
    for number, ids in enumerate(inputs):
        for name in conditions:
            far = spec("renormalize", keys=lambda i, j, name=name: i - j >= int(name), layers=[0])
            loss = cross_entropy(edited_run(model, ids, [far])[0][:-1], torch.tensor(ids[1:]))
            np.testing.assert_allclose(result[number].sel(condition=name), loss.item(), rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "bert"])
@pytest.mark.parametrize("queries", [None, slice(-2, None)], ids=str)
def test_spans(family, queries, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 3)
    model = tiny(family)
    batch = padded(INPUTS) if family == "bert" else packed([INPUTS])[0]
    for inputs in (batch, padded(INPUTS, "left")):
        report = hw.profile(model, inputs, stats=hw.AttentionTo(SPANS, queries=queries), per_input=True)
        assert_spans_match(report, model, INPUTS, rows=queries or slice(None))


def test_a_sample_of_rows_counts_back_from_each_rows_own_position():
    model, stat = tiny("llama"), hw.AttentionTo({"near": hw.recent(3), "far": ~hw.recent(3)})
    with hw.intervene(model, hw.Knockout(None, ~hw.recent(3))):
        report = hw.profile(model, token_lists(60, 41), stats=stat, max_rows=8)
    np.testing.assert_allclose(report["attention_to"].sel(span="near"), 1, rtol=1e-5)
    assert (report["attention_to"].sel(span="far") == 0).all()


@pytest.mark.parametrize("mode", ["renormalize", "drop"])
def test_edge_effects_estimates_a_knockout_of_the_span(mode):
    model, (ids, _) = tiny("llama"), INPUTS
    spans = {"far": STREAMING}
    result = hw.edge_effects(model, [ids], metric=hw.logit_diff(7, 11), mode=mode, spans=spans, verify=0)
    run = partial(edited_run, model)
    _, layers, gradients = with_gradients(run, ids, lambda logits: logits[-1, 7] - logits[-1, 11])
    for number, (layer, g) in enumerate(zip(layers, gradients, strict=True)):
        rows = enumerate(table(streaming, len(ids)))
        expected = sum(change_without(layer, g, keys, mode)[:, row] for row, keys in rows)
        assert_near(result["span_effect"][number, :, 0], expected)


@pytest.mark.parametrize(
    ("use", "place"),
    [
        (lambda keys: hw.Knockout(keys, 0), "queries"),
        (lambda keys: hw.Sinks(queries=keys), "queries"),
        (lambda keys: hw.AblateSink(keys), "target"),
        (lambda keys: hw.each([keys, 0]), "an entry of hw.each"),
        (lambda keys: hw.Knockout(None, {"paper": keys}), "keys"),
        (lambda keys: keys.first, ".first"),
        (lambda keys: keys.last, ".last"),
    ],
)
def test_it_is_refused_where_there_is_no_query(use, place):
    with pytest.raises(hw.InputError, match=f"different keys for each query, and {place} has no query"):
        use("prompt" & ~hw.recent(3))


@pytest.mark.parametrize("n", [0, -1, 2**63, 2.0, True, None, [3], "3"], ids=repr)
def test_n_is_a_positive_whole_number(n):
    with pytest.raises((hw.InputError, TypeError), match=r"hw\.recent"):
        hw.recent(n)


def test_a_window_that_covers_every_input_is_an_error():
    model = tiny("llama")
    edit = hw.Knockout(None, ~hw.recent(9))
    with pytest.raises(hw.InputError, match="no input is long enough"), hw.intervene(model, edit):
        model(**padded(INPUTS))


def test_it_needs_a_sequence():
    edit, ids = hw.Knockout(None, STREAMING), torch.tensor(INPUTS[:1])
    (graph,) = random_graphs(6)
    cases = [
        (tiny("t5"), {"input_ids": ids, "decoder_input_ids": ids}, "cross-attention"),
        (tiny("vit"), {"pixel_values": torch.randn(1, 3, 12, 12)}, "patches"),
        # Its patches are shuffled, so their layout is unknown.
        (build("ViTMAEModel", **FAMILIES["vit"][1]), {"pixel_values": torch.randn(1, 3, 12, 12)}, "patches"),
        (Net("gat"), {name: graph[name] for name in ("x", "edge_index", "edge_attr")}, "nodes"),
    ]
    for model, inputs, cause in cases:
        with pytest.raises(hw.NotApplicableError, match=cause), hw.intervene(model, edit):
            model(**inputs)


@pytest.mark.parametrize("edits", [[], [Flatten()]], ids=["plain", "after a pattern edit"])
def test_energy_and_transport_over_recent_keys(edits):
    model, specs = tiny("llama"), [spec("pattern", function=flattened) for _ in edits]
    stats = [hw.Energy(keys=~STREAMING), hw.Transport(keys=~STREAMING)]
    with hw.intervene(model, hw.Temperature(1.0), *edits):
        report = hw.profile(model, INPUTS, stats=stats, per_input=True)
    for number, ids in enumerate(INPUTS):
        for place, layer in enumerate(edited_run(model, ids, specs)[1]):
            with torch.no_grad():
                kept = replace(layer.dense(), A=layer.A * ~table(streaming, len(ids)))
                expected = reference.layer_statistics(kept)
            for key in reference.TRANSPORT + reference.ENERGY:
                np.testing.assert_allclose(
                    report.per_input(key)[number, place], expected[key], 1e-4, 1e-6, err_msg=key
                )


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_distance_counts_the_tokens_that_a_cache_has_evicted(attention):
    """Each layer and KV head keeps tokens of its own, so that no key's index says how far back it is."""
    model, ids = tiny("llama", attention), torch.tensor(token_lists(16))
    kept = torch.tensor([[[0, 3, 8, 11], [0, 7, 9, 10]], [[1, 2, 6, 9], [1, 2, 6, 9]]])

    def decode(edit):
        with hw.watch(model, stats=hw.Sinks()):
            cache = model(ids[:, :12]).past_key_values
        for layer, own in zip(cache.layers, kept, strict=True):
            index = own[None, :, :, None]
            layer.keys, layer.values = (t.take_along_dim(index, 2) for t in (layer.keys, layer.values))
        stat = hw.AttentionTo({"near": hw.recent(5), "ring": hw.recent(6) & ~hw.recent(5)})
        with hw.intervene(model, edit), hw.watch(model, stats=stat) as probe, hw.capture(model) as run:
            steps = [
                model(ids[:, [place]], position_ids=torch.tensor([[place]]), past_key_values=cache).logits
                for place in range(12, 16)
            ]
        return torch.cat(steps), probe.report()["attention_to"], run.calls

    logits, on_spans, calls = decode(hw.Knockout(None, ~hw.recent(6)))
    assert_close(logits, decode(ByHand(lambda i, j: i - j >= 6))[0])
    np.testing.assert_allclose(on_spans.sum("span"), 1, rtol=1e-5)
    assert (on_spans.sel(span="ring") > 0).all()
    # At position 12 the window begins at 7, which leaves this layer only token 9 and the query.
    first = calls[0][1]
    assert first.key_positions[0, first.pattern()[0, 0, 0] > 0].tolist() == [9, 12]
