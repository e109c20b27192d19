import copy
import re
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from circuit_cases import (
    INPUTS,
    METRIC,
    QUIET,
    RIGHT,
    SOURCES,
    WRONG,
    assert_edge_effects_match,
    assert_patch_heads_matches,
    dense_metric,
    dense_patches,
)
from circuit_reference import SITES, assert_edges_match, assert_near, edge_estimates, estimated_patches
from edit_cases import Boost, Flatten, boosted, random_routing, spec
from edit_reference import edited_run
from folders import FIXTURES
from graph_models import Net, dense_run, random_graphs
from hypothesis import given
from hypothesis import strategies as st
from models import (
    HOSTS,
    attachments,
    bridge,
    in_host,
    packed,
    padded,
    tiny,
    tiny_tokenizer,
    token_lists,
    words,
)
from reference import assert_same
from torch_geometric.utils import scatter

import headwalk as hw
from headwalk.engine import tiles

MODES = ["renormalize", "drop"]
by_gradient = partial(hw.patch_heads, metric=METRIC, sites=SITES, method="gradient", verify=0, **QUIET)
# These tests are of the estimates, in the mode that is harder to get right. test_checked_estimates.py has the defaults.
edge_effects = partial(hw.edge_effects, metric=METRIC, mode="renormalize", verify=0, **QUIET)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_both_experiments_match_in_every_host(family, host):
    model = tiny(family)
    hosted = in_host(model, host)
    for method in ("exact", "gradient"):
        assert_patch_heads_matches(family, hosted, method)
    for mode in MODES:
        assert_edge_effects_match(model, hosted, mode)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mistral", "qwen3", "olmo2", "neox", "bert"])
def test_the_estimates_match_in_other_families(family):
    model = tiny(family)
    assert_patch_heads_matches(family, model, "gradient")
    for mode in MODES:
        assert_edge_effects_match(model, model, mode)


@pytest.mark.parametrize("family", ["bloom", "falcon_alibi", "gptj", "deepseek", "qwen3_5"])
def test_the_last_layers_estimate_is_exact_for_a_metric_that_is_linear_in_z(family):
    """For families that the dense reference cannot run."""
    model, seen = tiny(family), {}
    projections = [
        m for name, m in model.named_modules() if name.endswith(("o_proj", "out_proj", "ion.dense"))
    ]
    projections[-1].register_forward_hook(lambda module, args, output: seen.update(output=output))
    # The final norm is of no use here, and BLOOM would add to this output in place.
    options = dict(metric=lambda logits, batch: seen["output"][:, 3:5, 0].sum(1), layers=-1, **QUIET)
    estimate, exact = (
        hw.patch_heads(model, INPUTS, SOURCES, sites=SITES, method=method, **options).per_input("effect")
        for method in ("gradient", "exact")
    )
    assert_near(estimate, exact)
    edges = hw.edge_effects(model, INPUTS, mode="renormalize", top=4, **options).edges
    assert_near(edges["effect"], edges["exact"])


def test_a_vit():
    model, images = tiny("vit"), torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    run, result = (
        partial(edited_run, model),
        by_gradient(model, images[:2], images[2:], metric=hw.logit_diff(0, 1)),
    )
    edges = edge_effects(model, images[:2], metric=hw.logit_diff(0, 1), verify=1).edges
    for number in range(2):
        expected = estimated_patches(
            run, images[number], images[2 + number], lambda logits: logits[0] - logits[1]
        )
        assert_near(result.per_input("effect")[number], expected)
        expected = edge_estimates(run, images[number], lambda logits: logits[0] - logits[1], "renormalize")[0]
        assert_edges_match(edges.query("input == @number"), expected)


