"""`Steer`, and the point after W_O at which it acts."""

import copy
from contextlib import nullcontext

import pytest
import torch
import written_models as written
from edit_cases import INPUTS, assert_edits_match, spec, steers
from edit_reference import assert_close, edited_run
from graph_models import LAYERS, SIZE, WIDTH, Net, dense_run, random_graphs
from models import HOSTS, attachments, bridge, in_host, logits_of, packed, padded, tiny
from reference import SINKS, assert_matches, stack_statistics
from torch import nn
from torch_geometric.data import Batch

import headwalk as hw

IDS = torch.tensor(INPUTS[:1])
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))
LLAMA = tiny("llama")


def watching(model, is_watched):
    return hw.watch(model) if is_watched else nullcontext()


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "bert", "opt"])
def test_it_matches_the_dense_reference(family, host):
    model = tiny(family)
    hosted = in_host(model, host)
    assert_edits_match(model, hosted, *steers(32, getattr(model.config, "head_dim", 8)))


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("bloom", "transformer.h.1.self_attention.dense"),
        ("falcon", "transformer.h.1.self_attention.dense"),
        ("deepseek", "model.layers.1.self_attn.o_proj"),
        ("qwen3_5", "model.layers.1.self_attn.o_proj"),
        ("t5", "encoder.block.1.layer.0.SelfAttention.o"),
    ],
)
def test_other_families_get_it_after_their_output_projection(family, name, is_watched):
    model = tiny(family)
    batch = {"input_ids": IDS, **({"decoder_input_ids": IDS[:, :3]} if family == "t5" else {})}
    before = attachments(model)
    with watching(model, is_watched), hw.intervene(model, hw.Steer(VECTOR, layers=1)):
        found = model(**batch).logits
    assert attachments(model) == before
    model.get_submodule(name).register_forward_hook(lambda module, args, output: output + VECTOR)
    assert_close(found, model(**batch).logits)


class Einsums(nn.Module):
    def __init__(self, *options):
        super().__init__()
        self.heads = 4
        self.W_Q, self.W_K, self.W_V = (nn.Parameter(torch.randn(4, 16, 4) / 4) for _ in range(3))
        self.W_O, self.b_O = nn.Parameter(torch.randn(4, 4, 16) / 4), nn.Parameter(torch.randn(16))

    def forward(self, x, real=None):
        q, k, v = (torch.einsum("bpd,hdk->bphk", x, W) for W in (self.W_Q, self.W_K, self.W_V))
        pattern = torch.einsum("bqhk,bphk->bhqp", q, k).softmax(-1)
        z = torch.einsum("bhqp,bphk->bqhk", pattern, v)
        return torch.einsum("bqhk,hkd->bdq", z, self.W_O).mT + self.b_O


class OwnOutputBias(written.Mixer):
    def __init__(self, *options):
        super().__init__(*options)
        self.d.bias, self.b_O = None, nn.Parameter(torch.randn(written.WIDTH))

    def forward(self, x, real=None):
        q, k, v = (part(x).unflatten(-1, (4, -1)).transpose(1, 2) for part in (self.a, self.b, self.c))
        return nn.functional.linear(
            self.mix(q, k, v, None).transpose(1, 2).flatten(2), self.d.weight, self.b_O
        )


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("kind", ["module", "einsum", "own bias", "multihead"])
def test_plain_torch_layers_get_it_as_a_larger_output_bias(kind, is_watched):
    torch.manual_seed(0)
    model, given, bias = {
        "module": lambda: (written.Small(), IDS, "cells.1.mixer.d.bias"),
        "einsum": lambda: (nn.Sequential(Einsums(), Einsums()), torch.randn(2, 5, 16), "1.b_O"),
        "own bias": lambda: (written.Small(cell=OwnOutputBias), IDS, "cells.1.b_O"),
        "multihead": lambda: (
            nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8), 2, enable_nested_tensor=False).eval(),
            torch.randn(5, 2, 16),
            "layers.1.self_attn.out_proj.bias",
        ),
    }[kind]()
    twin = copy.deepcopy(model)
    vector = torch.randn_like(twin.get_parameter(bias))
    twin.get_parameter(bias).data += vector
    with watching(model, is_watched), hw.intervene(model, hw.Steer(vector, layers=1)):
        assert_close(model(given), twin(given))


