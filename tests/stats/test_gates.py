"""Transports, energies and per-head statistics through gates and norms, against brute force."""

import copy
from dataclasses import replace
from functools import cache

import gate_reference
import numpy as np
import pytest
import reference
import torch
from edit_cases import random_routing
from graph_models import random_graphs
from models import VOCAB, build, packed, padded, tiny, token_lists
from synthetic import random_call, streamed
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import TransformerConv

import headwalk as hw
from headwalk.captures import Connection

SAMPLED = {
    *reference.TRANSPORT,
    *("connection_energy", "transport_gain", "first_token_contribution"),
    *("head_first_token_share", "head_gain", "head_energy"),
}


def every_statistic(transport=None, queries=None, basis="residual", **edges):
    return [
        hw.Transport(**transport or {}, **edges, basis=basis, queries=queries),
        hw.Energy(**edges, basis=basis, queries=queries),
        hw.HeadWrites(basis=basis, queries=queries),
        hw.Contribution(queries=queries),
        hw.AttentionTo({"rest": slice(2, None)}, queries=queries),
    ]


def assert_within_error(key, found, error, expected, rtol=1e-4):
    found, error = np.asarray(found), np.asarray(error)
    assert found.shape == expected.shape, key
    assert (abs(found - expected) <= 4 * error + rtol * abs(expected) + rtol / 50).all(), (
        key,
        found,
        expected,
        error,
    )


def scaled_call(gate_size, scales_values=True, **options):
    """With what no real family has all at once: both biases, both scales, either sign, and NaN at padding."""
    call, plain = random_call(**options)
    (batch, heads, n, _), real, groups = call.attention.shape, call.tokens.real, call.v.shape[1]
    b_V, group = torch.randn(groups, 3), torch.arange(heads) // (heads // groups)
    s = torch.randn(batch, n, groups) / 2 + 1 if scales_values else torch.ones(batch, n, groups)
    g = torch.randn(batch, n, heads, gate_size) / 2 + 0.5 if gate_size else torch.ones(batch, n, heads, 1)
    layers = [
        gate_reference.GatedLayer(
            one.A, one.x, one.x, one.V, one.U, b_V[group].double(), s[row, own].T[group].double(),
            g[row, own].expand(-1, -1, 3).double(),
        )
        for row, (one, own) in enumerate(zip(plain, real, strict=True))
    ]  # fmt: skip
    s[~real], g[~real] = torch.nan, torch.nan
    return replace(
        call,
        v=s.mT[..., None] * (call.v + b_V[:, None]),
        weights=replace(call.weights, b_V=b_V, b_O=torch.randn(12)),
        value_scale=s if scales_values else None,
        gate=g if gate_size else None,
    ), layers


def assert_call_matches(values, layers, sampled=(), **options):
    for row, layer in enumerate(layers):
        for key, expected in gate_reference.statistics(layer, **options).items():
            if key in values:
                error = values.get(key + "_sampling_variance", values[key] * 0)[row].sqrt()
                assert bool(error.all()) == (key in sampled), key
                assert_within_error(key, values[key][row], error, expected)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("gate_size", "scales_values"), [(0, True), (1, False), (1, True)])
def test_scalars_are_exact(gate_size, scales_values, backend):
    call, layers = scaled_call(gate_size, scales_values, left=True, sinks=True)
    assert_call_matches(streamed([call], backend, every_statistic())[0], layers)
    values, ran = streamed([call], backend, [hw.Transport(max_edges=120)])
    assert ran == {"torch"}
    assert_call_matches({key: part[:1] for key, part in values.items()}, layers[:1], reference.TRANSPORT)


def test_kernels_that_know_no_scales_are_not_given_them():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    call, layers = scaled_call(1, lengths=(7,))
    call = Connection(call, 0, "").to(device)._call
    values, ran = streamed([call], "triton", [hw.Transport()])
    assert ran == {"torch"}
    assert_call_matches({key: part.cpu() for key, part in values.items()}, layers)


@pytest.mark.parametrize("uniform", [False, True])
def test_a_vector_gate_is_sampled_without_bias_or_else_exact(uniform):
    call, layers = scaled_call(3, left=True, sinks=True, before=6)
    edges = {"edges": "uniform" if uniform else "attention"}
    options = {"keys": slice(1, None), "uniform": uniform}
    values = streamed([call], "auto", every_statistic(edges | {"max_edges": 2**22}, keys=slice(1, None)))[0]
    assert_call_matches(values, layers, SAMPLED, **options)
    assert (
        values["isometry_deviation_sampling_variance"].sqrt() < 0.006 * values["isometry_deviation"]
    ).all()
    exact = hw.Transport(**edges, max_edges=None, keys=slice(1, None))
    assert_call_matches(streamed([call], "auto", [exact])[0], layers, **options)


