"""The residual basis: against dense float64, and the same however a function's weights are stored."""

import copy
import re

import numpy as np
import pytest
import reference
import torch
from folders import FIXTURES
from models import VOCAB, bridge, build, padded, tiny, token_lists, traced, words
from torch import nn
from torch.nn import functional as F
from written_models import WIDTH, Mixer, Small

import headwalk as hw

INPUTS = token_lists(12, 7, 10, 9)
FAMILIES = ["gpt2", "llama", "neox", "gemma2", "olmo2", "bert"]
QUIET = {"progress": False}
SMALL = dict(
    vocab_size=VOCAB, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=40
)


def sublayers(model):
    """For each layer: its pre-norm or None, the linear layers that read that, and as `reference.projections`."""
    names = {module: name for name, module in model.named_modules()}
    for value, columns, out in reference.projections(model):
        attention, _, block = (model.get_submodule(names[value].rsplit(".", n)[0]) for n in (1, 1, 2))
        norm = getattr(block, "ln_1", None) or getattr(block, "input_layernorm", None)
        readers = [part for part in attention.children() if hasattr(part, "weight") and part.weight.ndim == 2]
        yield norm, [part for part in readers if part is not out], value, columns, out


def fold_gains(model):
    """Moves each pre-norm's gain and bias into the linear layers that read it."""
    for norm, readers, *_ in sublayers(model):
        offset = type(norm).__name__ == "Gemma2RMSNorm"
        for linear in readers:
            if getattr(norm, "bias", None) is not None:
                linear.bias += norm.bias @ reference.matrix(linear)
            reference.matrix(linear).mul_((norm.weight + offset)[:, None])
        norm.weight.fill_(1 - offset)
        if getattr(norm, "bias", None) is not None:
            norm.bias.zero_()


def smooth_gains(model):
    """As SmoothQuant: each feature is scaled up in the norm, and down in the linear layers."""
    factors = torch.logspace(-1, 1, 32)
    for norm, readers, *_ in sublayers(model):
        offset = type(norm).__name__ == "Gemma2RMSNorm"
        norm.weight.copy_((norm.weight + offset) * factors - offset * 1.0)
        if getattr(norm, "bias", None) is not None:
            norm.bias *= factors
        for linear in readers:
            reference.matrix(linear).div_(factors[:, None])


def scale_values(model):
    for _, _, value, columns, out in sublayers(model):
        reference.matrix(value)[:, columns] *= 7
        if value.bias is not None:
            value.bias[columns] *= 7
        out.weight /= 7


def scale_stream(model):
    """Everything that writes to the stream is 5 times as large, and the norms that read it have 25 times the eps."""
    is_gemma = model.config.model_type == "gemma2"
    writers = (
        "post_attention_layernorm|post_feedforward_layernorm"
        if is_gemma
        else "c_proj|o_proj|down_proj|dense|dense_4h_to_h"
    )
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.clone())
    for name, module in model.named_modules():
        writes = re.fullmatch(writers, name.rpartition(".")[2])
        if writes or isinstance(module, nn.Embedding):
            for parameter in module.parameters():
                offset = float(is_gemma and parameter.ndim == 1)
                parameter.copy_((parameter + offset) * 5 - offset)
        elif "Norm" in type(module).__name__:
            eps = "eps" if hasattr(module, "eps") else "variance_epsilon"
            setattr(module, eps, 25 * getattr(module, eps))


def scale_outputs(model):
    """A norm after the sublayer takes the factor out again."""
    for name, module in model.named_modules():
        if name.endswith("o_proj"):
            module.weight *= 5
        if name.endswith("post_attention_layernorm"):
            eps = "eps" if hasattr(module, "eps") else "variance_epsilon"
            setattr(module, eps, 25 * getattr(module, eps))


PRE_NORMED = ["gpt2", "llama", "neox", "gemma2"]
REWRITES = [
    *(
        (family, rewrite)
        for family in PRE_NORMED
        for rewrite in (fold_gains, smooth_gains, scale_stream, bridge)
    ),
    *((family, scale_values) for family in FAMILIES),
    *((family, scale_outputs) for family in ("gemma2", "olmo2")),
]


def numbers_apart(findings):
    text = " ".join(findings)
    return re.sub(r"-?\d+\.\d+(e-\d+)?", "#", text), [
        float(n[0]) for n in re.findall(r"(-?\d+\.\d+(e-\d+)?)", text)
    ]


