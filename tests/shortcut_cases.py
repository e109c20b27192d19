"""Conditions that take shortcuts, beside plain runs under the same edits."""

import logging
from contextlib import contextmanager

import torch
from edit_cases import Boost, Triple
from edit_reference import assert_close
from models import VOCAB, attachments, logits_of, padded, token_lists

import headwalk as hw

INPUTS = token_lists(9, 6, 11, 9)
WEIGHTS = torch.randn(64, VOCAB, generator=torch.Generator().manual_seed(3))


class _Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        self.seen.append(record.getMessage())


@contextmanager
def saying(*phrases):
    """Every message of the log must hold one of these, and each must occur. So no failed shortcut goes unseen."""
    log, messages = logging.getLogger("headwalk"), _Messages()
    log.addHandler(messages)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(messages)
        log.setLevel(logging.NOTSET)
    assert all(any(phrase in message for phrase in phrases) for message in messages.seen), messages.seen
    assert all(any(phrase in message for message in messages.seen) for phrase in phrases), messages.seen


def every_logit(logits, batch):
    """Changes if any real token's logits do."""
    return ((logits * WEIGHTS[: logits.shape[1]]).sum(-1) * batch["attention_mask"]).sum(1)


def at_the_end(logits, batch):
    last = logits[torch.arange(len(logits)), batch["attention_mask"].sum(1) - 1]
    return last[:, 5] - last[:, 6]


METRICS = {"own": (every_logit, every_logit), "built in": (hw.logit_diff(5, 6, position=-1), at_the_end)}


def conditions(layers):
    """Each point of a layer, rows that differ between the inputs, and windows of layers."""
    found = {}
    for layer in range(layers):
        at = {"layers": layer}
        own = [
            hw.AblateHeads([1], **at),
            hw.AblateHeads([0, 3], queries=-1, **at),
            hw.AblateHeads([2], queries=hw.each([2, None, 7, 4]), **at),
            hw.Knockout(slice(3, None), [1, 2], **at),
            hw.AblateSink("sink", **at),
            hw.LowRankOV(2, heads=[1], **at),
            Boost(2.0, queries=[3, -2], **at),
            hw.ScaleToken(-2, 2.5, site="attention_input", **at),
            hw.ScaleToken(3, 2.0, **at),
            Triple(queries=4, **at),
            hw.Temperature(0.5, layers=range(max(0, layer - 1), layer + 1), queries=slice(4, None)),
        ]
        found |= {f"{layer} {number}": edit for number, edit in enumerate(own)}
    return found


@torch.no_grad()
def assert_as_plain_runs(hosted, edits, metric, *said, inputs=INPUTS):
    metric, by_hand = METRICS[metric]
    module = hosted if isinstance(hosted, torch.nn.Module) else hosted._module
    before = attachments(module)
    with saying(*said):
        result = hw.evaluate(hosted, inputs, edits, metric=metric, progress=False)
    assert attachments(module) == before
    batch = padded(inputs)
    del batch["position_ids"]
    wanted = []
    for edit in edits.values():
        with hw.intervene(hosted, edit):
            wanted.append(by_hand(logits_of(hosted, batch), batch))
    assert_close(torch.tensor(result.per_input("value").values), torch.stack(wanted, 1), 2e-5)
    return result
