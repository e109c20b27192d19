"""`Connection.z` and `Connection.scores()`."""

import pytest
import torch
from edit_cases import CASES, INPUTS, steers
from edit_reference import assert_close, edited_run
from graph_models import Net, dense_run, random_graphs
from models import HOSTS, in_host, logits_of, packed, padded, tiny

import headwalk as hw


def assert_same_scores(found, expected):
    assert torch.equal(found == -torch.inf, expected == -torch.inf)
    assert_close(found.nan_to_num(neginf=0), expected.nan_to_num(neginf=0))


def assert_rows_match(layer, dense):
    z, scores = layer.z, layer.scores()
    for row, (real, own) in enumerate(zip(layer.key_mask, dense, strict=True)):
        assert_close(z[row, real], own.z.transpose(0, 1))
        assert_same_scores(scores[row][:, real][:, :, real], own.final_scores)
        assert not z[row, ~real].any()
        assert scores[row][:, ~real].isneginf().all() and scores[row][:, :, ~real].isneginf().all()


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_they_follow_the_edits_and_survive_saving(family, host, tmp_path):
    model = tiny(family)
    hosted = in_host(model, host)
    names = ["own scores", "own pattern and states", "scale attention", "stacked against the order of sites"]
    for edits, specs in [([hw.Temperature(1)], []), steers(32, 6), *(CASES[name] for name in names)]:
        with hw.intervene(hosted, edits), hw.capture(hosted) as run:
            logits_of(hosted, padded(INPUTS, "left"))
        run.save(tmp_path / "run")
        dense = [edited_run(model, ids, specs)[1][0] for ids in INPUTS]
        assert_rows_match(run[0], dense)
        assert_rows_match(hw.load_capture(tmp_path / "run")[0], dense)
        assert_rows_match(run[0].select(batch=[1]), dense[1:])


@torch.no_grad()
def test_packed_rows_and_decoding_steps():
    model = tiny("llama")
    dense = [edited_run(model, ids, [])[1][1] for ids in INPUTS]
    with hw.capture(model) as run:
        logits_of(model, packed([INPUTS])[0])
        cache = model(torch.tensor(INPUTS[:1])[:, :-1]).past_key_values
        model(torch.tensor(INPUTS[:1])[:, -1:], past_key_values=cache)
    assert_rows_match(run.calls[0][1], dense)
    assert_close(run.calls[2][1].scores()[0], dense[0].final_scores[:, -1:])
    assert_close(run.calls[2][1].z[0, 0], dense[0].z[:, -1])


@pytest.mark.parametrize(
    ("family", "dtype"), [("bloom", torch.float32), ("bloom", torch.half), ("t5", torch.float32)]
)
@torch.no_grad()
def test_scores_hold_any_position_bias(family, dtype):
    model, batch = tiny(family).to(dtype), padded(INPUTS)
    del batch["position_ids"]
    with hw.capture(model) as run:
        model(**batch, **({"decoder_input_ids": batch["input_ids"][:, :3]} if family == "t5" else {}))
    for layer in (run[number] for number in run):
        assert_close(layer.scores().softmax(-1).nan_to_num(), layer.pattern())
        assert layer.scores()[1, :, :, 5:].isneginf().all()


@torch.no_grad()
def test_a_sparse_layer_with_parallel_edges():
    net, (graph,) = Net("gat"), random_graphs(7)
    edits, specs = CASES["knockout in a circuit"]
    with hw.intervene(net, edits), hw.capture(net) as run:
        net(graph.x, graph.edge_index, graph.edge_attr)
        twice = [*range(graph.num_edges), 0, 0, 5]
        net(graph.x, graph.edge_index[:, twice], graph.edge_attr[twice])
    assert_rows_match(run.calls[0][0], dense_run(net, graph, specs)[1][:1])
    assert_close(run.calls[1][0].scores().softmax(-1), run.calls[1][0].pattern())


@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_z_retains_the_gradient_that_a_vector_added_to_it_gets(host):
    hosted, batch = in_host(tiny("llama"), host), padded(INPUTS)
    with hw.capture(hosted, grad=True) as run:
        logits = logits_of(hosted, batch)
    run[0].z.retain_grad()
    logits[:, 3, 5].sum().backward()
    vector = torch.zeros(4, 6, requires_grad=True)
    with hw.intervene(hosted, hw.Steer(vector, heads=range(4), layers=0)):
        logits_of(hosted, batch)[:, 3, 5].sum().backward()
    assert_close(run[0].z.grad.sum((0, 1)), vector.grad)
    with pytest.raises(hw.NotApplicableError, match="is rebuilt"):
        run[0].scores().retain_grad()


def test_under_dropout_z_is_rebuilt_unless_an_edit_has_replaced_it():
    model = tiny("llama", attention_dropout=0.5).train()
    with hw.intervene(model, hw.Steer(torch.ones(6), heads=[(1, 0)])), hw.capture(model) as run:
        model(torch.tensor(INPUTS[:1]))
    assert_close(run[0].z[0], edited_run(tiny("llama"), INPUTS[0], [])[1][0].z.transpose(0, 1))
    with pytest.raises(
        hw.NotApplicableError, match=r"Connection\.z does not apply to layer 1: its z was not kept"
    ):
        _ = run[1].z
