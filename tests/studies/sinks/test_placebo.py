"""An ordinary token must not seem to matter more than its control, and what findings recommend must run."""

import re

import numpy as np
import pytest
import reference
import torch
from edit_cases import spec
from edit_reference import edited_run
from graph_models import Net, dense_run, random_graphs
from models import bridge, padded, tiny, token_lists
from torch.nn.functional import cross_entropy

import headwalk as hw

QUIET = {"progress": False}
INPUTS = token_lists(12, 9, 14, 10)


def untrained(family, **config):
    """With the library's own initial weights, under which attention is nearly uniform."""
    model = tiny(family, **config)
    torch.manual_seed(0)
    return type(model)(model.config).eval()


def text(result):
    return " ".join(result.findings())


def is_clear(result):
    return (result.interval("excess").prod("bound") > 0).values


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_ordinary_tokens_raise_no_more_false_alarms_than_stated(family):
    model, alarms = tiny(family), []
    for seed, position in enumerate([1, 2, 3, 4] * 2):
        inputs = token_lists(*[32] * 16, seed=seed)
        result = hw.sink_ablation(model, inputs, target=position, seed=seed, **QUIET)
        alarms += is_clear(result).tolist()
        assert "mattered" not in text(result) and "no conclusion about sinks" in result.findings()[0]
    # At a true rate of 5%, over three of 16 has a chance of 0.7%.
    assert sum(alarms) <= 3


