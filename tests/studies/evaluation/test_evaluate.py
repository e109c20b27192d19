"""Every condition equals a plain run under the same edits, and what cannot be run is refused by name."""

import numpy as np
import pytest
import torch
from circuit_cases import captured
from edit_cases import CASES, INPUTS, Boost
from edit_reference import edited_run
from evaluation_cases import (
    QUIET,
    SOURCES,
    assert_conditions_match,
    assert_values,
    conditions,
    plain_values,
)
from graph_models import Net, random_graphs
from models import HOSTS, attachments, bridge, in_host, padded, tiny, tiny_tokenizer, token_lists, words
from torch.nn.functional import cross_entropy, kl_div

import headwalk as hw

MODEL = tiny("llama")
COOL = hw.Temperature(3.0)


def evaluate(edits, inputs=INPUTS, model=MODEL, **options):
    return hw.evaluate(model, inputs, edits, **QUIET, **options)


@pytest.fixture
def calls():
    """The batch size of each call of the model's first layer."""
    sizes = []
    embeddings = MODEL.get_input_embeddings()
    hook = embeddings.register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    yield sizes
    hook.remove()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("host", HOSTS)
def test_every_condition_equals_a_plain_run(host, family):
    assert_conditions_match(in_host(tiny(family), host))


@pytest.mark.parametrize("metric", ["kl", "logit_diff"])
def test_every_condition_equals_the_dense_reference(metric):
    def dense(ids, specs):
        logits = edited_run(MODEL, ids, specs)[0]
        if metric == "logit_diff":
            return (logits[-1, 7] - logits[-1, 11]).item()
        clean = edited_run(MODEL, ids, [])[0].log_softmax(-1)
        return kl_div(logits.log_softmax(-1), clean, log_target=True, reduction="batchmean").item()

    by_name = {name: edits for name, (edits, _) in CASES.items()}
    result = evaluate(by_name, metric=hw.logit_diff(7, 11) if metric == "logit_diff" else metric)
    expected = np.array([[dense(ids, specs) for _, specs in CASES.values()] for ids in INPUTS])
    assert_values(result, by_name, expected, [dense(ids, []) for ids in INPUTS])


def test_an_encoder_on_its_labels():
    model, batch = tiny("bert"), padded(INPUTS)
    labels = torch.full_like(batch["input_ids"], -100)
    labels[:, 2] = torch.tensor([7, 20])

    @torch.no_grad()
    def losses():
        return cross_entropy(model(**batch).logits[:, 2], labels[:, 2], reduction="none")

    by_name = conditions(captured(model, padded(SOURCES)))
    result = evaluate(conditions(None), batch | {"labels": labels}, model, sources=padded(SOURCES))
    assert_values(result, by_name, plain_values(model, by_name, losses), losses())


def few_conditions(source):
    return {
        "cool": hw.Temperature(3.0, layers=1),
        "head": hw.AblateHeads([(0, 1)]),
        "own": Boost(2.0),
        "patch": hw.Patch(source, "z", heads=[(1, 0)]),
        "sink": hw.AblateSink(mode="renormalize"),
    }


def test_a_vision_transformer():
    model = tiny("vit")
    images, twins = torch.randn(2, 3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 1, 1])

    @torch.no_grad()
    def losses():
        return cross_entropy(model(images).logits, labels, reduction="none")

    by_name = few_conditions(captured(model, {"pixel_values": twins}))
    inputs = {"pixel_values": images, "labels": labels}
    result = evaluate(few_conditions(None), inputs, model, sources={"pixel_values": twins})
    assert_values(result, by_name, plain_values(model, by_name, losses), losses())


@pytest.mark.parametrize("kind", ["gps", "transformer"])
def test_a_graph_model(kind):
    from torch_geometric.data import Batch

    model, graphs = Net(kind), random_graphs(7, 9, 8)
    twins = [graph.clone().update({"x": graph.x.flip(0)}) for graph in graphs]

    def by_graph(nodes, batch):
        return torch.zeros(batch.num_graphs).index_add(0, batch.batch, nodes[:, 0])

    @torch.no_grad()
    def run(graphs=graphs):
        batch = Batch.from_data_list(graphs)
        return by_graph(model(batch.x, batch.edge_index, batch.edge_attr, batch.batch), batch)

    with hw.capture(model) as source:
        run(twins)
    by_name = few_conditions(source)
    result = evaluate(few_conditions(None), graphs, model, metric=by_graph, sources=twins, batch_size=2)
    assert_values(result, by_name, plain_values(model, by_name, run), run())