def assert_same_report(model, twin, inputs, **options):
    first, second = (hw.profile(each, inputs, **QUIET, **options) for each in (model, twin))
    assert first.protocol["basis"] == "residual" and not first.protocol["skipped"]
    reference.assert_same(first, second, rtol=2e-4)
    (words, numbers), (twins_words, twins_numbers) = (numbers_apart(r.findings()) for r in (first, second))
    assert words == twins_words and "than random heads" in words
    # The last printed digit may round the other way.
    assert numbers == pytest.approx(twins_numbers, rel=0.011, abs=0.0011)


def assert_no_difference(model, twin, inputs, **options):
    comparison = hw.compare(model, twin, inputs, **QUIET, **options)
    assert float(comparison["transport_distance"].max()) < 1e-4
    assert sum("agree to within 0.0001 in every layer" in line for line in comparison.findings()) == 2


@pytest.mark.parametrize(("family", "rewrite"), REWRITES, ids=lambda part: getattr(part, "__name__", part))
@torch.no_grad()
def test_rewriting_the_weights_changes_no_default_key_finding_or_comparison(family, rewrite):
    model = tiny(family)
    if rewrite is bridge:
        twin = bridge(model, compatibility=True)
    else:
        rewrite(twin := copy.deepcopy(model))
        ids = torch.tensor(INPUTS[:1])
        torch.testing.assert_close(twin(ids).logits, model(ids).logits, rtol=1e-3, atol=1e-3)
    assert_same_report(model, twin, INPUTS)
    assert_no_difference(model, twin, INPUTS)


@torch.no_grad()
def test_the_stored_basis_does_see_a_rewrite():
    model = tiny("gpt2")
    smooth_gains(twin := copy.deepcopy(model))
    assert float(hw.compare(model, twin, INPUTS, basis="stored", **QUIET)["transport_distance"].min()) > 0.5


@pytest.mark.parametrize("family", ["gemma2", "bert"])
def test_a_model_is_no_different_from_itself_or_from_its_processed_self(family):
    model = tiny(family)
    assert_no_difference(model, model, INPUTS)
    assert_no_difference(model, bridge(model, compatibility=True), INPUTS)


def test_gpt2_has_one_report_raw_and_processed(gpt2, gpt2_tokenizer):
    processed = bridge(gpt2, compatibility=True)
    texts = [
        "The ferry left at dawn with forty sheep on board, and came back at dusk with none.",
        "Nobody had told the new cook that the stove ran hot, so the first loaves burned.",
        "When the river rose, the village moved its bees to the hill behind the old school.",
    ]
    inputs = gpt2_tokenizer(texts)["input_ids"]
    assert_same_report(gpt2, processed, inputs, bos=False, layers=[0, 4, 7, 11])
    assert_no_difference(gpt2, processed, inputs, bos=False, layers=[0, 11])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_both_bases_in_one_run_match_dense_float64(family, backend):
    model = tiny(family)
    stored = [hw.Transport(basis="stored", prefix="stored_"), hw.Energy(basis="stored", prefix="stored_")]
    with hw.watch(
        model, stats=[hw.Transport(), hw.Energy(), *stored], backend=backend, per_input=True
    ) as probe:
        model(**padded(INPUTS, "left"))
    report, keys = probe.report(), reference.TRANSPORT + reference.ENERGY
    reference.assert_matches(report, reference.statistics(model, INPUTS), keys)
    reference.assert_matches(report, reference.statistics(model, INPUTS, basis="stored"), keys, "stored_")
    assert report.protocol["basis"] == "residual, stored"
    assert all(np.array_equal(report[key], report["stored_" + key]) for key in keys) == (family == "bert")


@pytest.mark.slow
def test_the_default_runs_in_the_fused_kernels_alone():
    pytest.importorskip("triton")
    model = tiny("gemma2").to("cuda" if torch.cuda.is_available() else "cpu")
    assert hw.profile(model, token_lists(5), backend="triton", **QUIET).protocol["backend"] == "triton"


@torch.no_grad()
def test_a_feature_whose_gain_is_zero_still_counts_in_the_state():
    model = tiny("gpt2")
    model.transformer.h[1].ln_1.weight[:3] = torch.tensor([0, 1e-6, -1e-3])
    reference.assert_matches(hw.profile(model, INPUTS, **QUIET), reference.statistics(model, INPUTS))


