"""Every function that loops over a data set, on a tiny model, with arguments that give it work to do."""

import numpy as np
import pandas as pd
import xarray as xr
from models import tiny, token_lists

import headwalk as hw

MODEL, OTHER = tiny("llama"), tiny("llama")
OTHER.model.layers[1].self_attn.v_proj.weight.data *= 1.5
INPUTS = token_lists(12, 14, 11, 13, 12)
SOURCES = [[ids[0], *reversed(ids[1:])] for ids in INPUTS]
METRIC = hw.logit_diff([5, 6, 7, 8, 9], [10, 11, 12, 13, 14])
# Each function, its arguments after the model, its own options, and options that would make it another run.
STUDIES = {
    "profile": (hw.profile, [INPUTS], {"per_input": True, "examples": 2}, {"examples": 3}),
    "sink_ablation": (hw.sink_ablation, [INPUTS], {"by": "layer", "modes": "drop"}, {"seed": 1}),
    "norm_sweep": (hw.norm_sweep, [INPUTS], {"factors": [2, 5]}, {"factors": [2, 6]}),
    "sink_tokens": (hw.sink_tokens, [INPUTS], {"threshold": 0.2}, {"threshold": 0.25}),
    "massive_activations": (
        hw.massive_activations,
        [INPUTS],
        {"min_size": 0, "min_ratio": 3},
        {"min_ratio": 4},
    ),
    "compare": (hw.compare, [OTHER, INPUTS], {}, {"basis": "stored"}),
    "compare an edit": (hw.compare, [hw.Knockout(slice(13, None), 0), INPUTS], {}, {"layers": [1]}),
    "length_sweep": (
        hw.length_sweep,
        [INPUTS],
        {"lengths": [5, 12], "per_input": True},
        {"lengths": [6, 12]},
    ),
    "graphons": (hw.graphons, [INPUTS], {"resolution": 3, "bins": 1}, {"order": "position"}),
    "evaluate": (
        hw.evaluate,
        # Only one batch reaches position 13, so only one process sees that knockout act.
        [INPUTS, {"late": hw.Knockout(slice(13, None), 0), "patch": hw.Patch(layers=1), "control": []}],
        {"sources": SOURCES},
        {"metric": "kl"},
    ),
    "exact patches": (
        hw.patch_heads,
        [INPUTS, SOURCES],
        {"metric": METRIC, "layers": [1]},
        {"metric": hw.logit_diff([5, 6, 7, 8, 9], [10, 11, 12, 13, 15])},
    ),
    "estimated patches": (
        hw.patch_heads,
        [INPUTS, SOURCES],
        {"metric": METRIC, "method": "gradient", "verify": 3},
        {"sites": "v"},
    ),
    "pruning": (
        hw.patch_heads,
        [INPUTS, "zero"],
        {"metric": METRIC, "layers": [1], "prune": [2, 4], "random_orders": 2},
        {"seed": 1},
    ),
    "verified paths": (
        hw.patch_paths,
        [INPUTS, SOURCES],
        {"metric": METRIC, "method": "gradient", "verify": 2},
        {"method": "integrated"},
    ),
    "a curve of paths": (
        hw.patch_paths,
        [INPUTS, SOURCES],
        {"metric": METRIC, "method": "gradient", "verify": 0, "curve": [60], "random_orders": 1},
        {"seed": 1},
    ),
    "edge_effects": (
        hw.edge_effects,
        [INPUTS],
        {"metric": METRIC, "top": 3, "spans": {"first": 0}},
        {"spans": {"first": 1}},
    ),
}


def run(name, **options):
    function, arguments, own, _ = STUDIES[name]
    return function(MODEL, *arguments, **{"batch_size": 2, "progress": False, **own, **options})


def assert_same(found, expected, rtol=1e-9, atol=1e-12):
    if isinstance(expected, pd.DataFrame):
        assert len(expected) and found.attrs == expected.attrs
        pd.testing.assert_frame_equal(found, expected, rtol=rtol, atol=atol)
        return
    assert found.protocol == expected.protocol
    assert any(np.isfinite(expected[key]).any() for key in expected)
    xr.testing.assert_allclose(found.data, expected.data, rtol=rtol, atol=atol)
    if isinstance(expected, hw.Report):
        pd.testing.assert_frame_equal(
            found.top_tokens("entropy", (1, 2)), expected.top_tokens("entropy", (1, 2))
        )