@pytest.mark.parametrize("kind", ["gat", "gatv2", "transformer_edges", "gps", "own_dense", "own_sparse"])
def test_graph_models(kind):
    net, graphs = Net(kind), random_graphs(6, 8)
    twins = [copy.copy(graph) for graph in graphs]
    for twin in twins:
        twin.x = twin.x.flip(0)
    options = dict(metric=lambda nodes, batch: scatter(nodes[:, 0], batch.batch))
    run, metric = partial(dense_run, net, grad=True), lambda nodes: nodes[:, 0].sum()
    patched = by_gradient(net, graphs, twins, sites=SITES[:3], verify=1, **options).per_input("effect")
    for number, graph in enumerate(graphs):
        assert_near(patched[number], estimated_patches(run, graph, twins[number], metric, SITES[:3]))
        for mode in MODES:
            result = edge_effects(net, graphs, mode=mode, spans={"two": [1, 2]}, verify=1, **options)
            edges, of_spans = edge_estimates(run, graph, metric, mode, [[1, 2]])
            assert_edges_match(table := result.edges.query("input == @number"), edges)
            assert_near(result.per_input("span_effect")[number], of_spans.sum(2))
            edge = next(table.dropna().itertuples())
            knockout = spec(
                mode, layers=[edge.layer], heads=[edge.head], queries=[edge.query], keys=[edge.key]
            )
            assert_near(edge.exact, (metric(run(graph, [knockout])[0]) - metric(run(graph)[0])).item())
    if kind != "gps":
        with pytest.raises(hw.NotApplicableError, match="not a product of q and k"):
            by_gradient(net, graphs, twins, sites="q", **options)


def test_parallel_edges_are_knocked_out_together():
    net, (graph,) = Net("gat"), random_graphs(6)
    del net.layers[1]
    graph.edge_index, graph.edge_attr = graph.edge_index.repeat(1, 2)[:, 5:], graph.edge_attr.repeat(2, 1)[5:]
    metric = lambda nodes, batch: nodes[:, 0].atanh().sum()  # noqa: E731
    for mode in MODES:
        edges = edge_effects(net, [graph], metric=metric, mode=mode, top=8, verify=8).edges
        assert_near(edges["effect"], edges["exact"], rtol=1e-3)


def test_an_encoder_decoder_reads_its_decoders_last_token():
    model = tiny("t5")
    labels = torch.tensor([[5, 6, 7], [8, 9, -100]])
    inputs, sources = ({**padded(side), "labels": labels} for side in (INPUTS, SOURCES))
    del inputs["position_ids"], sources["position_ids"]
    with torch.no_grad():
        logits = model(**inputs).logits
    result = by_gradient(model, inputs, sources, verify=2)
    assert_near(result.per_input("baseline"), [dense_metric(0)(logits[0]), dense_metric(1)(logits[1, :2])])
    cross = edge_effects(model, inputs, layers=3, verify=1)
    assert cross.edges["query"].max() == 2 and cross.edges["key"].max() > 2
    assert all(query[0] == "decoder" and isinstance(key, int) for key, query, _ in cross.to_networkx().edges)
    with pytest.raises(hw.InputError, match="a decoder needs labels"):
        edge_effects(model, INPUTS)


@given(st.sampled_from([1, 30, 1000]), st.sampled_from(MODES), st.integers(0, 20))
def test_saturated_rows_and_any_tiling(sharpness, mode, seed):
    """At the highest sharpness all but a row's top key underflow in fp32."""
    model, (ids,) = SMALL, token_lists(7, seed=seed)
    with pytest.MonkeyPatch.context() as patch, hw.intervene(model, hw.Temperature(1 / sharpness, layers=1)):
        patch.setattr(tiles, "MAX_CPU_TILE_ROWS", 1 + seed % 4)
        result = edge_effects(
            model, [ids], metric=hw.logit_diff(7, WRONG), mode=mode, layers=1, top=6, spans={"s": [0, 1, 2]}
        )
    edits = [spec("temperature", t=1 / sharpness, layers=[1])]
    edges, of_spans = edge_estimates(
        partial(edited_run, model), ids, dense_metric(0), mode, [[0, 1, 2]], edits
    )
    edges[0] = 0
    assert_edges_match(result.edges, edges)
    assert_near(result["span_effect"][0], of_spans[1].sum(1), floor=np.abs(edges).max() * 10)


SMALL = tiny("llama").double()