def test_a_gain_or_a_multiplier_that_changes_between_runs_is_read_again():
    model = build("GraniteForCausalLM", **SMALL, num_key_value_heads=2, residual_multiplier=0.22)
    block = model.model.layers[1]
    for change in (
        lambda: None,
        lambda: block.input_layernorm.weight.data.mul_(torch.linspace(0.2, 3, 32)),
        lambda: setattr(block, "residual_multiplier", 0.7),
    ):
        change()
        reference.assert_matches(hw.profile(model, INPUTS, **QUIET), reference.statistics(model, INPUTS))


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_first_call_under_dropout_or_a_steering_hook_finds_the_same_norms(family):
    model = tiny(
        family, **(dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.3) if family == "gpt2" else {})
    )
    expected = {key: part[:, :1] for key, part in reference.statistics(model, INPUTS).items()}
    if family == "gpt2":
        model.train()
    else:
        model.model.layers[0].self_attn.register_forward_hook(lambda _, args, out: (3 * out[0] + 1, *out[1:]))
    with hw.watch(model, layers=[0]) as probe:
        model(**padded(INPUTS))
    reference.assert_matches(probe.report(), expected, reference.TRANSPORT + reference.ENERGY)


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_hook_that_scales_the_first_call_leaves_no_trace(side):
    model = tiny("gpt2")
    attention = model.transformer.h[0].attn
    if side == "input":
        handle = attention.register_forward_pre_hook(lambda _, args: (args[0] / 2,))
    else:
        handle = attention.register_forward_hook(lambda _, args, out: (out[0] / 2, *out[1:]))
    with hw.watch(model, per_input=True) as probe:
        model(torch.tensor(INPUTS[:1]))
        handle.remove()
        model(torch.tensor(INPUTS[1:2]))
    expected = reference.statistics(model, INPUTS[1:2])
    np.testing.assert_allclose(
        probe.report().per_input("gram_diagonal")[1], expected["gram_diagonal"][0], 1e-4
    )
    reference.assert_matches(hw.profile(model, INPUTS[1:2], **QUIET), expected)


def test_an_nnsight_edit_in_the_first_call_is_no_reason_to_refuse():
    model = tiny("gpt2")
    wrapped, expected = traced(model), reference.statistics(model, INPUTS[:1])
    with hw.watch(wrapped, layers=[0]) as probe, wrapped.trace(words(INPUTS[0])):
        wrapped.transformer.h[0].attn.output[0][:, 2:] = 0
    reference.assert_matches(
        probe.report(), {key: part[:, :1] for key, part in expected.items()}, reference.ENERGY
    )


@torch.no_grad()
def test_an_output_that_rounding_hides_is_no_reason_to_refuse():
    """As on a first token with massive activations."""
    model = tiny("llama")
    model.model.embed_tokens.weight[1] *= 1e5
    model = model.bfloat16()
    with hw.watch(model, per_input=True) as probe:
        model(torch.tensor([[1]]))
        model(torch.tensor(INPUTS[:1]))
    expected = reference.statistics(model, INPUTS[:1])["transport_gain"][0]
    np.testing.assert_allclose(probe.report().per_input("transport_gain")[1], expected, rtol=0.05)


def test_decoding_and_a_saved_capture_keep_the_basis(tmp_path):
    model = tiny("gemma2")
    with hw.watch(model) as probe:
        ids = model.generate(torch.tensor(INPUTS[:1]), max_new_tokens=6, do_sample=False)[:, :-1]
    expected = reference.statistics(model, ids.tolist())
    reference.assert_matches(probe.report(), expected, reference.TRANSPORT + reference.ENERGY)
    with hw.capture(model) as run:
        model(torch.cat([ids.flip(1), ids]))
    run.select(batch=1).save(tmp_path / "run.safetensors")
    energy = hw.load_capture(tmp_path / "run.safetensors")[1].energy().sum()
    assert float(energy) == pytest.approx(expected["connection_energy"][0, 1], rel=1e-4)


def test_a_released_capture_has_only_the_stored_basis():
    layer = next(iter(hw.load_capture(FIXTURES / "capture-v1.safetensors").values()))
    with pytest.raises(hw.HeadwalkError, match="did not record its norms; basis='stored'"):
        layer.energy()
    assert layer.energy(basis="stored").sum(-1).tolist() == pytest.approx([0.55496, 0.57517], rel=1e-4)


def test_a_sample_of_rows_is_unbiased():
    model, inputs = tiny("gemma2"), token_lists(*[40] * 48)
    stats = [hw.Transport(), hw.Energy(), hw.HeadWrites()]
    exact, sampled = (hw.profile(model, inputs, stats=stats, max_rows=rows, **QUIET) for rows in (None, 16))
    for key in ("isometry_deviation", "gram_diagonal", "gram_off_diagonal", "transport_gain", "head_write"):
        error = sampled.sampling_error(key)
        assert (abs(sampled[key] - exact[key]) < 4 * error).all() and (error < 0.02 * exact[key]).all(), key