@pytest.mark.parametrize("kind", LAYERS)
def test_graph_layers(kind):
    net, graphs = Net(kind), random_graphs(7, 5)
    edits, specs = steers(WIDTH, WIDTH if kind == "gat_mean" else SIZE)
    batch = Batch.from_data_list(graphs)
    for is_watched in (False, True):
        with watching(net, is_watched), hw.intervene(net, edits):
            found = net(batch.x, batch.edge_index, batch.edge_attr, batch.batch)
        assert_close(found, torch.cat([dense_run(net, graph, specs)[0] for graph in graphs]))


def test_a_layer_with_no_known_output_projection_is_refused():
    net, (graph,) = Net("own_sparse"), random_graphs(7)
    net.layers[1].attend = hw.EdgeAttention(4, SIZE, descriptor_size=WIDTH)
    with (
        pytest.raises(hw.UnsupportedModelError, match=r"Layer 1's output cannot be edited.*heads="),
        hw.intervene(net, hw.Steer(torch.ones(WIDTH))),
    ):
        net(graph.x, graph.edge_index, graph.edge_attr)


@torch.no_grad()
def test_each_input_gets_its_own_vector_however_they_are_batched():
    vectors, by_head = torch.stack([VECTOR, -2 * VECTOR]), torch.linspace(-2, 2, 48).view(2, 1, 4, 6)
    edits = hw.Steer(vectors[:, None], layers=0, queries=-1), hw.Steer(by_head, heads=[1, 2], layers=0)
    runs = [
        edited_run(
            LLAMA,
            ids,
            [
                spec("steer", vector=vector, layers=[0], queries=[-1]),
                spec("z", function=lambda z, own=own: z + own[0, :, None], layers=[0], heads=[1, 2]),
            ],
        )
        for ids, vector, own in zip(INPUTS, vectors, by_head, strict=True)
    ]
    batch, places = packed([INPUTS])
    with hw.intervene(LLAMA, *edits):
        logits = logits_of(LLAMA, batch)
        report = hw.profile(LLAMA, INPUTS, stats=[hw.Sinks()], batch_size=1, progress=False)
        with pytest.raises(hw.InputError, match="vectors for 2 inputs, but there are 3 rows"):
            logits_of(LLAMA, padded([*INPUTS, INPUTS[0]]))
    for place, (expected, _) in zip(places, runs, strict=True):
        assert_close(logits[place], expected)
    assert_matches(report, stack_statistics([[layer.dense() for layer in run] for _, run in runs]), SINKS)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