def test_heads_rows_and_batches_can_be_chosen():
    model, run = tiny("llama"), partial(edited_run, tiny("llama"))
    where = {"heads": [(0, 1), (1, 2), (1, 3)], "queries": hw.each([[2, 8], 4])}
    result = by_gradient(model, iter(INPUTS), iter(SOURCES), batch_size=1, **where)
    edges = edge_effects(model, iter(INPUTS), batch_size=1, top=1000, spans={"first": 0}, **where)
    chosen = np.zeros((2, 4), bool)
    chosen[0, 1] = chosen[1, 2:] = True
    for number, rows in enumerate(([2, 8], [4])):
        expected = estimated_patches(run, INPUTS[number], SOURCES[number], dense_metric(number), queries=rows)
        np.testing.assert_array_equal(result["effect"].notnull()[0], chosen)
        assert_near(result.per_input("effect").values[number][:, chosen], expected[:, chosen])
        expected, of_spans = edge_estimates(run, INPUTS[number], dense_metric(number), "renormalize", [[0]])
        expected = expected * (chosen[..., None] & np.isin(range(len(INPUTS[number])), rows))[..., None]
        assert_edges_match(table := edges.edges.query("input == @number"), expected)
        assert len(table) == (np.abs(expected) > 1e-12).sum()
        assert_near(
            edges.per_input("span_effect").values[number][chosen], of_spans[:, :, rows].sum(2)[chosen]
        )


def test_packed_and_left_padded_batches_give_the_same():
    model = tiny("llama")
    patches, edges = by_gradient(model, INPUTS, SOURCES), edge_effects(model, INPUTS, verify=1).edges
    for inputs, sources in ((packed([INPUTS])[0], packed([SOURCES])[0]), (padded(INPUTS, "left"), SOURCES)):
        assert_near(by_gradient(model, inputs, sources)["effect"], patches["effect"])
        assert_near(
            edge_effects(model, inputs, verify=1).edges.iloc[:, :7].fillna(0), edges.iloc[:, :7].fillna(0)
        )
    # A forward= that packs the batch itself.
    batch, places = packed([INPUTS])
    metric = lambda logits, _: torch.stack([dense_metric(n)(logits[place]) for n, place in enumerate(places)])  # noqa: E731
    own = edge_effects(model, INPUTS, metric=metric, forward=lambda model, _: model(**batch), verify=1)
    assert_near(own.edges.iloc[:, :7].fillna(0), edges.iloc[:, :7].fillna(0))


def test_verify_runs_the_largest_and_restored_is_a_ratio_of_means():
    model = tiny("llama")
    result = by_gradient(model, INPUTS, SOURCES, verify=3, batch_size=1)
    run = result["exact"].notnull().values
    assert (
        run.sum() == 3 and abs(result["effect"].values[run]).min() >= abs(result["effect"].values[~run]).max()
    )
    assert_near(result.per_input("exact").values[:, run], dense_patches("llama", "exact")[:, run])
    effects, gaps = (
        np.where(run, result.per_input("exact"), result.per_input("effect")),
        (result.per_input("source") - result.per_input("baseline")).values,
    )
    ratio = effects.mean(0) / gaps.mean()
    assert_near(result["restored"], ratio)
    # Only a gap that is clear of zero gives an error, so scale the two gaps to 1 and 1.2.
    scales = np.array([1, 1.2]) / gaps
    clear = by_gradient(model, INPUTS, SOURCES, metric=lambda *both: METRIC(*both) * torch.tensor(scales))
    scaled = dense_patches("llama", "gradient") * scales[:, None, None, None]
    residuals = scaled - scaled.mean(0) / 1.1 * np.array([1, 1.2])[:, None, None, None]
    assert_near(clear.stderr("restored"), residuals.std(0, ddof=1) / 2**0.5 / 1.1)
    assert result.top("effect", 1, site="v")[0] == np.unravel_index(effects.mean(0)[2].argmax(), (2, 4))
    with pytest.warns(hw.HeadwalkWarning, match="restored is not defined"):
        same = by_gradient(model, INPUTS, INPUTS)
    assert not same["effect"].any() and same["restored"].isnull().all()