def test_edits_in_force_around_the_call_act_in_every_run_and_are_recorded():
    before, sink = attachments(MODEL), hw.AblateSink()
    with hw.intervene(MODEL, COOL):
        inside = evaluate({"sink": sink})
    beside = evaluate({"cool": COOL, "both": [COOL, sink]}).against("cool")
    for key in ("baseline", "value", "effect"):
        np.testing.assert_allclose(inside.per_input(key), beside.per_input(key), atol=1e-5)
    assert "This was measured under edits: Temperature(3.0)." in inside.findings()
    assert inside.protocol["conditions"] == {"sink": repr(sink)} and attachments(MODEL) == before


def test_a_reference_that_conditions_share_runs_once_and_as_the_inputs_do(calls):
    reference = token_lists(9, 9, 9, 9, 9, seed=2)
    by_head = {n: hw.AblateHeads([n], mode="position_mean", reference=reference) for n in range(3)}
    evaluate(by_head, token_lists(*[6] * 7), batch_size=7)
    assert calls.count(5) == 1

    # Each row's mean over this one text is the row itself, if both get the BOS token.
    text = [words(INPUTS[0])]
    itself = {"itself": hw.AblateHeads(None, mode="position_mean", reference=text)}
    result = evaluate(itself, [*text, words(INPUTS[0][::-1])], tokenizer=tiny_tokenizer(), bos=True)
    assert abs(result.per_input("effect")[0]) < 1e-5


def test_a_source_runs_only_as_far_as_its_patches_and_only_those_layers_are_kept(monkeypatch):
    held, with_source = [], hw.Patch._with_source
    monkeypatch.setattr(
        hw.Patch, "_with_source", lambda edit, source: held.append(list(source)) or with_source(edit, source)
    )
    evaluate({"late": hw.Patch(layers=1)}, sources=SOURCES)
    assert held == [[1]]

    # Only the sources hold token 60.
    seen, model = [], tiny("llama")
    model.get_input_embeddings().register_forward_hook(lambda _, args, out: seen.append(args[0].max().item()))
    model.model.layers[1].register_forward_hook(lambda *_: seen.append("last layer"))
    evaluate({"early": hw.Patch(layers=0)}, [[3, 4, 5]], model, sources=[[3, 60, 5]])
    assert seen[seen.index(60) + 1] != "last layer"


def test_a_patch_from_other_rows_takes_sources_of_any_length():
    longer = token_lists(4, 12, seed=3)

    def by_name(source):
        return {"last": hw.Patch(source, layers=1, queries=-1, source_queries=2)}

    @torch.no_grad()
    def leads():
        logits = MODEL(**padded(INPUTS, "left")).logits[:, -1]
        return logits[:, 7] - logits[:, 11]

    result = evaluate(by_name(None), sources=longer, metric=hw.logit_diff(7, 11))
    expected = plain_values(MODEL, by_name(captured(MODEL, padded(longer))), leads)
    assert_values(result, by_name(None), expected, leads())
    assert abs(result["effect"]) > 1e-3


@pytest.mark.parametrize(
    ("edits", "options", "cause"),
    [
        ({}, {}, "edits is empty"),
        (COOL, {}, "dict from each condition's name to its edits, not a Temperature"),
        ([COOL], {}, "not a list"),
        ({"a": COOL, "b": None}, {}, "Condition 'b' takes edits .* not None"),
        ({3: [COOL, hw.Sinks()]}, {}, "Condition 3 takes edits .* not Sinks"),
        ({"a": hw.AblateSink}, {}, "Condition 'a' takes edits"),
        ({1: COOL, "1": COOL}, {}, "both be called '1'"),
        ({"a": COOL, (0, 9): hw.Temperature(2.0, layers=9)}, {}, r"condition '\(0, 9\)': .*9"),
        ({"a": COOL, "b": hw.AblateHeads([(1, 4)])}, {}, "condition 'b': .*head"),
        ({"a": COOL, "b": hw.RouteHeads(torch.eye(3))}, {}, "condition 'b': matrix is 3 x 3"),
        ({"a": COOL, "b": [COOL, hw.Patch(site="v")]}, {}, "condition 'b': Patch.* no source. Pass sources="),
        ({"a": COOL}, {"sources": SOURCES}, "No condition uses sources="),
        ({"a": hw.Patch()}, {"sources": SOURCES[:1]}, "2 inputs but 1 sources"),
        ({"a": hw.Patch()}, {"sources": [SOURCES[0], SOURCES[0]]}, "[Ii]nput 1"),
        ({"a": COOL}, {"metric": "roc_auc"}, "roc_auc.* sink_ablation"),
        ({"a": COOL}, {"metric": hw.set_metric("roc_auc")}, "roc_auc.* sink_ablation"),
        ({"a": COOL}, {"metric": "los"}, "loss"),
    ],
)
def test_what_can_be_known_beforehand_is_refused_before_the_model_runs(edits, options, cause, calls):
    with pytest.raises(hw.InputError, match=cause):
        evaluate(edits, **options)
    assert not calls


