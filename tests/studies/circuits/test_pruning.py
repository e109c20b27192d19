"""`patch_heads` with an ablation, and its pruning curve."""

import re
from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
import xarray as xr
from circuit_cases import METRIC, QUIET, assert_ablations_match
from circuit_reference import assert_near
from graph_models import Net, random_graphs
from matplotlib import pyplot
from models import HOSTS, bridge, in_host, packed, tiny, tiny_tokenizer, token_lists, words
from run.studies import assert_same
from run.test_every_study import Calls

import headwalk as hw
from headwalk.run.accumulator import Rows, Totals
from headwalk.studies.circuits.head_ablation_result import HeadAblation
from headwalk.studies.circuits.pruning import Pruning, _random_ranks, curve_arrays, ranked
from headwalk.studies.experiment import per_input

MODEL = tiny("llama")
INPUTS = token_lists(9, 5, 7, 9, 6, 8)
LEAD = hw.logit_diff(7, 11)
HEADS = list(np.ndindex(2, 4))
MODES = ["zero", "mean", "position_mean"]
ablate = partial(hw.patch_heads, MODEL, metric=LEAD, **QUIET)


@torch.no_grad()
def logits_under(ids, *edits):
    if not edits:
        return MODEL(torch.tensor([ids])).logits[0].double()
    with hw.intervene(MODEL, list(edits)):
        return logits_under(ids)


def lead_under(ids, *edits):
    logits = logits_under(ids, *edits)[-1]
    return float(logits[7] - logits[11])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("family", "mode"), [("llama", "position_mean"), ("gpt2", "mean"), ("llama", "zero")]
)
def test_the_effects_and_the_curve_match_in_every_host(family, mode, host):
    assert_ablations_match(family, in_host(tiny(family), host), mode)


def test_an_encoder():
    assert_ablations_match("bert", tiny("bert"), "mean")


@pytest.mark.parametrize("mode", MODES)
def test_chosen_rows_and_a_reference_mean_what_they_do_to_the_edit(mode):
    where = {"queries": [2, -1]}
    if mode != "zero":
        where["reference"] = token_lists(9, 10, seed=3)
    heads = [(0, 1), (1, 0), (1, 3)]
    result = ablate(INPUTS, mode, heads=heads, prune=2, **where)
    edit = partial(hw.AblateHeads, mode=mode, **where)
    for layer, head in heads:
        expected = [lead_under(ids, edit([(layer, head)])) - lead_under(ids) for ids in INPUTS]
        assert_near(result.per_input("effect")[:, 0, layer, head], expected)
    assert sorted(result.order) == heads and result["effect"].count() == 3
    curve = result.per_input("pruned").sel(heads_pruned=2).dropna("input")
    assert_near(curve, [lead_under(INPUTS[n], edit(result.order[:2])) for n in curve["input"].values])
    assert ("over the reference" in " ".join(result.findings())) == (mode != "zero")


def test_a_mean_is_of_the_inputs_as_they_run_and_is_worked_out_once():
    tokenizer, calls = tiny_tokenizer(), Calls()
    options = dict(tokenizer=tokenizer, bos=True, max_length=6, batch_size=4, metric="loss")
    found = ablate(iter(map(words, INPUTS)), "position_mean", forward=calls, **options)
    as_run = [[tokenizer.bos_token_id, *ids[:5]] for ids in INPUTS]
    expected = ablate(as_run, "position_mean", reference=as_run, metric="loss")
    assert_near(found.per_input("effect"), expected.per_input("effect"))
    # In each of two batches: the mean, the baseline and eight heads.
    assert calls.count == 2 * 10


def dense_loss(ids, *edits):
    return float(torch.nn.functional.cross_entropy(logits_under(ids, *edits)[:-1], torch.tensor(ids[1:])))


def dense_kl(ids, *edits):
    own, edited = logits_under(ids).log_softmax(-1), logits_under(ids, *edits).log_softmax(-1)
    return float((own.exp() * (own - edited)).sum(-1).mean())


def dense_prob_diff(ids, *edits):
    chances = logits_under(ids, *edits)[-1].softmax(-1)
    return float(chances[[7, 8]].sum() - chances[[9, 10, 11]].sum())


def dense_log_prob(ids, *edits):
    chances = logits_under([*ids, 7, 8], *edits).log_softmax(-1)
    return float(chances[-3, 7] + chances[-2, 8])