@torch.no_grad()
def test_generation_is_steered_and_measured(options):
    edit, specs = (
        hw.Steer(VECTOR, layers=0, queries="generated"),
        [spec("steer", vector=VECTOR, layers=[0], queries=slice(9, None))],
    )
    options = dict(
        options, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    # Only a cached generation can be watched.
    with watching(LLAMA, "use_cache" not in options) as probe, hw.intervene(LLAMA, edit):
        made = LLAMA.generate(IDS, **options)
    logits, layers = edited_run(LLAMA, made.sequences[0, :-1].tolist(), specs)
    assert_close(torch.cat(made.logits), logits[-4:])
    if probe is not None:
        assert_matches(probe.report(), stack_statistics([[layer.dense() for layer in layers]]), SINKS)


@pytest.mark.parametrize("host", ["transformers", "bridge"])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
@torch.no_grad()
def test_only_the_steered_layer_loses_its_transports(family, host):
    model = tiny(family)
    hosted, specs = in_host(model, host), [spec("steer", vector=VECTOR, layers=[0], queries=[2])]
    layers = edited_run(model, INPUTS[0], specs)[1]
    with hw.intervene(hosted, hw.Steer(VECTOR, layers=0, queries=2)):
        with hw.capture(hosted) as run:
            hosted(IDS)
        report = hw.profile(hosted, IDS, stats=[hw.Sinks()], progress=False)
    assert_matches(report, stack_statistics([[layer.dense() for layer in layers]]), SINKS)
    assert_close(run[1].output()[0], layers[1].output)
    with pytest.raises(hw.NotApplicableError, match="Steer adds to its output"):
        run[0].output()
    # What a first call learns of the layer's norms must not be spoilt.
    assert_matches(
        hw.profile(hosted, IDS, progress=False),
        stack_statistics([[layer.dense() for layer in edited_run(model, INPUTS[0], [])[1]]]),
    )


def test_the_bridge_shows_it_to_hooks_and_processed_weights_change_nothing():
    model = tiny("gpt2")
    edits, specs = steers(32, 8)
    logits, layers = edited_run(model, INPUTS[0], specs)
    by_head = bridge(model)
    by_head.set_use_attn_result(True)
    for hosted in (bridge(model), by_head, bridge(model, compatibility=True)):
        with hw.intervene(hosted, edits):
            found, cache = hosted.run_with_cache(IDS)
        assert_close(found[0].log_softmax(-1), logits.log_softmax(-1))
        written, expected = cache["blocks.1.attn.hook_out"][0], layers[1].output
        assert_close(written - written.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(None, 32), ([1], 6)])
def test_a_vector_gets_its_gradient_and_is_read_afresh(heads, width, checkpointed):
    model, vector = tiny("llama"), VECTOR[:width].clone().requires_grad_()
    if checkpointed:
        model.train().gradient_checkpointing_enable()

    def reference(own):
        at_z = spec("z", function=lambda z: z + own, heads=heads, layers=[0])
        specs = [at_z if heads else spec("steer", vector=own, layers=[0])]
        return edited_run(LLAMA, INPUTS[0], specs)[0].square().mean()

    edit = hw.Steer(vector, heads=heads, layers=0)
    with hw.intervene(model, edit):
        for _ in range(2):
            vector.grad = None
            model(IDS, use_cache=False).logits.square().mean().backward()
            assert_close(vector.grad, torch.autograd.grad(reference(vector), vector)[0], 1e-3)
            vector.data -= 0.5
    vector.data[0] = torch.nan
    with pytest.raises(hw.InputError, match=r"holds nan at \[0\]"):
        hw.intervene(model, edit)


def test_any_other_vector_is_copied_and_described_by_its_content():
    vector = VECTOR.clone()
    edit = hw.Steer(vector, layers=0)
    vector += 1
    assert edit == hw.Steer(VECTOR, layers=0) != hw.Steer(vector, layers=0)
    assert repr(edit).startswith("Steer(<vector 32 ") and repr(edit) != repr(hw.Steer(vector, layers=0))
    assert_edits_match(LLAMA, LLAMA, [edit], [spec("steer", vector=VECTOR, layers=[0])])


@pytest.mark.parametrize(
    ("vector", "heads", "message"),
    [
        (torch.ones(6), None, r"shape \[6\], but each token's attention output in layer 0 is \[32\]"),
        (torch.ones(32), [1], r"shape \[32\], but each token's z in layer 0 is \[4, 6\]"),
        (torch.ones(1), None, r"shape \[1\]"),
        (torch.ones(2, 6), [1, 2], "a row for each of the layer's heads"),
        (torch.ones(4, 6), [3, 2, 1, 0], "for the heads as listed"),
        (torch.ones(2, 32), None, "a Steer for each"),
        (torch.ones(1, 9, 32), None, "a Steer for each"),
        (torch.ones(2, 4, 6), [1], "a Steer for each"),
        (torch.tensor(2.0), None, "an entry for each feature"),
        ([1.0, float("inf")], None, r"holds inf at \[1\]"),
        (["a"], None, "array of numbers"),
    ],
)
def test_a_vector_that_does_not_fit_is_named(vector, heads, message):
    with pytest.raises(hw.InputError, match=message), hw.intervene(LLAMA, hw.Steer(vector, heads=heads)):
        LLAMA(IDS)
