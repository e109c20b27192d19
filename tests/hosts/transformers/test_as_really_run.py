"""Models as researchers load and call them: each gives the right number, or a refusal that names the cause."""

import copy

import numpy as np
import peft
import pytest
import reference
import safetensors.torch
import torch
import transformers as tf
from edit_cases import CASES
from edit_reference import assert_close, edited_run
from graph_models import Net, random_graphs
from models import FAMILIES, VOCAB, build, in_host, logits_of, packed, padded, tiny, token_lists
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch_geometric.nn import GATConv, TransformerConv
from transformers.masking_utils import sdpa_mask

import headwalk as hw

QUIET = {"progress": False}
INPUTS = token_lists(14, 10)
IDS = torch.tensor(INPUTS[:1])


@pytest.mark.parametrize("family", ["llama", "neox"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_pattern_is_that_of_the_rounded_q_and_k(family, dtype):
    model = tiny(family)
    # Large scores, as in a trained model, which rounding moves visibly.
    for name, weight in model.named_parameters():
        weight.data *= 6 if "q_proj" in name or "k_proj" in name or "query_key_value" in name else 1
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is scaled_dot_product_attention:
                seen.append([part[0].to(dtype).double() for part in args[:2]])
            return function(*args, **(kwargs or {}))

    with torch.no_grad(), torch.autocast("cpu", dtype):
        with Spy():
            clean = model(IDS).logits
        with hw.capture(model) as run, hw.watch(model) as probe:
            assert torch.equal(model(IDS).logits, clean)
        for edits, _ in CASES.values():
            with hw.intervene(model, *edits):
                assert not torch.equal(model(IDS).logits, clean)
    for layer, (q, k) in enumerate(seen):
        scores = q @ k.repeat_interleave(len(q) // len(k), 0).mT / q.shape[-1] ** 0.5
        pattern = scores.masked_fill(torch.ones(14, 14).triu(1).bool(), -torch.inf).softmax(-1)
        assert_close(run[layer].pattern()[0], pattern)
        assert_close(
            torch.tensor(probe.report()["first_token_score"][layer].values), pattern[..., 0].mean(-1)
        )
    assert len(seen) == 2 and not probe.report().protocol["skipped"]


def registered(name, keeps_mask):
    def attention(module, q, k, v, mask, scaling=None, **ignored):
        mask = mask if keeps_mask else None
        z = scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scaling, enable_gqa=True
        )
        return z.transpose(1, 2), None

    tf.AttentionInterface.register(name, attention)
    tf.AttentionMaskInterface.register(name, sdpa_mask)
    return name


@pytest.mark.parametrize("attention", ["sdpa", "ignores_the_cap"])
def test_a_soft_cap_that_the_kernel_ignores_is_left_out(attention):
    registered("ignores_the_cap", keeps_mask=True)
    uncapped = tiny("gemma2", attn_logit_softcapping=None)
    try:
        model = tiny("gemma2", attention)
        model(IDS)
    except ValueError:
        pytest.skip("this release of transformers refuses a soft cap under sdpa")
    reference.assert_matches(hw.profile(model, INPUTS, **QUIET), reference.statistics(uncapped, INPUTS))
    edits, specs = CASES["temperature"]
    with hw.intervene(model, *edits):
        assert_close(model(IDS).logits[0], edited_run(uncapped, INPUTS[0], specs)[0])


def test_a_function_that_loses_its_mask_is_refused_whatever_ran_before():
    model, nearly_full = (
        tiny("llama", registered("loses_its_mask", keeps_mask=False)),
        token_lists(14, 13, 14),
    )
    for batch in ({"input_ids": IDS}, padded(INPUTS, "right")):
        with hw.watch(model):
            model(**batch)
    for batch in (padded(INPUTS, "left"), padded(nearly_full, "left"), packed([INPUTS])[0]):
        with pytest.raises(hw.UnsupportedModelError, match="does not compute softmax"), hw.watch(model):
            model(**batch)


def test_a_model_that_reuses_its_layer_is_never_passed_off_as_one_layer():
    sizes = dict(
        vocab_size=VOCAB, embedding_size=8, hidden_size=32, num_attention_heads=4, intermediate_size=40
    )
    albert, looped = build("AlbertModel", num_hidden_layers=12, **sizes), tiny("llama")
    looped.model.layers.extend(list(looped.model.layers))
    looped.config.num_hidden_layers = 4
    graph = Net("gat_mean")
    graph.layers.append(graph.layers[0])
    for model, inputs, count in ((albert, INPUTS, 12), (looped, INPUTS, 4), (graph, random_graphs(6), 3)):
        assert hw.profile(model, inputs, **QUIET).data.sizes["layer"] == count
        assert hw.norm_sweep(model, inputs, layers=0, factors=[2], **QUIET).data.sizes["layer"] == count
        assert hw.compare(model, model, inputs, layers=range(count), **QUIET).data.sizes["layer"] == count
    assert hw.find_sinks(looped, INPUTS, ratio=1, **QUIET).table["layer"].max() > 1
    assert hw.massive_activations(looped, INPUTS, min_size=0, min_ratio=2, **QUIET)["layer"].max() == 3
    for experiment in (hw.graphons, lambda m, i, **more: hw.compare(m, m, i, **more)):
        with pytest.raises(hw.InputError, match="several times"):
            experiment(looped, INPUTS, **QUIET)


def test_random_tokens_and_experiments_on_dinov2_do_not_depend_on_batching():
    model = build("Dinov2ForImageClassification", **FAMILIES["vit"][1])
    images = torch.randn(5, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    together, alone = (
        hw.sink_ablation(model, images, metric=lambda logits, batch: logits[:, 0], batch_size=size, **QUIET)
        for size in (5, 1)
    )
    on_vit = hw.sink_ablation(
        tiny("vit"), images, metric=lambda logits, batch: logits[:, 0], target="first", **QUIET
    )
    first = hw.sink_ablation(
        model, images, metric=lambda logits, batch: logits[:, 0], target="first", **QUIET
    )
    np.testing.assert_array_equal(first["random_position"], on_vit["random_position"])
    np.testing.assert_array_equal(together["random_position"], alone["random_position"])
    reference.assert_same(together, alone)
    reference.assert_same(*(hw.norm_sweep(model, images, factors=[8], batch_size=n, **QUIET) for n in (5, 2)))


def test_prompt_tuning_is_refused_and_its_base_model_counts_the_virtual_tokens():
    model = peft.get_peft_model(
        tiny("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    )
    with pytest.raises(hw.UnsupportedModelError, match="4 virtual tokens"):
        hw.profile(model, INPUTS, **QUIET)
    with (
        pytest.raises(hw.UnsupportedModelError, match="get_base_model"),
        hw.intervene(model, hw.Knockout(None, [1])),
    ):
        model(IDS)
    with hw.watch(model.get_base_model()) as probe:
        model(IDS)
    assert probe.report().protocol["lengths"]["max"] == 18
    with pytest.warns(hw.HeadwalkWarning, match="adds 4 tokens"):
        hw.profile(model.get_base_model(), INPUTS, forward=lambda _, batch: model(**batch), **QUIET)
    with model.disable_adapter():
        reference.assert_matches(
            hw.profile(model, INPUTS, **QUIET), reference.statistics(tiny("llama"), INPUTS)
        )


def test_a_mask_of_minus_ten_thousand_is_padding_in_bf16_too():
    torch.manual_seed(0)
    layer, x = (
        nn.MultiheadAttention(8, 2, batch_first=True).bfloat16().eval(),
        torch.randn(2, 9, 8).bfloat16(),
    )
    hidden = torch.arange(9) >= torch.tensor([[9], [6]])
    reports = []
    for mask in (hidden, (hidden * -1e4).bfloat16()):
        with hw.watch(layer, stats=hw.Sinks()) as probe:
            layer(x, x, x, key_padding_mask=mask)
        reports.append(probe.report())
    assert reports[1].protocol["lengths"] == {"min": 6, "max": 9, "total": 15}
    reference.assert_same(*reports)


class Doubled(GATConv):
    def forward(self, x, edge_index):
        return 2 * super().forward(x, edge_index)


def test_a_graph_layers_output_is_checked_against_what_it_returns():
    (graph,) = random_graphs(8)
    with hw.capture(layer := Doubled(12, 3, 4)) as run:
        layer(graph.x, graph.edge_index)
    assert_close(run[0].pattern().sum(-1), torch.ones(1, 4, 8))
    with pytest.raises(hw.NotApplicableError, match="a subclass"):
        run[0].output()
    for layer, skip in ((TransformerConv(12, 3, 4), "lin_skip"), (GATConv(12, 3, 4, residual=True), "res")):
        with hw.capture(layer) as run:
            result = layer(graph.x, graph.edge_index)
        assert_close(run[0].output()[0], result - getattr(layer, skip)(graph.x))


def test_multi_token_prediction_is_refused_as_assisted_decoding():
    model = tiny("llama")

    def generate(self, *args, **options):
        # No small model has the extra heads, and the refusal comes at the first forward call.
        return self(IDS)

    model.__class__ = type("WithExtraHeads", (type(model),), {"generate": generate})
    for block in (hw.watch(model), hw.intervene(model, hw.AblateSink())):
        with pytest.raises(hw.UnsupportedModelError, match="assisted decoding"), block:
            model.generate(IDS, use_mtp=True)


TRANSFORMS = {
    "grad": lambda loss, x: torch.func.grad(loss)(x),
    "jvp": lambda loss, x: torch.func.jvp(loss, (x,), (x,))[1],
    "vmap": lambda loss, x: torch.func.vmap(loss)(torch.stack([x, 2 * x])),
}
PLAINLY = {
    "grad": lambda loss, x: torch.autograd.grad(loss(x := x.requires_grad_()), x)[0],
    "jvp": lambda loss, x: (PLAINLY["grad"](loss, x) * x).sum(),
    "vmap": lambda loss, x: torch.stack([loss(x), loss(2 * x)]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_works_or_is_refused_by_name(name):
    model = tiny("llama", "eager")
    x, worked = model.model.embed_tokens(IDS).detach(), 0

    def loss(x):
        return model(inputs_embeds=x, use_cache=False).logits.square().mean()

    for block in (hw.watch(model), hw.capture(model)):
        with pytest.raises(hw.UnsupportedModelError, match=r"torch\.func"), block:
            TRANSFORMS[name](loss, x)
    for edits in [
        *(edits for edits, _ in CASES.values()),
        [hw.AblateSink("random")],
        [hw.CrossHeadRouting(model)],
    ]:
        try:
            with hw.intervene(model, *edits):
                assert_close(TRANSFORMS[name](loss, x.clone()), PLAINLY[name](loss, x.clone()), rtol=1e-3)
            worked += 1
        except hw.UnsupportedModelError as refusal:
            assert "torch.func" in str(refusal)
    # Under grad and jvp, all but the random target and the two cases that read the weights.
    assert worked == (0 if name == "vmap" else len(CASES) - 1)


def dense_gradients(model, ids):
    """Of a loss, at layer 1's k, v and x, from the model's own projections. GPT-2 does not rotate k."""
    model, seen = reference.in_float64(model), {}
    model.transformer.h[1].attn.c_attn.register_forward_hook(
        lambda _, args, qkv: seen.update(x=args[0], qkv=qkv)
    )
    x, qkv = torch.autograd.grad(model(torch.tensor([ids])).logits.square().sum(), [seen["x"], seen["qkv"]])
    q, k, v = (part[0].unflatten(-1, (4, 8)).transpose(0, 1) for part in qkv.chunk(3, -1))
    return {"q": q, "k": k, "v": v, "x": x[0]}


@pytest.mark.parametrize(
    "host, is_packed", [("transformers", False), ("bridge", False), ("transformers", True)]
)
def test_retained_gradients_arrive(host, is_packed):
    model = tiny("gpt2")
    hosted, expected = in_host(model, host), dense_gradients(model, INPUTS[0])
    with hw.capture(hosted, grad=True) as run:
        logits = logits_of(hosted, packed([INPUTS])[0] if is_packed else padded(INPUTS[:1]))
    tensors = {name: getattr(run[1], name) for name in expected}
    for tensor in tensors.values():
        tensor.retain_grad()
    for times in (1, 2):
        logits.square().sum().backward(retain_graph=True)
        for name, tensor in tensors.items():
            assert_close(tensor.grad[0], times * expected[name])
    # What the user's own term adds counts once.
    tensors["v"].grad = None
    (logits.square().sum() + 100 * tensors["v"][0].sum()).backward()
    assert_close(tensors["v"].grad[0], expected["v"] + 100)


@pytest.mark.parametrize("kind", ["bloom", "gps", "gat", "transformer", "own_sparse", "own_dense"])
def test_a_retained_gradient_of_v_predicts_a_small_change_in_it(kind):
    (graph,) = random_graphs(7)
    model = (tiny(kind) if kind == "bloom" else Net(kind)).double()
    matrix = torch.zeros(4, 4, dtype=torch.float64, requires_grad=True)

    def loss():
        if kind == "bloom":
            return model(IDS).logits.square().sum()
        return model(graph.x.double(), graph.edge_index, graph.edge_attr.double()).square().sum()

    with hw.intervene(model, hw.RouteHeads(matrix, layers=1)):
        (expected,) = torch.autograd.grad(loss(), matrix)
    plain = loss()
    with hw.capture(model, grad=True) as run:
        value = loss()
    for tensor in (run[1].v, run[1].x):
        tensor.retain_grad()
    value.backward()
    assert_close(value, plain, rtol=1e-12)
    assert_close(torch.einsum("brnk,bsnk->rs", run[1].v.grad, run[1].v) * (1 - torch.eye(4)), expected)
    assert run[1].x.grad.abs().sum() > 0


def resaved(folder, change):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file, {"format": "pt"})


def test_a_folder_that_lacks_weights_is_refused_unless_the_run_does_not_use_them(tmp_path):
    model = tiny("llama")
    copy.deepcopy(model).save_pretrained(tmp_path)
    resaved(tmp_path, lambda weights: {f"module.{name}": part for name, part in weights.items()})
    with pytest.raises(hw.FileError, match=r"model\.embed_tokens\.weight.*such as module\."):
        hw.profile(tmp_path, INPUTS, **QUIET)
    resaved(
        tmp_path, lambda weights: {name[7:]: part for name, part in weights.items() if "lm_head" not in name}
    )
    reference.assert_matches(hw.profile(tmp_path, INPUTS, **QUIET), reference.statistics(model, INPUTS))
    with pytest.raises(hw.FileError, match=r"lm_head\.weight"):
        hw.sink_ablation(tmp_path, INPUTS, **QUIET)
    content = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(content[: len(content) // 2])
    with pytest.raises(hw.FileError, match="whole weights"):
        hw.profile(tmp_path, INPUTS, **QUIET)
