import head_reference as dense
import numpy as np
import pytest
import reference
import torch
from edit_cases import CASES
from edit_reference import edited_run
from hypothesis import given
from hypothesis import strategies as st
from models import HOSTS, TEXT_FAMILIES, in_host, logits_of, packed, padded, tiny, token_lists
from synthetic import LargestTensor

import headwalk as hw
from headwalk.engine import tiles

pytestmark = pytest.mark.filterwarnings("ignore:.*empty input")
INPUTS = [[5, 9, 7, 5, 12, 13, 3, 14, 15, 16, 17, 18, 19, 7], [8, 4, 7, 4, 6], [11, 3, 21, 22, 23, 24, 25]]
OWN = [[2, 3], [1], []]


def stats(per_query=False, **options):
    spans = {
        "first": 0,
        "sevens": hw.matching(7),
        "own": hw.each(OWN),
        "rest": ~hw.matching(7) & slice(1, None),
    }
    return [
        hw.AttentionTo(spans, per_query=per_query, **options),
        *(kind(**options) for kind in (hw.HeadWrites, hw.Received, hw.MaxLogit)),
    ]


def spans_of(number, ids):
    sevens = [place for place, token in enumerate(ids) if token == 7]
    return [[0], sevens, OWN[number], [place for place in range(1, len(ids)) if place not in sevens]]


def expected(model, inputs=INPUTS, rows=lambda number, ids: None, edits=()):
    return [dense.of_input(model, ids, spans_of(n, ids), rows(n, ids), edits) for n, ids in enumerate(inputs)]


@pytest.mark.parametrize(
    "family, host",
    [(family, "transformers") for family in TEXT_FAMILIES]
    + [(family, host) for family in ("gpt2", "llama", "gemma2", "gpt_oss") for host in HOSTS[1:]],
)
def test_every_key_matches_the_dense_reference(monkeypatch, family, host):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 3)
    model = tiny(family)
    hosted = in_host(model, host)
    with hw.watch(hosted, stats=stats(), per_input=True) as probe:
        logits_of(hosted, padded(INPUTS, "left"))
    dense.assert_matches(probe.report(), expected(model))
    assert probe.report()["span"].values.tolist() == ["first", "sevens", "own", "rest"]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("by", ["positions", "mask"])
def test_packed_documents_are_inputs(host, by):
    model = tiny("llama")
    hosted = in_host(model, host)
    with hw.watch(hosted, stats=stats(), per_input=True) as probe:
        logits_of(hosted, packed([INPUTS] if by == "positions" else [INPUTS[:1], INPUTS[1:]], by)[0])
    dense.assert_matches(probe.report(), expected(model))


@pytest.mark.parametrize("batch_size", [1, 2, None])
@pytest.mark.parametrize("form", ["list", "stream", "padded", "packed"])
def test_profile_gives_the_same_however_it_splits_the_inputs(form, batch_size):
    model = tiny("gpt2")
    inputs = {
        "list": INPUTS,
        "stream": iter(INPUTS),
        "padded": [padded(INPUTS[:1]), padded(INPUTS[1:], "left")],
        "packed": packed([INPUTS])[0],
    }[form]
    chosen = stats(queries=hw.each([slice(4, None), -1, [0, 5]]))
    report = hw.profile(model, inputs, stats=chosen, batch_size=batch_size, per_input=True, progress=False)
    dense.assert_matches(report, expected(model, rows=lambda n, ids: [list(range(4, 14)), [4], [0, 5]][n]))