@pytest.mark.parametrize("name", ["loss", "kl", "prob_diff", "log_prob"])
def test_every_metric_equals_plain_runs(name):
    metric, dense = {
        "loss": lambda: ("loss", dense_loss),
        "kl": lambda: ("kl", dense_kl),
        "prob_diff": lambda: (hw.prob_diff({7, 8}, {9, 10, 11}), dense_prob_diff),
        "log_prob": lambda: (hw.log_prob([[7, 8]] * 6), dense_log_prob),
    }[name]()
    result = ablate(INPUTS, "zero", metric=metric, prune=[3])
    expected = [dense(ids, hw.AblateHeads([(0, 2)])) - dense(ids) for ids in INPUTS]
    assert_near(result.per_input("effect")[:, 0, 0, 2], expected, floor=0.1)
    curve = result.per_input("pruned").sel(heads_pruned=3).dropna("input")
    assert_near(curve, [dense(INPUTS[n], hw.AblateHeads(result.order[:3])) for n in curve["input"].values])
    if name == "kl":
        with pytest.raises(hw.InputError, match="gradient vanishes"):
            ablate(INPUTS, "zero", metric=metric, method="gradient")


@pytest.mark.parametrize("sources", ["position_mean", [ids[::-1] for ids in INPUTS]], ids=["mean", "sources"])
def test_an_estimate_covers_the_rows_of_an_appended_answer_only_if_the_edit_does(sources):
    model = tiny("llama")
    # An estimate is exact in the limit of a small change.
    model.model.layers[0].self_attn.o_proj.weight.data *= 1e-3
    options = dict(metric=hw.log_prob([[7, 8, 9]] * 6), method="gradient", layers=0, **QUIET)
    result = hw.patch_heads(model.double(), INPUTS, sources, **options)
    assert_near(result.per_input("effect"), result.per_input("exact"), rtol=0.03, floor=0)


def test_each_input_has_random_orders_of_its_own_whatever_its_batch():
    options = {"prune": [2], "random_orders": 1}
    result = ablate(INPUTS, "zero", **options)
    drawn = []
    for value in result.per_input("random").sel(heads_pruned=2).dropna("input"):
        ids = INPUTS[value["input"].item()]
        pairs = {pair: lead_under(ids, hw.AblateHeads(list(pair))) for pair in combinations(HEADS, 2)}
        drawn.append(min(pairs, key=lambda pair: abs(pairs[pair] - value)))
        assert_near(value, pairs[drawn[-1]])
    assert len(set(drawn)) == 3
    for batch_size in (1, 4):
        xr.testing.assert_allclose(
            ablate(INPUTS, "zero", batch_size=batch_size, **options).data, result.data, atol=1e-5
        )
    assert not ablate(INPUTS, "zero", seed=1, **options)["random"].equals(result["random"])


def test_inputs_that_share_a_packed_row_are_pruned_apart():
    def forward(model, batch):
        lengths = batch["attention_mask"].sum(-1).tolist()
        row = [ids[:n].tolist() for ids, n in zip(batch["input_ids"], lengths, strict=True)]
        logits = model(**packed([row])[0]).logits
        return logits[0, np.cumsum(lengths) - 1]

    options = {"prune": [2, 5], "queries": slice(1, None)}
    found = ablate(INPUTS, "position_mean", forward=forward, **options)
    xr.testing.assert_allclose(found.data, ablate(INPUTS, "position_mean", **options).data, atol=1e-4)


def test_a_graph_model():
    net, graphs = Net("gat"), random_graphs(6, 8, 5, 7)

    def metric(nodes, batch):
        return nodes.new_zeros(batch.num_graphs).index_add(0, batch.batch, nodes[:, 0])

    run = partial(hw.patch_heads, net, graphs, "mean", metric=metric, prune=[2], **QUIET)
    result = run()
    xr.testing.assert_allclose(run(batch_size=1).data, result.data, atol=1e-4)
    edit = hw.AblateHeads(result.order[:2], mode="mean", reference=graphs)
    curve = result.per_input("pruned").sel(heads_pruned=2).dropna("input")
    expected = hw.evaluate(net, graphs, {"pruned": edit}, metric=metric, **QUIET).per_input("value")
    assert_near(curve, expected.sel(input=curve["input"])[:, 0])


def test_the_curve_costs_what_the_manual_says_and_nothing_unless_it_is_asked_for():
    model = tiny("llama", num_hidden_layers=3)
    counts = []
    for prune in (False, True):
        calls = Calls()
        result = hw.patch_heads(model, INPUTS, "zero", forward=calls, prune=prune, **QUIET)
        counts.append(calls.count)
    assert counts == [1 + 12, 1 + 12 + 38]
    assert result["heads_pruned"].values.tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 10, 11, 12]
    assert (result["excess"][[0, -1]] == 0).all() and (result["excess"][1:-1] != 0).all()