def test_on_distilgpt2_the_sink_matters_and_its_neighbours_do_not(data_folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    lines = next((data_folder / "wikitext-2-raw").glob("*test*")).read_text().splitlines()
    inputs = [tokenizer(line).input_ids[:12] for line in [line for line in lines if len(line) > 400][:16]]
    for position in (1, 3):
        result = hw.sink_ablation(model, inputs, target=position, modes="renormalize", **QUIET)
        assert not is_clear(result).any() and "mattered" not in text(result)
    result = hw.sink_ablation(model, inputs, modes="renormalize", **QUIET)
    assert not result["sink_position"].any() and result["target_is_sink"] == 1
    assert re.match(r"Under renormalize, the target's excess .* mattered more", result.findings()[0])
    assert hw.find_sinks(model, inputs, **QUIET).table["position"].tolist() == [0] * 16


def test_the_control_is_a_neighbour_by_a_seeded_coin_and_never_first_or_last():
    model, inputs = untrained("gpt2"), token_lists(*[8] * 24)

    def controls(target, **options):
        result = hw.sink_ablation(model, inputs, target=target, modes="drop", **options, **QUIET)
        return result["random_position"].values

    for target, allowed in ((0, {1}), (1, {2}), (3, {2, 4}), (6, {5}), (7, {6})):
        assert set(controls(target)) == allowed
    np.testing.assert_array_equal(controls(3), controls(3, batch_size=5))
    assert (controls(3) != controls(3, seed=1)).any()
    assert set(map(tuple, controls([3, 4]))) == {(1, 2), (2, 5), (5, 6)}
    # Uniform attention gives positions 1 and 2 scores of 0.215 and 0.152.
    assert set(controls(0, threshold=0.2)) == {2}


def test_where_the_target_is_no_sink_the_findings_say_so_first_and_conclude_nothing():
    for by in (None, "layer"):
        result = hw.sink_ablation(untrained("llama"), token_lists(*[6] * 8), by=by, **QUIET)
        assert result["has_sink"] == 0 and not result.protocol["notes"]
        assert result.findings()[0].startswith("The target is a sink in 0 of 8 inputs, so")
        assert not re.search("mattered|clear", text(result))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_sink_means_what_it_does_in_the_edit(family, tmp_path):
    model = tiny(family)
    result = hw.sink_ablation(model, INPUTS, target="sink", metric=lambda logits, _: logits[:, 5, 7], **QUIET)
    for mode in ("drop", "renormalize"):
        with torch.no_grad(), hw.intervene(model, hw.AblateSink("sink", mode=mode)):
            expected = model(**padded(INPUTS)).logits[:, 5, 7]
        np.testing.assert_allclose(result.per_input("sink").sel(mode=mode), expected, atol=1e-5)
    tops = [
        [int(layer.A.mean((0, 1)).argmax()) for layer in reference.dense_layers(model, ids)] for ids in INPUTS
    ]
    assert (
        result["sink_position"].dims == ("input", "layer") and result["sink_position"].values.tolist() == tops
    )
    controls = result["random_position"].values[0].tolist()
    specs = [spec("drop", keys=[key], layers=[layer]) for layer, key in enumerate(controls)]
    expected = edited_run(model, INPUTS[0], specs)[0][5, 7].item()
    assert result.per_input("random")[0, 0] == pytest.approx(expected, rel=1e-4)
    result.save(tmp_path / "result.json")
    loaded = hw.Result.load(tmp_path / "result.json")
    assert loaded.data.identical(result.data) and "each layer's most-attended token" in text(loaded)
    assert "excess" in loaded.to_html()
    by_head = hw.sink_ablation(model, INPUTS, target="sink", by="head", modes="drop", **QUIET)
    assert by_head["sink_position"].values.tolist() == tops and by_head["excess"].notnull().all()


def test_a_metric_that_reads_padding_is_refused():
    with pytest.raises(hw.InputError, match="reads the logits at input 0's padding"):
        hw.sink_ablation(tiny("gpt2"), INPUTS, metric=lambda logits, _: logits[:, -1, 0], **QUIET)


def test_an_accuracy_that_reads_padding_is_refused_in_whichever_batch_it_shows():
    model, inputs = tiny("gpt2"), token_lists(14, 13, 12, 5)
    answers = torch.tensor([model(torch.tensor([ids])).logits[0, -1].argmax() for ids in inputs])
    # The first batch gets no answer right, wherever it is read.
    answers[:2] = -1

    def accuracy(logits, batch, last=-1):
        return (logits[range(len(logits)), last].argmax(-1) == answers[batch["input_index"]]).float()

    def mended(logits, batch):
        return accuracy(logits, batch, batch["attention_mask"].sum(-1) - 1)

    with pytest.raises(hw.InputError, match="reads the logits at input 3's padding"):
        hw.sink_ablation(model, inputs, metric=accuracy, batch_size=2, **QUIET)
    assert hw.sink_ablation(model, inputs, metric=mended, batch_size=2, **QUIET)["clean"] == 0.5


def test_folded_weights_run_the_mode_that_keeps_its_meaning():
    model = tiny("gpt2")
    folded = bridge(model, compatibility=True)
    with pytest.warns(hw.HeadwalkWarning, match="Mode drop is left out"):
        result = hw.sink_ablation(folded, INPUTS, **QUIET)
    reference.assert_same(result, hw.sink_ablation(model, INPUTS, modes="renormalize", **QUIET), rtol=1e-3)
    with pytest.raises(hw.HeadwalkError, match="fold_value_biases=False"):
        hw.sink_ablation(folded, INPUTS, modes="drop", **QUIET)


def first_dropped(model, inputs):
    return hw.sink_ablation(model, inputs, target="first", modes="drop", **QUIET)


def test_a_model_with_no_loss_is_measured_by_how_far_its_output_moves():
    model, net, graphs = tiny("bert"), Net("gps"), random_graphs(9, 6, 12)
    for subject, inputs, run in ((model, INPUTS, edited_run), (net, graphs, dense_run)):
        pairs = [
            [run(subject, one, specs)[0].detach() for specs in ([], [spec("drop", keys=[0])])]
            for one in inputs
        ]
        result = first_dropped(subject, inputs)
        expected = [(after - before).norm() / before.norm() for before, after in pairs]
        np.testing.assert_allclose(result.per_input("sink")[:, 0], expected, rtol=1e-3)
        assert result["clean"] == 0 and "relative distance from the clean output" in text(result)


def test_a_masked_model_is_scored_on_its_labels():
    model, batch = tiny("bert"), padded(INPUTS)
    labels = torch.full_like(batch["input_ids"], -100)
    labels[:3, 4] = torch.tensor([7, 8, 9])
    with pytest.warns(hw.HeadwalkWarning, match="1 inputs have no labelled token"):
        result = first_dropped(model, [batch | {"labels": labels}])
    assert result["clean"].item() == pytest.approx(model(**batch, labels=labels).loss.item(), rel=1e-5)


def translations():
    labels = torch.tensor(token_lists(7, 7, 7, 7, seed=1))
    labels[1, 5:] = -100
    batch = padded(INPUTS)
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}


def test_an_encoder_decoder_is_ablated_in_each_of_its_sets_of_tokens():
    model, batch = tiny("t5"), translations()
    result = first_dropped(model, [batch])
    with torch.no_grad(), hw.intervene(model, hw.AblateSink("first")):
        logits = model(**batch).logits
    expected = [cross_entropy(*pair) for pair in zip(logits, batch["labels"], strict=True)]
    np.testing.assert_allclose(result.per_input("sink")[:, 0], expected, rtol=1e-5)
    # The cross-attention layers, 3 and 5, read the encoder's tokens.
    controls = result["random_position"].values
    assert (controls[:, [1, 3, 5]] == controls[:, :1]).all() and (controls[:, 2] == controls[:, 4]).all()
    assert result.protocol["control_rule"] == "mixed"