def test_the_estimates_describe_the_model_under_other_edits():
    model, run = tiny("llama"), partial(edited_run, tiny("llama"))
    edits = [Boost(2.0), hw.AblateHeads([1], layers=0), hw.LowRankOV(2)]
    specs = [spec("scores", function=boosted), spec("heads", heads=[1], layers=[0]), spec("low_rank", rank=2)]
    for hosted in (model, bridge(model)):
        with hw.intervene(hosted, edits):
            result = edge_effects(hosted, INPUTS, top=30)
        assert_edges_match(
            result.edges.query("input == 0"),
            edge_estimates(run, INPUTS[0], dense_metric(0), "renormalize", edits=specs)[0],
        )
        assert "Boost" in result.protocol["edits"][0]
        with hw.intervene(hosted, Flatten()):
            with pytest.raises(hw.NotApplicableError, match=r"after the softmax.*mode='drop'"):
                edge_effects(hosted, INPUTS)
            edge_effects(hosted, INPUTS, mode="drop")
    with (
        pytest.raises(hw.NotApplicableError, match="CrossHeadRouting"),
        hw.intervene(model, random_routing(model)[0]),
    ):
        edge_effects(model, INPUTS)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("learns", [True, False])
def test_no_trace_is_left(mode, learns):
    model = tiny("llama").requires_grad_(learns).train()
    before, expected = attachments(model), dense_patches("llama", "gradient")
    with mode():
        assert_near(by_gradient(model, INPUTS, SOURCES).per_input("effect"), expected)
        assert len(edge_effects(model, INPUTS).edges) == 40
    assert attachments(model) == before and model.training
    assert all(p.grad is None and p.requires_grad == learns for p in model.parameters())


