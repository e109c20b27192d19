"""Totals give the same whatever the order and grouping in which batches are added, and after saving."""

import random
from collections import Counter
from functools import reduce
from operator import add

import pytest
import torch

from headwalk.run.accumulator import Totals
from headwalk.run.sheet import Sheet
from headwalk.run.state import Pass, RunState


def saved_and_read(totals):
    return RunState.from_bytes(RunState({}, None, [Pass(totals)]).to_bytes(), "kept").passes[0].totals


@pytest.mark.parametrize("seed", range(5))
def test_any_order_and_any_checkpoints_give_the_plain_table(seed):
    generator = random.Random(seed)
    rows = [[generator.random() for _ in range(generator.randint(1, 4))] for _ in range(600)]
    batches, start = [], 0
    while start < len(rows):
        numbers = range(start, start := min(start + generator.randint(1, 4), len(rows)))
        sheet = Sheet(torch.tensor(numbers))
        values = [torch.tensor(rows[number], dtype=torch.float64) for number in numbers]
        sheet["ragged"] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=torch.nan)
        # Whole numbers in some batches and fractions in others.
        sheet["label"] = torch.tensor([number + 0.5 if numbers[0] % 2 else number for number in numbers])
        for number in numbers:
            sheet.sums["size", len(rows[number]), None] -= 1
            sheet.minima.setdefault(("first", len(rows[number])), number)
        batches.append(sheet.totals())
    labels = torch.cat([batch["label"] for batch in batches])

    generator.shuffle(batches)
    cut = generator.randrange(100, len(batches))
    totals = reduce(add, batches[cut:], Totals()) + saved_and_read(reduce(add, batches[:cut]))

    expected = torch.tensor([row + [torch.nan] * (4 - len(row)) for row in rows], dtype=torch.float64)
    torch.testing.assert_close(totals["ragged"], expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(totals["label"], labels) and totals.numbers.tolist() == list(range(600))
    sizes = list(map(len, rows))
    assert totals.sums == {("size", size, None): -count for size, count in Counter(sizes).items()}
    assert totals.minima == {("first", size): sizes.index(size) for size in set(sizes)}
    assert len(reduce(add, batches).rows["ragged"]) < 80 < len(batches)