class Joined(nn.Module):
    """`join(block, x)` is what the block computes."""

    def __init__(self, join):
        super().__init__()
        self.join, self.norm, self.mixer = join, nn.LayerNorm(WIDTH), Mixer("fused")
        self.gamma = nn.Parameter(torch.linspace(0.1, 0.9, WIDTH))

    def forward(self, x, real=None):
        return self.join(self, x)


def joined(join):
    return Small(cell=lambda *options: Joined(join))


@torch.no_grad()
def dense_first_layer(model, ids, before, ends):
    block, x = copy.deepcopy(model.cells[0]).double(), model.words.weight[ids].double()
    mixer, state = block.mixer, before(block, x)
    q, k = (part(state).unflatten(-1, (4, -1)).transpose(0, 1) for part in (mixer.a, mixer.b))
    A = (q @ k.mT / 2).masked_fill(torch.ones(len(ids), len(ids)).triu(1).bool(), -torch.inf).softmax(-1)
    weights = reference.head_weights(mixer.c, torch.arange(WIDTH), mixer.d, 4)
    return reference.DenseLayer(A, state, *weights, None, ends=ends(block, x))


def normed_ends(norm, x, multiplier=1.0):
    return reference.Ends(*[reference.DenseNorm(norm, x)] * 2, multiplier=multiplier)


JOINS = {
    "a gain for each feature": (
        lambda b, x: x + b.gamma * b.mixer(b.norm(x)),
        lambda b, x: b.norm(x),
        lambda b, x: normed_ends(b.norm, x, b.gamma.detach()),
    ),
    "a number in the code": (
        lambda b, x: x + b.mixer(b.norm(x)) / 3,
        lambda b, x: b.norm(x),
        lambda b, x: normed_ends(b.norm, x, 1 / 3),
    ),
    "a norm that is a function": (
        lambda b, x: x + b.mixer(F.rms_norm(x, (WIDTH,), b.gamma, 1e-6)),
        lambda b, x: F.rms_norm(x, (WIDTH,), b.gamma, 1e-6),
        lambda b, x: normed_ends(torch.nn.utils.skip_init(nn.RMSNorm, WIDTH, eps=1e-6).double().apply(
            lambda norm: norm.weight.copy_(b.gamma)), x),
    ),
    "a skip that carries the norm's result": (
        lambda b, x: (state := b.norm(x)) + b.mixer(state),
        lambda b, x: b.norm(x),
        lambda b, x: None,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", JOINS)
def test_other_ways_to_join_the_stream(name):
    join, before, ends = JOINS[name]
    model = joined(join)
    expected = reference.stack_statistics([[dense_first_layer(model, ids, before, ends)] for ids in INPUTS])
    report = hw.profile(model, INPUTS, layers=[0], **QUIET)
    reference.assert_matches(report, expected, reference.TRANSPORT + reference.ENERGY)


@pytest.mark.parametrize(
    "join",
    [
        lambda b, x: x + b.mixer((b.gamma * x).tanh()),
        lambda b, x: x + b.mixer(b.norm(x)).tanh(),
        lambda b, x: x + b.mixer(b.norm(x).relu()),
    ],
)
def test_a_layer_with_no_residual_basis_gives_no_stored_values_in_its_place(join):
    model, ids = joined(join), torch.tensor(INPUTS[:1])
    with pytest.warns(hw.HeadwalkWarning, match="residual basis is unknown.*basis='stored'"):
        report = hw.profile(model, INPUTS, **QUIET)
    assert set(report.protocol["skipped"]) == {"Transport", "Energy"} and "transport_gain" not in report
    with hw.capture(model) as run:
        model(ids)
    with pytest.raises(hw.HeadwalkError, match="basis='stored'"):
        run[0].energy()
    stored = hw.profile(model, ids, stats=hw.Energy(basis="stored"), **QUIET)["connection_energy"]
    assert float(stored[0]) == pytest.approx(float(run[0].energy(basis="stored").sum()), rel=1e-4)


def test_a_basis_of_another_name_is_refused():
    for make in (hw.Transport, hw.Energy, hw.HeadWrites):
        with pytest.raises(hw.InputError, match="residual"):
            make(basis="raw")