def test_an_edit_that_processed_weights_would_change_is_refused():
    with pytest.raises(hw.NotApplicableError, match=r"condition 'sink': TransformerLens has changed"):
        evaluate({"cool": COOL, "sink": hw.AblateSink()}, model=bridge(tiny("gpt2"), compatibility=True))


def test_an_edit_must_select_something_in_the_whole_run_but_not_in_each_batch():
    texts, options = ["w5 w6 w7 w8", "w5 w9 w7 w8"], {"tokenizer": tiny_tokenizer(), "batch_size": 1}

    def knockout(word):
        return hw.Knockout(None, hw.matching(word))

    good = {"first": knockout("w6"), "second": knockout("w9")}
    result = evaluate(good, texts, **options)
    assert (abs(result.per_input("effect")) > 1e-4).values.tolist() == [[True, False], [False, True]]

    for edit, cause in [
        (knockout("w10"), "No token .*w10"),
        (hw.Knockout(0, 2), "Knockout.* selected nothing"),
    ]:
        with pytest.raises(hw.InputError, match=f"condition 'typo': {cause}") as caught:
            evaluate({"typo": [hw.AblateHeads([]), COOL, edit]} | good, texts, **options)
        kept = caught.value.partial_report
        assert kept["effect"][0].isnull()
        np.testing.assert_allclose(kept["effect"][1:], result["effect"], atol=1e-5)


def test_an_edit_of_a_decoder_that_never_runs_is_refused():
    model = tiny("t5")
    edits = {"encoder": hw.Temperature(3.0, layers=0), "decoder": hw.Temperature(3.0, layers=3)}
    with pytest.raises(hw.InputError, match=r"condition 'decoder': .* never ran.* a decoder needs labels"):
        evaluate(edits, model=model)
    labelled = padded(INPUTS) | {"labels": torch.tensor(token_lists(4, 4))}
    del labelled["position_ids"]
    assert (abs(evaluate(edits, labelled, model)["effect"]) > 1e-4).all()


def test_an_error_in_a_run_names_its_condition():
    class Breaks(hw.Edit):
        def z(self, z, tile):
            return z[..., :1]

    class Fails(hw.Edit):
        def z(self, z, tile):
            raise ZeroDivisionError

    with pytest.raises(hw.InputError, match=r"condition 'mine': .*shape"):
        evaluate({"cool": COOL, "mine": Breaks()})
    with pytest.raises(ZeroDivisionError, match="condition 'mine'"):
        evaluate({"cool": COOL, "mine": Fails()})
    with pytest.raises(hw.InputError, match="one number for each"):
        evaluate({"cool": COOL}, metric=lambda logits, batch: logits.mean())


def test_a_checkpoint_knows_each_conditions_edits_and_place(tmp_path):
    path = tmp_path / "kept"

    def mean(reference):
        return hw.AblateHeads([1], mode="mean", reference=reference)

    first = {"own": Boost(2.0), "mean": mean(SOURCES)}
    result = evaluate(first, checkpoint=path)
    for other in (first | {"own": Boost(3.0)}, first | {"mean": mean(INPUTS)}, dict(reversed(first.items()))):
        with pytest.raises(hw.FileError, match="edits"):
            evaluate(other, checkpoint=path)
    assert evaluate(first, checkpoint=path).data.identical(result.data)
