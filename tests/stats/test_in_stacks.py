"""The further statistics measure a short prompt's layers together, each under its own weights."""

import pytest
import reference
import torch
from models import padded, tiny, token_lists
from work import Work

import headwalk as hw

STATISTICS = [
    hw.Bounds(),
    hw.HeadRoles(),
    hw.Distance(keys=slice(1, None)),
    hw.Coverage([3, 5], sinks=1),
    hw.Contribution(),
    hw.HeadWrites(),
    hw.HeadWrites(basis="stored", queries=-1),
    hw.AttentionTo({"first": 0, "next": slice(1, 4)}, per_query=True),
]


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("stat", STATISTICS, ids=lambda stat: type(stat).__name__)
def test_a_stack_gives_the_same_numbers_in_fewer_operations(stat, family, monkeypatch):
    model = tiny(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 4})
    batch = padded(token_lists(9, 5, 7))

    def measured():
        with Work() as work, hw.watch(model, stats=[stat], per_input=True) as probe:
            model(**batch)
        return probe.report(), work.operations

    # The first call finds out how the layers are built.
    measured()
    together, few = measured()
    monkeypatch.setattr(type(stat), "_takes_stack", lambda self, call: False)
    alone, more = measured()
    reference.assert_same(alone, together, rtol=1e-5)
    assert few < more