def test_the_stated_errors_are_the_size_of_the_real_ones():
    call, (layer,) = scaled_call(3, lengths=(150,), before=5, width=12)
    copies = Connection(call, 0, "").select(batch=[0] * 60)._call
    values = streamed([copies], "auto", every_statistic()[:4])[0]
    for key, expected in gate_reference.statistics(layer).items():
        if key in SAMPLED:
            gaps, variance = (
                values[key].numpy() - expected,
                values[key + "_sampling_variance"].mean(0).numpy(),
            )
            assert (abs(gaps.mean(0)) < 4 * (variance / 60) ** 0.5).all(), key
            assert (abs(np.log((gaps**2).mean(0) / variance)) < np.log(2)).all(), key


def assert_connection_matches(connection, layers):
    writes, contributions = connection.head_outputs(), connection.contributions()

    def close(found, expected):
        assert_close(found.double(), expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))

    for row, (layer, real) in enumerate(zip(layers, connection.key_mask, strict=True)):
        slots = real.nonzero()[:, 0]
        close(writes[row, real], layer.writes.sum(2).transpose(0, 1))
        close(contributions[row, real][:, real], layer.writes.sum(0).norm(dim=-1))
        for basis in ("residual", "stored"):
            own = layer.in_basis(basis)
            close(
                connection.energy(basis=basis)[row, real],
                own.energies.sum(1) / (2 * own.state.square().sum()),
            )
        if layer.output is not None:
            close(connection.output()[row, real], layer.output)
        for i, j in layer.A.sum(0).nonzero()[::7].tolist():
            close(connection.transport(slots[i], slots[j], batch=row).AB, layer.O[i, j])
        close(connection.write(slots[i], slots[j], head=1, batch=row), layer.writes[1, i, j])
        close(connection.write(slots[i], batch=row), layer.writes[:, i].sum((0, 1)))
        if layer.x.shape == layer.state.shape:
            field, walk = torch.randn(*connection.key_mask.shape, layer.x.shape[1]), layer.A.mean(0)
            own = field[row, real].double()
            close(connection.propagator(field)[row, real], torch.einsum("ij,jd,ijde->ie", walk, own, layer.O))
            close(
                connection.generator.T(field)[row, real],
                own - torch.einsum("ij,ie,ijde->jd", walk, own, layer.O),
            )


@pytest.mark.parametrize("gate_size", [0, 1, 3])
def test_a_connection_is_exact_and_survives_a_file(gate_size, tmp_path):
    call, layers = scaled_call(gate_size, lengths=(9, 5), left=True)
    Connection(call, 0, "").select(batch=[1, 0]).to("cpu").save(tmp_path / "layer.safetensors")
    assert_connection_matches(hw.load_capture(tmp_path / "layer.safetensors"), layers[::-1])


_SMALL = dict(
    vocab_size=VOCAB, hidden_size=32, num_attention_heads=4, num_key_value_heads=2, intermediate_size=40,
    max_position_embeddings=64, pad_token_id=0, bos_token_id=1, eos_token_id=None, attention_bias=True,
)  # fmt: skip
# The last two layers read the first two's keys and values.
_GEMMA = dict(
    _SMALL, head_dim=6, num_hidden_layers=4, num_kv_shared_layers=2, sliding_window=4,
    layer_types=["sliding_attention", "full_attention"] * 2, vocab_size_per_layer_input=VOCAB,
    hidden_size_per_layer_input=4,
)  # fmt: skip
MODELS = {
    "qwen3_5": lambda: tiny(
        "qwen3_5",
        attention_bias=True,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
    ),
    "gemma3n": lambda: build(
        "Gemma3nForCausalLM", "sdpa", **_GEMMA, laurel_rank=4, activation_sparsity_pattern=[0.0] * 4
    ),
    "gemma4": lambda: build("Gemma4ForCausalLM", "sdpa", **_GEMMA, global_head_dim=8),
    "deepseek": lambda: tiny("deepseek"),
    "bitnet": lambda: build("BitNetForCausalLM", "sdpa", **_SMALL, num_hidden_layers=2),
}
INPUTS = token_lists(13, 8)
every_family = pytest.mark.parametrize("family", MODELS)


@cache
def model_of(family):
    return MODELS[family]()


@cache
def dense(family):
    return [gate_reference.gated_layers(model_of(family), ids) for ids in INPUTS]


@torch.no_grad()
def watched(model, batch, stats, **options):
    with hw.watch(model, stats=stats, **options) as probe:
        model(**batch)
    return probe.report()


@torch.no_grad()
def captured(model, batch, *edits):
    with hw.intervene(model, *edits) if edits else torch.no_grad(), hw.capture(model) as run:
        model(**batch)
    return run