def totals_of(effects, **more):
    values = {"effect": effects[:, None], "baseline": effects.new_zeros(len(effects)), **more}
    return Totals(rows={name: (Rows(torch.arange(len(effects)), table),) for name, table in values.items()})


def additive_curve(effects, seed, sizes=(4, 8, 12)):
    """The findings for a model whose heads' effects, `[input, layer, head]`, just add up."""
    numbers = torch.arange(len(effects))
    ranks, held_out = ranked(totals_of(effects), seed)
    chosen = torch.ones(effects.shape[1:], dtype=torch.bool)
    orders = torch.stack(
        [ranks.expand_as(effects), *(_random_ranks(numbers, n, seed, chosen) for n in range(3))], 1
    )
    curves = torch.stack([(effects[:, None] * (orders < size)).sum((2, 3)) for size in sizes], 1)
    totals = totals_of(effects, curves=curves.where(torch.isin(numbers, held_out)[:, None, None], torch.nan))
    data = per_input(numbers, {"baseline": totals["baseline"]})
    data = data.assign(curve_arrays(totals, Pruning(list(sizes), 3, seed)).data_vars)
    return " ".join(HeadAblation(data.assign_attrs(rounding=1e-9))._curve_findings())


def noise(seed, inputs=16):
    return torch.randn(inputs, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_an_order_of_pure_noise_seldom_differs_from_random_orders():
    alarms = sum("not clearly different" not in additive_curve(noise(n).abs(), n) for n in range(100))
    # At a true rate of 5%, more than 10 has a chance of 1%.
    assert alarms <= 10


@pytest.mark.parametrize("sign", [1, -1])
def test_a_real_order_is_found_whichever_way_the_metric_is_better(sign):
    effects = sign * (torch.arange(16.0).view(4, 4).flip(1) + 0.1 * noise(0))
    assert "with 4, 8 and 12 pruned this order keeps the metric nearer" in additive_curve(effects, 0)


def test_an_order_that_fails_on_other_inputs_is_called_worse():
    effects = torch.arange(16.0).view(4, 4) + 0.1 * noise(0)
    held_out = ranked(totals_of(effects), 0)[1]
    effects[held_out] = 15 - effects[held_out]
    assert "with 4, 8 and 12 pruned this order moves the metric further" in additive_curve(effects, 0)


def test_a_placebo_that_would_pass_on_the_inputs_that_ranked_it_does_not():
    """Each input gives each head an effect at random, through a real model."""
    model, seen = tiny("llama", num_hidden_layers=4), {}
    weights = noise(0, 12).abs()
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.register_forward_hook(lambda _, args, out, n=number: seen.update({n: args[0]}))

    def metric(logits, batch):
        is_off = torch.stack([seen[n][:, 0].view(len(logits), 4, -1).eq(0).all(-1) for n in range(4)], 1)
        return (is_off * weights[batch["input_index"]]).sum((1, 2))

    options = dict(metric=metric, prune=[8], forward=Calls(), **QUIET)
    result = hw.patch_heads(model, token_lists(*[5] * 12), "zero", **options)
    assert_near(result.per_input("effect")[:, 0], weights)
    assert "not clearly different from random orders at any size" in " ".join(result.findings())
    is_pruned = torch.tensor(result["rank"].values < 8)
    excess = (weights * (is_pruned.double() - 0.5)).sum((1, 2))
    ranking = excess[result.per_input("pruned")[:, 0].isnull().values]
    assert len(ranking) == 6 and ranking.mean() < -2.57 * ranking.std() / 6**0.5


@pytest.mark.filterwarnings("ignore::headwalk.HeadwalkWarning")
def test_all_three_passes_stop_and_resume(tmp_path):
    run = partial(
        ablate, INPUTS, "mean", method="gradient", verify=2, prune=[3], random_orders=1, batch_size=3
    )
    calls = Calls()
    whole = run(forward=calls)
    assert calls.count == 2 * (1 + 1 + 3 + 3)
    for stop in (4, 7, 12, 13, 16):
        path = tmp_path / str(stop)
        with pytest.raises(KeyboardInterrupt) as caught:
            run(forward=Calls(stop), checkpoint=path)
        kept = caught.value.partial_report
        assert ("stopped before the pruning curve" in " ".join(kept.findings())) == (stop <= 12)
        assert "nterrupted" in kept.to_html()
        assert_same(run(forward=Calls(), checkpoint=path), whole)
    for change in ({"reference": INPUTS[:5]}, {"reference_queries": 0}, {"seed": 1}, {"prune": False}):
        with pytest.raises(hw.FileError, match="another run"):
            run(forward=Calls(), checkpoint=path, **change)


@pytest.mark.parametrize(
    "options", [{}, {"method": "gradient", "verify": 0}, {"method": "gradient", "prune": True}]
)
def test_the_result_speaks_of_ablating_and_saves(options, tmp_path):
    result = ablate(INPUTS, "mean", queries=slice(1, None), **options)
    assert not {"restored", "source"} & set(result.keys())
    shown = " ".join(
        re.sub(r"(?s)<style.*?</style>|<script.*?</script>|<img.*?>", "", result.to_html()).split()
    )
    assert "from ablating one head is largest in heads" in shown and "its mean over the inputs" in shown
    assert not re.findall(r"(?i).{20}(?:source|restored|patch).{20}", shown)
    result.save(tmp_path / "result.json")
    assert_same(loaded := hw.Result.load(tmp_path / "result.json"), result)
    assert str(loaded) == str(result) and len(loaded.top("effect", 2)) == 2
    if "prune" not in options:
        with pytest.raises(hw.HeadwalkError, match="prune=True"):
            print(loaded.order)
        return
    assert loaded.order == result.order and sorted(loaded.order) == HEADS
    lines = {line.get_label(): line.get_ydata() for line in loaded.plot("pruned").lines}
    assert_near(lines["least important first"], result["pruned"])
    assert_near(lines["random orders"], result["random"])
    for selection in ({"layer": 1}, {"heads_pruned": [0, 2]}, {"others": [result]}):
        assert all(ax.has_data() for ax in np.ravel(loaded.plot(**selection)))
    pyplot.close("all")


def test_any_other_string_is_still_a_source():
    options = {"tokenizer": tiny_tokenizer(), "heads": [(0, 0)]}
    assert_same(ablate("w4 w5", "w6 w7", **options), ablate(["w4 w5"], ["w6 w7"], **options))
    assert "source" in ablate("w4", ["zero"], **options)


def test_an_input_with_no_value_neither_ranks_nor_is_scored():
    with pytest.warns(hw.HeadwalkWarning, match="no token to score"):
        result = hw.patch_heads(MODEL, [[5], *INPUTS[:2], [6]], "zero", prune=[2], **QUIET)
    assert result.count("pruned").values.tolist() == [1, 1] and len(result.order) == 8
    assert "1 input ranked the heads" in " ".join(result.findings())


def test_folded_value_biases_allow_only_a_mean():
    hosted = bridge(tiny("gpt2"), compatibility=True)
    with pytest.raises(hw.NotApplicableError, match="use the mode 'mean'"):
        hw.patch_heads(hosted, INPUTS, "zero", metric=LEAD, **QUIET)
    assert_ablations_match("gpt2", hosted, "mean")


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ("zero", {"sites": "v"}, "only site is z"),
        ("zero", {"reference": INPUTS}, "need 'mean' or 'position_mean'"),
        (INPUTS, {"reference_queries": 0}, "need 'mean' or 'position_mean'"),
        (INPUTS, {"prune": True}, "in place of the sources"),
        (None, {}, "one source for each input"),
        ("mean", {"prune": [9]}, "only 8 to prune"),
        ("mean", {"prune": [-1]}, "numbers of heads"),
        ("mean", {"prune": []}, "numbers of heads"),
        ("mean", {"prune": 0}, "numbers of heads"),
        ("mean", {"prune": [0.5]}, "prune takes"),
        ("mean", {"prune": True, "random_orders": 0}, "at least 1"),
        ("position_mean", {"reference": token_lists(8)}, "Position 8 of input 0 has no mean"),
        ("position_mean", {"reference": token_lists(8), "method": "gradient"}, "Position 8 of input 0"),
        ("zero", {"metric": METRIC}, "2 answers, but there are 6 inputs"),
    ],
)
def test_refusals_name_the_cause(sources, options, message):
    with pytest.raises(hw.HeadwalkError, match=message):
        ablate(INPUTS, sources, **options)


def test_one_input_has_effects_but_no_curve():
    with pytest.raises(hw.InputError, match="at least two inputs") as caught:
        ablate(INPUTS[:1], "zero", prune=True)
    assert caught.value.partial_report["effect"].notnull().all()
