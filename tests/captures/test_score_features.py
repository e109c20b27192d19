"""`explain_score(features=)` with real sae-lens autoencoders, whose own `forward` gives each feature's part."""

import copy
import warnings

import pytest
import sae_lens
import torch
from edit_reference import assert_close
from models import bridge, padded, tiny, token_lists
from sae_lens.saes.sae import SAEMetadata
from score_cases import INPUTS, assert_sums_to_score, assert_table, captured
from score_reference import scores_of

import headwalk as hw

# Untrained features explain little, and say so.
pytestmark = pytest.mark.filterwarnings("ignore:The autoencoder's error")

KINDS = {
    "standard": ("StandardSAE", {}),
    "gated": ("GatedSAE", {}),
    "jumprelu": ("JumpReLUSAE", {}),
    "topk": ("TopKSAE", {"k": 5}),
    "rescaled": ("TopKSAE", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    "signed": ("AbsTopKSAE", {"k": 5}),
    "pursuit": ("MatchingPursuitSAE", {"max_iterations": 4}),
}


def autoencoder(kind="topk", hook=None, centred=None, width=32, **options):
    name, own = KINDS.get(kind, (kind, {}))
    loading = {} if centred is None else {"center_writing_weights": centred}
    metadata = SAEMetadata(hook_name=hook, model_from_pretrained_kwargs=loading)
    torch.manual_seed(0)
    config = getattr(sae_lens, f"{name}Config")(d_in=width, d_sae=48, metadata=metadata, **own, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sae = getattr(sae_lens, name)(config)
    sae.b_dec.data.normal_(std=0.2)
    return sae.requires_grad_(False)


def feature_parts(sae, states):
    """What the reconstruction loses without each feature, and what it misses."""
    sae = copy.deepcopy(sae).double()
    whole, parts = sae(states), {}
    for number in range(48):
        activations = sae.encode(states).index_fill(1, torch.tensor(number), 0)
        parts[f"feature {number}"] = whole - sae.decode(activations)
    return parts | {"error": states - whole}


def assert_features_match(found, names, expected):
    """An inactive feature has no label, and its part is zero."""
    assert abs(found).sum("key_part").all() and abs(found).sum("query_part").all()
    for labels in (found.query_part.values, found.key_part.values):
        assert list(labels) == [name for name in names if name in labels]
    assert_table(found.reindex(query_part=names, key_part=names, fill_value=0), names, expected)


@pytest.mark.parametrize("normalisation", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_and_normalisation(kind, normalisation):
    model, sae = tiny("qwen3"), autoencoder(kind, normalize_activations=normalisation)
    run, reference = captured(model), scores_of(model, INPUTS[1], 1)
    parts = feature_parts(sae, reference.stream)
    found = run.explain_score(1, 2, 8, 5, batch=1, features=sae)
    names, table = reference.table(2, parts)
    assert_features_match(found, names, table[5, 2])
    assert_sums_to_score(run, 1, 2, 8, 5, 1, features=sae)


def test_against_the_mean_has_every_keys_features():
    model, sae, (ids,) = tiny("llama"), autoencoder(), token_lists(21)
    reference = scores_of(model, ids, 1)
    names, table = reference.table(0, feature_parts(sae, reference.stream))
    found = captured(model, padded([ids]), layers=[1]).explain_score(
        1, 0, 20, 5, features=sae, against="mean"
    )
    assert_features_match(found, names, table[20, 5] - table[20].mean(0))


@pytest.mark.parametrize(
    ("hook", "first_sender"),
    [
        ("blocks.2.hook_resid_pre", None),
        ("blocks.1.hook_resid_post", None),
        ("model.layers.1", None),
        ("blocks.1.hook_resid_mid", "mlp 1"),
        ("blocks.1.hook_in", "1.0"),
        ("blocks.0.hook_out", "1.0"),
    ],
)
def test_an_earlier_autoencoder_leaves_the_senders_since_as_parts(hook, first_sender):
    model, sae = tiny("qwen2", num_hidden_layers=3), autoencoder(hook=hook)
    reference = scores_of(model, INPUTS[0], 2)
    senders = list(reference.parts)
    since = senders[senders.index(first_sender) :] if first_sender else []
    read = {None: reference.stream, "mlp 1": reference.mlp_inputs[1], "1.0": reference.streams[1]}
    parts = feature_parts(sae, read[first_sender]) | {name: reference.parts[name] for name in since}
    names, table = reference.table(1, parts)
    found = captured(model, layers=[1, 2]).explain_score(2, 1, 8, 3, features=sae)
    assert_features_match(found, names, table[8, 3])


def test_one_trained_on_the_centred_stream_gets_it_in_any_host():
    model, sae = tiny("gpt2"), autoencoder(hook="blocks.1.hook_resid_pre", centred=True)
    model.transformer.wpe.weight.data += 3
    reference, processed = scores_of(model, INPUTS[0], 1), captured(bridge(model, True))
    names, table = reference.table(1, feature_parts(sae, processed[1].residual[0].double()))
    for run in (captured(model), processed):
        assert_features_match(run.explain_score(1, 1, 8, 3, features=sae), names, table[8, 3])
    with pytest.raises(hw.InputError, match="has been centred"):
        processed.explain_score(1, 1, 8, 3, features=autoencoder(centred=False))


def test_a_temporal_autoencoder_gets_the_tokens_before():
    model, sae = tiny("llama"), autoencoder("TemporalSAE", n_heads=2, bottleneck_factor=2, kval_topk=5)
    reference, exact = scores_of(model, INPUTS[1], 1), copy.deepcopy(sae).double()
    novel, predicted = (codes[0] for codes in exact.encode_with_predictions(reference.stream[None]))
    parts = {f"feature {number}": novel[:, number, None] * exact.W_dec[number] for number in range(48)}
    parts |= {
        "predicted": predicted @ exact.W_dec,
        "error": reference.stream - exact(reference.stream[None])[0],
    }
    names, table = reference.table(0, parts)
    assert_features_match(
        captured(model).explain_score(1, 0, 8, 5, batch=1, features=sae), names, table[5, 2]
    )


class Coordinates:
    """Each coordinate is a feature, but for those left out."""

    def __init__(self, kept):
        self.W_dec = torch.eye(32)[kept]

    def encode(self, states):
        return states @ self.W_dec.T


def test_any_object_with_encode_and_a_decoder_serves_and_a_good_one_is_silent():
    run = captured(tiny("gpt2"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = run.explain_score(1, 0, 8, 3, features=Coordinates(slice(None)))
    assert found.shape == (34, 34) and found.attrs == {"unexplained": 0, "error_share": 0}
    assert_close(torch.tensor(found.values.sum()), run[1].scores()[0, 0, 8, 3])


def test_an_explanation_that_is_mostly_error_warns():
    model = tiny("llama")
    with pytest.warns(hw.HeadwalkWarning, match="squared length"):
        found = captured(model).explain_score(1, 0, 8, 3, features=Coordinates(slice(3)))
    assert found.attrs["unexplained"] > 0.5
    # The head reads only the one coordinate that the features miss.
    model.model.layers[1].self_attn.k_proj.weight.data[:, 1:] *= 1e-3
    with pytest.warns(hw.HeadwalkWarning, match="supplies more of this score"):
        found = captured(model).explain_score(1, 0, 8, 3, features=Coordinates(slice(1, None)))
    assert found.attrs["unexplained"] < 0.5 < found.attrs["error_share"]


def test_features_that_are_not_of_this_stream_are_refused():
    class Bent(Coordinates):
        def decode(self, activations):
            return activations.tanh() @ self.W_dec

    class Pairs(Coordinates):
        def encode(self, states):
            return states.topk(3)

    run = captured(tiny("gpt2"))
    refusals = [
        ("another width", autoencoder(width=24)),
        ("not the residual stream", autoencoder(hook="blocks.0.hook_mlp_out")),
        ("not the residual stream", autoencoder(hook="transformer.h.0.mlp")),
        ("comes after layer 1", autoencoder(hook="blocks.1.hook_resid_post")),
        ("comes after layer 1", autoencoder(hook="blocks.1.hook_resid_mid")),
        ("transcoder", autoencoder("Transcoder", d_out=32, apply_b_dec_to_input=False)),
        ("is not one", torch.eye(32)),
        (r"decode\(\) is not", Bent(slice(None))),
        ("one tensor", Pairs(slice(None))),
    ]
    for message, features in refusals:
        with pytest.raises(hw.InputError, match=message):
            run.explain_score(1, 0, 8, 3, features=features)
