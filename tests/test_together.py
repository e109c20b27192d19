"""Host, precision, layout, edit and statistic, drawn together. Each draw is right, or is refused by name."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import reference
import torch
from edit_cases import CASES
from edit_reference import assert_close, edited_run
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st
from models import HOSTS, in_host, logits_of, packed, padded, tiny, token_lists

import headwalk as hw

STATISTICS = {
    hw.Sinks: ["first_token_score", "sink_score", "peak_share", "entropy", "row_mass"],
    hw.Walk: reference.WALK,
    hw.Transport: reference.TRANSPORT,
    hw.Energy: reference.ENERGY,
}
# The weights' dtype, autocast's, and the error allowed: 1e-4, or else 16 roundings of that format.
PRECISIONS = {
    "float32": (torch.float32, None, 1e-4),
    "float64": (torch.float64, None, 1e-4),
    "float16": (torch.float16, None, 2**-6),
    "bfloat16": (torch.bfloat16, None, 2**-3),
    "autocast float16": (torch.float32, torch.float16, 2**-6),
    "autocast bfloat16": (torch.float32, torch.bfloat16, 2**-3),
}
EDITS = {"none": ([], []), **CASES}


@cache
def models(family, attention, dtype, host):
    """The reference gets the same rounded weights."""
    model = tiny(family, attention).to(dtype)
    return model, in_host(model, host)


def laid_out(documents, layout, dtype):
    if layout in ("left", "right"):
        batch = padded(documents, layout)
        return batch, [(row, mask == 1) for row, mask in enumerate(batch["attention_mask"])]
    batch, places = packed([documents], layout)
    if "attention_mask" in batch:
        batch["attention_mask"] = batch["attention_mask"].double().clamp(min=torch.finfo(dtype).min).to(dtype)
    return batch, places


@settings(max_examples=150, phases=[Phase.generate])
@given(
    family=st.sampled_from(["gpt2", "llama", "neox", "qwen3"]),
    attention=st.sampled_from(["sdpa", "eager"]),
    host=st.sampled_from(HOSTS),
    precision=st.sampled_from(list(PRECISIONS)),
    layout=st.sampled_from(["left", "right", "positions", "mask"]),
    edit=st.sampled_from(list(EDITS)),
    statistic=st.sampled_from(list(STATISTICS)),
    lengths=st.lists(st.integers(5, 16), min_size=2, max_size=3),
)
def test_any_combination(family, attention, host, precision, layout, edit, statistic, lengths):
    (dtype, autocast, slack), (edits, specs) = PRECISIONS[precision], EDITS[edit]
    (model, hosted), documents = models(family, attention, dtype, host), token_lists(*lengths)
    batch, places = laid_out(documents, layout, dtype)
    try:
        with (
            torch.no_grad(),
            torch.autocast("cpu", autocast, enabled=autocast is not None),
            hw.intervene(hosted, *edits) if edits else nullcontext(),
            hw.watch(hosted, stats=statistic(), per_input=True) as probe,
        ):
            logits = logits_of(hosted, batch)
    except hw.NotApplicableError as refusal:
        # No OV map describes a head that is ablated for some queries only.
        assert edit == "zero heads for a query" and statistic in (hw.Transport, hw.Energy)
        assert "AblateHeads" in str(refusal)
        event("refused")
        return
    except hw.InputError as refusal:
        # Eager attention gives NaN in left padding once its mask is cast to -inf, with or without headwalk.
        with torch.no_grad(), torch.autocast("cpu", autocast, enabled=autocast is not None):
            assert logits_of(hosted, batch)[:, -1].isnan().any() and "pad on the right" in str(refusal)
        event("the host's own NaN")
        return
    with torch.no_grad():
        runs = [edited_run(model, ids, specs) for ids in documents]
        expected = reference.stack_statistics([[layer.dense() for layer in layers] for _, layers in runs])
    if "sink" in edit and slack > 1e-4 and is_a_near_tie(model, documents, slack):
        event("rounding may choose another sink")
        return
    for place, (dense_logits, _) in zip(places, runs, strict=True):
        assert_close(logits[place], dense_logits, slack)
    for key in STATISTICS[statistic]:
        size = np.nanmax(np.abs(expected[key]))
        np.testing.assert_allclose(
            probe.report().per_input(key), expected[key], atol=slack * size, err_msg=key
        )


def is_a_near_tie(model, documents, slack):
    layers = (layer for ids in documents for layer in reference.dense_layers(model, ids))
    return any(
        second > first * (1 - slack)
        for first, second in (layer.A.mean((0, 1)).topk(2).values for layer in layers)
    )
