"""`explain_score` and `qk` on a padded batch, beside the dense reference on each input alone."""

import torch
from edit_reference import assert_close
from models import logits_of, padded, token_lists
from score_reference import scores_of

import headwalk as hw

INPUTS = token_lists(9, 6)


@torch.no_grad()
def captured(hosted, batch=None, **options):
    with hw.capture(hosted, **options) as run:
        logits_of(hosted, batch or padded(INPUTS, "left"))
    return run


def assert_table(found, names, expected):
    assert found.dims == ("query_part", "key_part")
    assert list(found.query_part.values) == list(found.key_part.values) == names
    assert_close(torch.tensor(found.values), expected)


def assert_sums_to_score(run, layer, head, query, key, row=0, cap=None, **options):
    total = torch.tensor(run.explain_score(layer, head, query, key, batch=row, **options).values).sum()
    scores = run[layer].scores()[row, head, query]
    gap = (total if cap is None else cap * (total / cap).tanh()) - scores[key]
    assert gap.abs() <= 1e-4 * scores[scores.isfinite()].abs().max()


def assert_scores_match(model, run, layer=1, side="left"):
    for row, ids in enumerate(INPUTS):
        reference, query = scores_of(model, ids, layer), len(ids) - 1 - row
        pads = len(INPUTS[0]) - len(ids) if side == "left" else 0
        for head, key in ((1, query - 2), (2, query)):
            names, table = reference.table(head)
            edge = layer, head, query + pads, key + pads
            assert_table(run.explain_score(*edge, batch=row), names, table[query, key])
            assert_sums_to_score(run, *edge, row, getattr(model.config, "attn_logit_softcapping", None))
            lead = run.explain_score(*edge, batch=row, against=query - 1 + pads)
            assert_table(lead, names, table[query, key] - table[query, query - 1])


def without_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    return model


def assert_qk_gives_products(layer):
    """For every two real tokens of each input, in a model with no biases."""
    products = layer.q @ layer.k.repeat_interleave(layer.n_heads // layer.k.shape[1], 1).mT
    qk, slots = layer.qk, torch.arange(products.shape[2])
    matrices = torch.stack([qk(offset).AB for offset in range(1 - len(slots), len(slots))])
    by_pair = matrices[slots[:, None] - slots + len(slots) - 1]
    found = torch.einsum("bid,ijhde,bje->bhij", layer.x, by_pair, layer.x)
    is_real = layer.key_mask[:, None, :, None] & layer.key_mask[:, None, None]
    assert_close(found.where(is_real, 0), products.where(is_real, 0))