def assert_report_matches(report, inputs_layers, sampled=(), but=(), **options):
    for key, expected in gate_reference.by_input(inputs_layers, **options).items():
        if key in but:
            continue
        error = report.sampling_error(key).values
        assert sampled is None or bool(error.all()) == (key in sampled), key
        assert_within_error(key, report[key].values, error, expected.mean(0))


def sampled_in(family):
    return SAMPLED if family == "qwen3_5" else ()


@every_family
def test_a_familys_statistics_match_brute_force_in_any_batch(family):
    model = model_of(family)
    report = watched(model, padded(INPUTS, "left"), every_statistic())
    assert_report_matches(report, dense(family), sampled_in(family))
    assert report.protocol["edges"] == ("sampled" if sampled_in(family) else "exact")
    reference.assert_same(
        report, hw.profile(model, INPUTS[::-1], stats=every_statistic(), batch_size=1, progress=False)
    )
    narrowed = watched(model, padded(INPUTS), every_statistic(queries=[3, 5, 6, 7], keys=slice(1, None)))
    assert_report_matches(narrowed, dense(family), None, rows=[3, 5, 6, 7], keys=slice(1, None))


@every_family
def test_a_familys_transports_rebuild_its_output(family):
    run = captured(model_of(family), padded(INPUTS, "left"))
    for number, layers in zip(run, zip(*dense(family), strict=True), strict=True):
        assert_connection_matches(run[number], layers)


@every_family
def test_decoding_steps_count_as_the_finished_text(family):
    model = model_of(family)
    with hw.watch(model, stats=every_statistic()) as probe, hw.capture(model) as run:
        ids = model.generate(torch.tensor([INPUTS[1]]), max_new_tokens=5, do_sample=False)[0, :-1].tolist()
    layers = gate_reference.gated_layers(model, ids)
    assert_report_matches(probe.report(), [layers], sampled_in(family))
    for step, layer in zip(run.calls[-1].values(), layers, strict=True):
        assert_close(step.transport(0, -4).AB.double(), layer.O[-1, -4], rtol=1e-4, atol=1e-5)
        assert_close(step.output()[0, 0].double(), layer.output[-1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "deepseek", "bitnet"])
def test_packing_and_sampled_rows(family):
    # Linear attention would carry one document into the next.
    only_full = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = tiny(family, **only_full) if family == "qwen3_5" else model_of(family)
    inputs = token_lists(40, 9)
    report = watched(model, padded(inputs), every_statistic(basis="stored"), max_rows=16)
    # In a sliding window only four rows see the first token, too few for eight replicates to give an error.
    but = [key for key in report if "first_token" in key and family == "gemma4"]
    assert_report_matches(
        report, [gate_reference.gated_layers(model, ids) for ids in inputs], None, but, basis="stored"
    )
    report = watched(model, padded(inputs), every_statistic(), max_rows=16)
    reference.assert_same(report, watched(model, packed([inputs])[0], every_statistic(), max_rows=16))


@every_family
def test_half_precision(family):
    model = copy.deepcopy(model_of(family)).bfloat16()
    layers = list(captured(model, padded(INPUTS)))[:1]
    report = watched(model, padded(INPUTS), every_statistic(), layers=layers)
    expected = gate_reference.by_input([own[:1] for own in dense(family)])
    for key in (*reference.TRANSPORT, *reference.ENERGY, "head_write", "head_gain"):
        assert_within_error(key, report[key], report.sampling_error(key), expected[key].mean(0), 0.05)


