import pytest
import reference
import torch
from models import padded, tiny, token_lists

import headwalk as hw


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "bert"])
def test_every_view_matches_the_dense_layer(family):
    model, inputs = tiny(family), token_lists(10, 8)
    with hw.capture(model, layers=-1) as run:
        model(**padded(inputs))
    layer, dense = run[1], reference.dense_layers(model, inputs[1])[1]
    walk = dense.A.mean(0)
    close(layer.walk()[1, :8, :8], walk)
    close(layer.ov.AB, dense.M)
    close(layer.ov[2].T.AB, dense.M[2].T)
    close(layer.transport(7, 2, batch=1).AB, dense.O[7, 2])
    values = torch.einsum("jd,hdk->hjk", dense.x, dense.V) + dense.b_V[:, None]
    close(layer.head_outputs()[1, :8], (dense.A @ values @ dense.U).transpose(0, 1))
    for basis in ("residual", "stored"):
        own = dense.in_basis(basis)
        gaps = (own.x[:, None] - torch.einsum("jd,ijde->ije", own.x, own.O)).square().sum(-1)
        close(layer.energy(basis=basis)[1, :8], (walk * gaps).sum(-1) / (2 * own.x.square().sum()))
    for padding in (
        layer.energy()[1, 8:],
        layer.output()[1, 8:],
        layer.pattern()[1, :, 8:],
        layer.walk()[1, :, 8:],
    ):
        assert not padding.any()


def test_a_capture_is_not_changed_by_later_training():
    model = tiny("llama")
    with hw.capture(model) as run:
        model(torch.tensor(token_lists(8)))
    before = run[0].output()
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()
    assert torch.equal(run[0].output(), before) and not before.requires_grad


def test_what_does_not_exist_is_refused():
    model = tiny("llama")
    with hw.capture(model, layers=[1]) as run:
        model(**padded(token_lists(8, 3)))
    for cause, use in {
        "no edge from query 2 to key 5": lambda: run[1].transport(2, 5),
        "padding": lambda: run[1].transport(5, 1, batch=1),
        "query 8 is out of range": lambda: run[1].transport(8, 0),
        "not captured": lambda: run[0],
    }.items():
        with pytest.raises(hw.HeadwalkError, match=cause):
            use()