def sharpened(model):
    """With scores so large that most heads have a sink."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if re.search(r"(query|q_proj|\.q|att_src|in_proj)[._]?(weight|bias)?$", name):
                parameter *= 6
    return model


ALIKE = [[*INPUTS[1], last] for last in range(3, 27)]
SUBJECTS = {
    "decoder": lambda: (tiny("llama"), ALIKE),
    "decoder with no head": lambda: (tiny("llama").model, ALIKE),
    "encoder": lambda: (tiny("bert"), token_lists(*[6, 7] * 12)),
    "t5": lambda: (tiny("t5"), token_lists(*[6, 7] * 12)),
    "t5 with labels": lambda: (tiny("t5"), [translations()] * 4),
    "whisper": lambda: (tiny("whisper"), [{"input_features": torch.randn(12, 5, 14)}]),
    "vit": lambda: (tiny("vit"), torch.randn(12, 3, 12, 12)),
    "vit with no head": lambda: (tiny("vit").vit, torch.randn(12, 3, 12, 12)),
    "graph": lambda: (Net("gps"), random_graphs(*range(6, 14))),
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.filterwarnings("ignore::headwalk.HeadwalkWarning")
def test_every_call_that_findings_recommend_runs(subject):
    model, inputs = SUBJECTS[subject]()
    names = {"hw": hw, "model": sharpened(model), "inputs": inputs}
    found = hw.profile(model, inputs, **QUIET).findings()
    results = [eval(call, names) for line in found for call in re.findall(r": (hw\.\w+\(.*\))$", line)]
    (ablation,) = [result for result in results if getattr(result, "kind", None) == "ablation"]
    assert np.isfinite(ablation["excess"]).all() and ablation["has_sink"] > 0.5
    assert "nan" not in str(ablation) and hw.sink_tokens(model, inputs, **QUIET)["as_sink"].any()
    seldom = hw.sink_ablation(model, inputs, target=2, **QUIET)
    for only in re.findall(r"add only='(\w+)'", text(seldom)):
        kept = hw.sink_ablation(model, inputs, target=2, only=only, **QUIET)
        assert kept.count("clean") == seldom.per_input(only).sum() and "no conclusion" not in text(kept)


def test_sink_tokens_takes_whatever_forward_does():
    model, rows = tiny("llama"), torch.tensor(token_lists(8, 8))
    given = [(rows, "a name", 0.5)]
    table = hw.sink_tokens(model, given, forward=lambda model, batch: model(batch[0]), **QUIET)
    assert len(table) and table.equals(hw.sink_tokens(model, rows.tolist(), **QUIET))


@pytest.mark.parametrize("length", [2, 12, 400])
def test_find_sinks_finds_none_in_uniform_attention(length):
    model = untrained("llama", max_position_embeddings=400)
    for queries in (None, slice(0, 2)):
        with pytest.warns(hw.HeadwalkWarning, match=r"the highest has 1(\.0\d*)?\. "):
            assert hw.find_sinks(model, token_lists(length), queries=queries, **QUIET).table.empty


@pytest.mark.parametrize("rows", [slice(None), slice(-2, None)], ids=str)
def test_find_sinks_measures_against_uniform_attention_over_the_chosen_rows(rows):
    model = tiny("llama")
    table = hw.find_sinks(model, INPUTS, ratio=1.1, queries=rows, layers=1, **QUIET).table
    expected = {}
    for number, ids in enumerate(INPUTS):
        seen = torch.ones(len(ids), len(ids)).tril()
        chance = (seen / seen.sum(1, keepdim=True))[rows].mean(0).clamp(min=1 / len(ids))
        ratios = reference.dense_layers(model, ids)[1].A[:, rows].mean((0, 1)) / chance
        expected |= {(number, key): ratio for key, ratio in enumerate(ratios.tolist()) if ratio > 1.1}
    assert expected and table.set_index(["input", "position"])["ratio"].to_dict() == pytest.approx(
        expected, 1e-4
    )


def test_norm_sweep_scales_a_token_that_could_become_a_sink():
    model, inputs = untrained("gpt2"), token_lists(*[8] * 12)
    early = hw.norm_sweep(model, inputs, factors=[1], layers=0, **QUIET)
    # Those of positions 1 and 2 under uniform attention.
    assert set(early.per_input("token_score").values.round(2).flat) <= {0.21, 0.22, 0.15}
    assert (early.count("sink_share") == 12).all() and not early["sink_share"].any()
    with pytest.warns(hw.HeadwalkWarning, match="In 1 of 2 inputs too few rows see the target"):
        late = hw.norm_sweep(model, token_lists(8, 20), target=6, factors=[1, 4], layers=0, **QUIET)
    assert (late.count("sink_share") == 1).all() and (late.count("token_score") == 2).all()


def test_a_length_sweep_of_uniform_attention_gives_the_masks_own_part_and_no_sink():
    sweep = hw.length_sweep(
        untrained("gpt2"), token_lists(*[32] * 8), lengths=[2, 8, 32], stats=hw.Sinks(), **QUIET
    )
    assert not sweep["sink_rate"].any() and "is a sink" not in text(sweep)
    assert "Under uniform attention it would go from 0.750 to 0.127." in text(sweep)