_WITHIN_GROUPS = torch.block_diag(*[torch.tensor([[0, 0.5], [-0.7, 0]])] * 2)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "bitnet"])
@pytest.mark.parametrize(
    "edit", [hw.LowRankOV(2), hw.RouteHeads(_WITHIN_GROUPS), hw.AblateHeads([1])], ids=repr
)
def test_records_stay_true_after_an_edit_to_the_values(family, edit):
    model, n, outputs = model_of(family), len(INPUTS[1]), []
    last = model.model.layers[-1].self_attn
    with last.register_forward_hook(lambda module, args, result: outputs.append(result[0][0, -1])):
        connection = captured(model, padded(INPUTS[1:]), edit)[len(model.model.layers) - 1]
    call, walk = connection._call, connection.walk()[0, -1]
    moved = 4 * sum(walk[j] * connection.x[0, j] @ connection.transport(-1, j) for j in range(n))
    s = 1 if call.value_scale is None else call.value_scale[0].repeat_interleave(2, 1).T
    bias = (connection.pattern()[0, :, -1] * s).sum(1)[:, None] * call.weights.b_V
    bias = bias if call.gate is None else bias * call.gate[0, -1]
    rebuilt = moved + bias.flatten() @ call.weights.W_O.flatten(0, 1) + call.weights.b_O
    assert_close(rebuilt, outputs[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_learned_routes_pass_through_the_scale_and_the_gate(family):
    model = copy.deepcopy(model_of(family))
    module, outputs = model.model.layers[1].self_attn, []
    module.v_proj.bias.data.zero_()
    module.register_forward_hook(lambda module, args, result: outputs.append(result[0][0, -1]))
    layer = captured(model, padded(INPUTS[1:]), random_routing(model)[0])[1]
    moved = sum(
        4 * walk * layer.x[0, j] @ layer.transport(-1, j) for j, walk in enumerate(layer.walk()[0, -1])
    )
    assert_close(moved + module.o_proj.bias, outputs[0], rtol=1e-4, atol=1e-4)


def test_what_has_no_right_answer_is_refused_with_its_cause():
    qwen, gemma, batch = model_of("qwen3_5"), model_of("gemma4"), padded(INPUTS)
    for model in (qwen, gemma):
        with pytest.raises(hw.NotApplicableError, match="a gate or a norm"):
            watched(model, batch, hw.Laplacian())
    for use in (lambda: captured(qwen, batch)[1].ov, lambda: hw.copying_scores(qwen)):
        with pytest.raises(hw.NotApplicableError, match="no fixed OV maps"):
            use()
    causes = {
        "scaled differently": hw.RouteHeads(torch.ones(4, 4)),
        "replaces z": hw.AblateHeads([1], mode="mean", reference=INPUTS),
    }
    for cause, edit in causes.items():
        with pytest.raises(hw.NotApplicableError, match=cause):
            captured(gemma, batch, edit)[0].transport(1, 0)


@pytest.mark.parametrize("family", ["qwen3_5", "bitnet"])
def test_writes_and_attributions_pass_through_the_gate_after_a_patch(family):
    model, batch, outputs = model_of(family), padded(INPUTS[1:]), []
    source, last = captured(model, padded(token_lists(8, seed=1))), model.model.layers[1].self_attn
    with last.register_forward_hook(lambda module, args, result: outputs.append(result[0][0, -1])):
        run = captured(model, batch, hw.Patch(source, heads=[0]))
    written = outputs[0] - last.o_proj.bias.detach()
    assert_close(run[1].write(-1), written, rtol=1e-4, atol=1e-4)
    assert float(run.logit_attribution([7]).sel(layer=1).sum()) == pytest.approx(
        float(run.unembed(written, position=-1, layer=1)[7]), rel=1e-3
    )


def test_compare_measures_the_scaled_transports():
    model, other = model_of("bitnet"), copy.deepcopy(model_of("bitnet"))
    with torch.no_grad():
        other.model.layers[0].self_attn.v_proj.weight[:8].mul_(3)
    found = hw.compare(model, other, INPUTS[:1], progress=False)["transport_distance"]
    for layer, a, b in zip(
        found, dense("bitnet")[0], gate_reference.gated_layers(other, INPUTS[0]), strict=True
    ):
        a, b = a.in_basis(), b.in_basis()
        weight = (a.A + b.A).mean(0)[..., None, None]
        expected = ((weight * (a.O - b.O) ** 2).sum() / (weight * (a.O**2 + b.O**2) / 2).sum()).sqrt()
        assert float(layer) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "bitnet"])
def test_the_energys_gradient_takes_in_the_gate_and_the_scale(family):
    model = reference.in_float64(model_of(family))
    module, ids = model.model.layers[1].self_attn, INPUTS[1]
    with hw.capture(model, layers=1, grad=True) as run:
        model(torch.tensor([ids]))
    weight = (module.q_proj if family == "qwen3_5" else module.v_proj).weight
    (gradient,), step, ends = torch.autograd.grad(run[1].energy().sum(), weight), torch.randn_like(weight), []
    for shift in (1e-3, -2e-3):
        weight.data += shift * step
        layer = gate_reference.gated_layers(model, ids)[0 if family == "qwen3_5" else 1]
        ends.append(gate_reference.statistics(layer)["connection_energy"])
    assert float((gradient * step).sum()) == pytest.approx((ends[0] - ends[1]) / 2e-3, rel=2e-3)


@pytest.mark.parametrize("concat", [True, False])
def test_a_graph_layers_beta_is_a_gate(concat):
    torch.manual_seed(0)
    conv, graphs = TransformerConv(12, 3 if concat else 12, 4, concat=concat, beta=True), random_graphs(8, 5)
    graphs = [Data(graph.x, graph.edge_index) for graph in graphs]
    layers = [gate_reference.conv_layer(conv, graph.x, graph.edge_index) for graph in graphs]
    report = hw.profile(conv, graphs, stats=[hw.Transport(), hw.Energy(), hw.HeadWrites()], progress=False)
    expected = gate_reference.by_input([[layer] for layer in layers])
    reference.assert_matches(report, expected, [key for key in expected if key in report])
    with hw.capture(conv) as run:
        conv(graphs[0].x, graphs[0].edge_index)
    assert_connection_matches(run[0], layers[:1])