def test_half_precision_is_close():
    model = tiny("llama")
    result = by_gradient(copy.deepcopy(model).bfloat16(), INPUTS, SOURCES, verify=1)
    assert_near(result.per_input("effect"), dense_patches("llama", "gradient"), rtol=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(
            by_gradient(model, INPUTS, SOURCES).per_input("effect"),
            dense_patches("llama", "gradient"),
            rtol=0.1,
        )


@pytest.mark.parametrize("mode", MODES)
def test_top_edges_become_knockouts_and_a_graph(mode):
    model = tiny("llama")
    result = edge_effects(
        model, [INPUTS[0], [], INPUTS[1]], metric=hw.logit_diff([7, 3, 20], WRONG), mode=mode
    )
    for number, row in ((0, 0), (2, 1)):
        table = result.edges.query("input == @number").head(12)
        specs = [
            spec(mode, layers=[e.layer], heads=[e.head], queries=[e.query], keys=[e.key])
            for e in table.itertuples()
        ]
        expected = dense_metric(row)(edited_run(model, INPUTS[row], specs)[0]).item()
        with hw.intervene(model, result.knockouts(table, input=number)):
            assert_near(dense_metric(row)(model(torch.tensor([INPUTS[row]])).logits[0]).item(), expected)
        with hw.intervene(model, result.knockouts(12)):
            again = edge_effects(model, [INPUTS[0], [], INPUTS[1]], metric=hw.logit_diff([7, 3, 20], WRONG))
        assert_near(again.per_input("baseline")[row], expected)
    graph, edge = result.to_networkx(input=2), next(result.edges.query("input == 2").itertuples())
    assert isinstance(graph, nx.MultiDiGraph) and graph.number_of_edges() == 20
    assert graph[edge.key][edge.query][f"{edge.layer}.{edge.head}"]["effect"] == edge.effect
    assert graph.nodes[edge.key]["token"] == str(INPUTS[1][edge.key])


def test_logit_diff_takes_strings_and_serves_other_experiments():
    model, tokenizer = tiny("llama"), tiny_tokenizer()
    texts, metric = list(map(words, INPUTS)), hw.logit_diff(["w7", " w20"], "w11")
    expected = edge_effects(model, INPUTS).per_input("baseline")
    assert_near(
        edge_effects(model, texts, metric=metric, tokenizer=tokenizer).per_input("baseline"), expected
    )
    ablation = hw.sink_ablation(model, texts, metric=metric, tokenizer=tokenizer, **QUIET)
    assert_near(ablation.per_input("clean"), expected)
    assert ablation.protocol["metric"] == "logit_diff(['w7', ' w20'], 'w11')"
    for side in ("left", "right"):
        batch = padded(INPUTS, side)
        assert_near(
            hw.logit_diff(torch.tensor(RIGHT), WRONG)(model(**batch).logits, batch).detach(), expected
        )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sources": token_lists(9, 6)}, r"Input 1 has 5 tokens, but its source has 6.* They are 'w\d+\|w"),
        ({"sources": [SOURCES[0], []]}, "Input 1 has 5 tokens, but its source has 0"),
        ({"sources": SOURCES[:1]}, "2 inputs but 1 sources"),
        ({"sources": padded(SOURCES), "batch_size": 1}, "in the same form"),
        (
            {"metric": hw.logit_diff(["w7", "w8 w9"], 4)},
            r"right answer for input 1, 'w8 w9', is 2 tokens: \['w8', 'w9'\]",
        ),
        (
            {"metric": hw.logit_diff(4, "zebra")},
            "wrong answer, 'zebra', is not in the tokenizer's vocabulary",
        ),
        ({"metric": hw.logit_diff([4, 61], 5)}, "right answer for input 1 has id 61"),
        ({"metric": hw.logit_diff([4, 5, 6], 7)}, "3 answers, but there are 2 inputs"),
        ({"metric": lambda logits, batch: logits[:, 2].argmax(-1)}, "metric for input 0 has no gradient"),
        ({"metric": lambda logits, batch: logits[:, 2, 0].detach()}, "metric for input 0 has no gradient"),
        ({"metric": lambda logits, batch: logits[:, 2, 0].round()}, "gradient is zero for input 0"),
        (
            {"metric": lambda logits, batch: (logits[:, 0, 0] * torch.tensor([1, 0])).abs().sqrt()},
            "gradient is NaN or infinite for input 1",
        ),
        (
            {"metric": lambda logits, batch: logits[:, 0, 0] / torch.tensor([1, 0])},
            "metric is NaN or infinite for input 1",
        ),
        ({"metric": lambda logits, batch: logits.mean()}, "Do not average"),
        ({"queries": hw.matching(2)}, "No token of any input"),
        ({"queries": slice(20, None)}, "chooses no token"),
        ({"method": "exact", "verify": 1}, "needs the method 'gradient'"),
        ({"sites": ["walk"]}, "site is 'z' or 'pattern'"),
    ],
)
def test_refusals_name_the_input_and_the_cause(options, message):
    model, tokenizer = tiny("llama"), tiny_tokenizer()
    tokenizer.unk_token = "w3"
    with pytest.raises(hw.InputError, match=message):
        by_gradient(model, INPUTS, **{"sources": SOURCES, "tokenizer": tokenizer, **options})
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_exact_patching_takes_a_metric_with_no_gradient():
    result = hw.patch_heads(
        tiny("llama"), INPUTS, SOURCES, metric=lambda logits, _: logits[:, 4].argmax(-1), **QUIET
    )
    assert result["effect"].any()


def test_an_interrupted_run_keeps_what_had_finished():
    calls = []

    def forward(model, batch):
        calls.append(batch)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return model(**batch)

    with pytest.raises(KeyboardInterrupt) as caught:
        by_gradient(tiny("llama"), INPUTS, SOURCES, forward=forward, verify=1, batch_size=1)
    result = caught.value.partial_report
    assert (
        result.protocol["interrupted"]
        and result.count("effect").min() == 2
        and result.count("exact").max() == 1
    )