def generated(model, hosted, chosen, how, **options):
    """The report, and each input with the generated tokens that were run."""
    batch = padded(INPUTS, "left")
    del batch["position_ids"]
    with hw.watch(hosted, stats=chosen, per_input=True, **options) as probe:
        if how == "step by step":
            hook = model.get_decoder().register_forward_pre_hook(lambda *_: None, with_kwargs=True)
        if how == "bridge":
            tokens = hosted.generate(
                batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=6, do_sample=False,
                stop_at_eos=False, verbose=False,
            )  # fmt: skip
        else:
            cache = "static" if how == "static" else None
            tokens = model.generate(**batch, max_new_tokens=6, do_sample=False, cache_implementation=cache)
        if how == "step by step":
            hook.remove()
    return probe.report(), [ids + new[-6:-1].tolist() for ids, new in zip(INPUTS, tokens, strict=True)]


@pytest.mark.parametrize("how", ["blocks", "step by step", "static", "bridge"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("queries", [None, "generated"])
def test_they_follow_generation(family, how, queries):
    model = tiny(family)
    hosted = in_host(model, "bridge" if how == "bridge" else "transformers")
    report, texts = generated(model, hosted, stats(queries=queries), how)
    rows = lambda n, ids: queries and list(range(len(INPUTS[n]), len(ids)))  # noqa: E731
    dense.assert_matches(report, expected(model, texts, rows))


@pytest.mark.parametrize("how", ["blocks", "step by step"])
def test_per_query_gives_each_generated_token_at_its_own_position(how):
    model = tiny("llama")
    stat = hw.AttentionTo({"prompt": "prompt", "answer": "generated"}, per_query=True, queries="generated")
    report, texts = generated(model, model, stat, how, max_rows=2)
    assert report["query"].values.tolist() == [*range(5, 12), *range(14, 19)]
    for number, (prompt, ids) in enumerate(zip(INPUTS, texts, strict=True)):
        new = list(range(len(prompt), len(ids)))
        by_layer = [
            dense.span_rows(one, [list(range(len(prompt))), new]) for one in edited_run(model, ids, [])[1]
        ]
        for key in report:
            own = report.per_input(key).sel(input=number).dropna("query")
            assert own["query"].values.tolist() == new
            rows = torch.stack([layer[key][..., new] for layer in by_layer]).detach()
            np.testing.assert_allclose(own, rows, rtol=1e-4, atol=1e-6)
    assert report.count("attention_to").sel(query=[5, 7]).values[0, 0, 0].tolist() == [1, 2]
    assert report.protocol["notes"] == []


def test_a_row_stops_counting_at_its_eos():
    model, batch = tiny("llama"), padded(INPUTS, "left")
    free = model.generate(**batch, max_new_tokens=6, do_sample=False)[:, -6:].tolist()
    eos = free[1][2]
    with hw.watch(model, stats=stats(), per_input=True) as probe:
        model.generate(**batch, max_new_tokens=6, do_sample=False, eos_token_id=eos)
    texts = [ids + new[: new.index(eos) if eos in new else 5] for ids, new in zip(INPUTS, free, strict=True)]
    dense.assert_matches(probe.report(), expected(model, texts))


@pytest.mark.parametrize(
    "case",
    [
        "own scores",
        "own pattern and states",
        "drop a whole row",
        "scale attention",
        "low rank",
        "temperature",
    ],
)
@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_they_describe_the_edited_run(case, host):
    model, (edits, specs) = tiny("llama"), CASES[case]
    hosted = in_host(model, host)
    with hw.intervene(hosted, *edits), hw.watch(hosted, stats=stats(), per_input=True) as probe:
        logits_of(hosted, padded(INPUTS))
    dense.assert_matches(probe.report(), expected(model, edits=specs))


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16(autocast):
    model = tiny("llama").bfloat16()
    running = tiny("llama").bfloat16().float() if autocast else model
    with torch.autocast("cpu", enabled=autocast), hw.watch(running, stats=stats()) as probe:
        running(**padded(INPUTS))
    values = expected(model)
    # A near tie may tip a row's top key.
    dense.assert_matches(probe.report(), values, 2**-3, [key for key in values[0] if key != "top_key_in"])


def test_positions_and_maxima_merge_save_and_sweep(tmp_path):
    model, chosen = (
        tiny("gpt2"),
        [hw.Received(), hw.MaxLogit(), hw.AttentionTo({"a": 1}, per_query=True, queries=-1)],
    )
    whole, *parts = (
        hw.profile(model, inputs, stats=chosen, per_input=True, progress=False)
        for inputs in (INPUTS[::-1], INPUTS[2:], INPUTS[1:2], INPUTS[:1])
    )
    hw.Report.merge(*parts).save(tmp_path / "merged.json")
    merged = hw.Report.load(tmp_path / "merged.json")
    assert merged["query"].values.tolist() == [4, 6, 13]
    for name in whole.data:
        np.testing.assert_allclose(merged.data[name], whole.data[name], rtol=1e-4, atol=1e-6, err_msg=name)
    assert merged.stderr("max_logit").isnull().all()
    np.testing.assert_array_equal(whole.by_size("max_logit", 1)["mean"][0], whole["max_logit"])
    assert f"{float(whole['max_logit'][0].max()):.3f}" in repr(whole)
    sweep = hw.length_sweep(model, INPUTS, lengths=[3, 5], stats=chosen, progress=False)
    assert sweep.count("received").sel(layer=0, head=0).values.tolist() == [[3, 3, 3, 0, 0], [3] * 5]


def test_sampled_rows_estimate_the_means_and_leave_the_rest_exact():
    model, inputs = tiny("llama"), token_lists(60, 50, 55)
    exact, sampled = (
        hw.profile(model, inputs, stats=stats(), max_rows=n, progress=False) for n in (None, 24)
    )
    reference.assert_same(exact, sampled, ["received", "received_per_query", "max_logit"])
    for key in ("attention_to", "write_from", "head_write", "head_energy"):
        is_near = abs(sampled[key] - exact[key]) <= 4 * sampled.sampling_error(key) + 1e-6
        assert is_near.mean() > 0.9 and sampled.sampling_error(key).max() > 0


def test_head_alignment_averages_to_the_layers():
    report = hw.profile(tiny("gpt2"), INPUTS, stats=[hw.HeadWrites(), hw.Energy()], progress=False)
    np.testing.assert_allclose(
        report["head_alignment"].mean("head"), report["transport_alignment"], rtol=1e-4
    )


def test_a_tie_gives_each_row_one_top_key():
    model = tiny("llama")
    model.model.layers[0].self_attn.q_proj.weight.data.zero_()
    stat = hw.AttentionTo({"first": 0, "rest": slice(1, None)})
    top = hw.profile(model, INPUTS, stats=stat, layers=0, progress=False)["top_key_in"]
    assert top.values[0].tolist() == [[1, 0]] * 4


@pytest.mark.parametrize("late", [False, True])
def test_attention_is_still_given_where_there_is_no_transport(late):
    model = tiny("llama")
    for layer in model.model.layers if late else ():
        layer.self_attn.o_proj.register_forward_pre_hook(lambda module, args: args[0].sin())
    edit = hw.Temperature(1.0) if late else hw.AblateHeads([1], queries=-1)
    with pytest.warns(hw.HeadwalkWarning, match="write_from is NaN in layers"), hw.intervene(model, edit):
        report = hw.profile(
            model, INPUTS, stats=[hw.AttentionTo({"a": 0}), hw.Sinks()], examples=2, progress=False
        )
    np.testing.assert_allclose(report["attention_to"][..., 0], report["first_token_score"], rtol=1e-5)
    assert report["write_from"].isnull().all() and report.top("write_from") == []
    assert report.top_inputs("write_from", (1, 0)).empty


@pytest.mark.filterwarnings("error::headwalk.HeadwalkWarning")
def test_a_span_that_some_inputs_lack_has_the_mean_of_those_that_have_it():
    model, stat = tiny("gpt2"), hw.AttentionTo({"sevens": hw.matching(7), "first": 0})
    whole, having = (hw.profile(model, inputs, stats=stat) for inputs in (INPUTS, INPUTS[:2]))
    for key in ("attention_to", "write_from", "top_key_in"):
        np.testing.assert_allclose(whole[key].sel(span="sevens"), having[key].sel(span="sevens"), rtol=1e-5)
        assert whole.count(key)[0, 0].values.tolist() == [2, 3]


@pytest.mark.parametrize("kind", [hw.Energy, hw.Transport])
def test_keys_that_some_inputs_lack_give_the_mean_of_those_that_have_them(kind):
    model, stat = tiny("gpt2"), kind(keys=hw.matching(7))
    whole, having = (hw.profile(model, inputs, stats=stat) for inputs in (INPUTS, INPUTS[:2]))
    for key in having:
        np.testing.assert_allclose(whole[key], having[key], rtol=1e-5, atol=1e-7, err_msg=key)
        assert (whole.count(key) == 2).all()


def test_none_builds_a_whole_pattern():
    model, ids = tiny("llama", max_position_embeddings=4096), torch.tensor(token_lists(2048))
    chosen = [hw.AttentionTo({"a": 0, "b": hw.matching(7)}, per_query=True), *stats()[1:]]
    with torch.no_grad(), hw.watch(model, stats=chosen, examples=2), LargestTensor() as largest:
        model(ids)
    assert largest.size <= 2048**2 * 4 / 2


def without_keys(layer, keys, rows):
    """The edge statistics, over the edges to `keys` alone."""
    kept = torch.isin(torch.arange(len(layer.x)), torch.tensor(keys))
    one = reference.DenseLayer(layer.A * kept, layer.x, layer.V, layer.U, layer.b_V, None, ends=layer.ends)
    return reference.layer_statistics(one, rows=rows)


@given(
    family=st.sampled_from(["gpt2", "llama", "gpt_oss"]),
    host=st.sampled_from(["transformers", "bridge"]),
    case=st.sampled_from([None, "own pattern and states", "drop first"]),
    backend=st.sampled_from(["auto", "torch"]),
    first_row=st.sampled_from([0, 4]),
)
def test_transport_and_energy_leave_out_keys(family, host, case, backend, first_row):
    model, (edits, specs) = tiny(family), CASES[case] if case else ([hw.Temperature(1.0)], [])
    hosted, options = (
        in_host(model, host),
        dict(keys=~hw.matching(7) & slice(1, None), queries=slice(first_row, None)),
    )
    chosen = [
        hw.Transport(**options),
        hw.Energy(**options),
        hw.Energy(prefix="whole_", queries=options["queries"]),
    ]
    with (
        hw.intervene(hosted, *edits),
        hw.watch(hosted, stats=chosen, backend=backend, per_input=True) as probe,
    ):
        logits_of(hosted, padded(INPUTS))
    for number, ids in enumerate(INPUTS):
        rows, report = list(range(first_row, len(ids))), probe.report()
        for place, layer in enumerate(edited_run(model, ids, specs)[1]):
            with torch.no_grad():
                some, whole = (
                    without_keys(layer, keys, rows) for keys in (spans_of(number, ids)[3], range(len(ids)))
                )
            found = {key: some[key] for key in reference.TRANSPORT + reference.ENERGY}
            for key, value in (found | {"whole_" + key: whole[key] for key in reference.ENERGY}).items():
                np.testing.assert_allclose(
                    report.per_input(key)[number, place], value, 1e-4, 1e-6, err_msg=key
                )


def test_keys_and_their_complement_add_up_through_generation():
    model = tiny("gpt2")
    chosen = [hw.Energy(), hw.Energy(keys="prompt", prefix="a_"), hw.Energy(keys="generated", prefix="b_")]
    report = generated(model, model, chosen, "blocks")[0]
    for key in reference.ENERGY:
        np.testing.assert_allclose(report["a_" + key] + report["b_" + key], report[key], rtol=1e-4)
        assert (report["b_" + key] != 0).all()