def test_results_save_and_the_first_formats_still_open(tmp_path, monkeypatch):
    # In a narrow terminal, the old file's wider table would be split and repeat its heads.
    monkeypatch.setenv("COLUMNS", "110")
    model = tiny("llama")
    patches = by_gradient(model, INPUTS, SOURCES, sites=("z", "q"), verify=2)
    edges = edge_effects(model, INPUTS, top=4, verify=2, spans={"first": "first"})
    for result in (patches, edges):
        result.save(tmp_path / "result.json")
        assert_same(loaded := hw.Result.load(tmp_path / "result.json"), result)
        assert str(loaded) == str(result)
        loaded = hw.Result.load(FIXTURES / f"{result.kind}-v1.json")
        # The release worked out restored from the estimates alone.
        assert loaded.keys() == result.keys()
        assert_same(loaded, result, [key for key in result if key != "restored"])
        assert re.findall(r"\d\.\d\b", str(loaded)) == re.findall(r"\d\.\d\b", str(result))
        if result is patches:
            assert_near(loaded["restored"], result["effect"] / (result["source"] - result["baseline"]))
            assert "effect and restored are first-order estimates" in str(loaded)
    pd.testing.assert_frame_equal(loaded.edges, edges.edges, rtol=1e-4)
    assert repr(loaded.knockouts()) == repr(edges.knockouts())


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_metric_that_reads_padding_is_refused(method):
    def at(last):
        return lambda logits, batch: logits[torch.arange(len(logits)), last(batch), 7]

    run = partial(hw.patch_heads, tiny("llama"), method=method, layers=0, **QUIET)
    with pytest.raises(hw.InputError, match="input 1's padding"):
        run(padded(INPUTS, "left"), padded(SOURCES, "left"), metric=at(lambda batch: -1))
    with pytest.raises(hw.InputError, match="input 1's padding"):
        hw.sink_ablation(tiny("llama"), INPUTS, metric=at(lambda batch: -1), **QUIET)
    expected = run(INPUTS, SOURCES, metric=hw.logit_diff(7))["effect"]
    by_mask = run(INPUTS, SOURCES, metric=at(lambda batch: batch["attention_mask"].sum(-1) - 1))
    for result in (by_mask, run(INPUTS, SOURCES, metric=at(lambda batch: -1), batch_size=1)):
        np.testing.assert_allclose(result["effect"], expected, atol=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_ids_without_a_mask_give_the_same_edges(side):
    model, batch = tiny("llama", pad_token_id=0), padded(INPUTS, side)
    run = partial(hw.edge_effects, model, metric=METRIC, top=2, **QUIET)
    for inputs in (batch["input_ids"], {"input_ids": batch["input_ids"]}):
        assert_near(run(inputs).edges["exact"], run(INPUTS).edges["exact"])


def test_a_newcomers_slips_name_their_cause(tmp_path):
    model = tiny("llama")
    run, found = (
        partial(hw.patch_heads, model, INPUTS, SOURCES, **QUIET),
        hw.edge_effects(model, INPUTS, metric=METRIC, **QUIET),
    )
    with hw.capture(model) as captured:
        model(torch.tensor(INPUTS[:1]))
    captured.save(tmp_path / "run.safetensors")
    second = found.edges.query("input == 1")
    slips = {
        "Call logit_diff": lambda: run(metric=hw.logit_diff),
        "verify is how many": lambda: run(metric=METRIC, method="gradient", verify=True),
        "^heads=.* selects nothing": lambda: run(metric=METRIC, layers=[0], heads=[(1, 1)]),
        r"input= as one of \[1\]": lambda: found.to_networkx(second, input=0),
        "unless given input=": lambda: hw.edge_effects(
            model, INPUTS[:1], metric=hw.logit_diff(7), queries=found.knockouts(1)[0].queries
        ),
        "hw.load_capture": lambda: hw.Result.load(tmp_path / "run.safetensors"),
    }
    for message, slip in slips.items():
        with pytest.raises(hw.HeadwalkError, match=message):
            slip()
    nx.write_gexf(found.to_networkx(second), tmp_path / "edges.gexf")
    assert nx.read_gexf(tmp_path / "edges.gexf").number_of_edges() == len(second)
