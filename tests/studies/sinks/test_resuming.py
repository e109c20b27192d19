"""A sink study that is stopped at any forward call goes on from its checkpoint to the same result."""

from contextlib import contextmanager
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
import xarray as xr
from graph_models import Net, random_graphs
from hetero_models import hetero_graph, network
from models import tiny, tiny_tokenizer, token_lists

import headwalk as hw

pytestmark = pytest.mark.filterwarnings("ignore::headwalk.HeadwalkWarning")

LLAMA = tiny("llama")
TEXTS = token_lists(9, 12, 5, 7, 8, 6)
TYPED = [hetero_graph(4, 7), hetero_graph(6, 6), hetero_graph(12, 2, 0.9), hetero_graph(2, 5)]
TOKENIZER = {"tokenizer": tiny_tokenizer()}
AUC = hw.set_metric(
    "roc_auc", read=lambda logits, batch: (logits[:, 4, 0], batch["input_index"] % 2), resamples=8
)
# The study, its model and inputs, and its own arguments.
CASES = {
    "ablation": (hw.sink_ablation, LLAMA, TEXTS, {"controls": ["random", "second_sink"], **TOKENIZER}),
    "ablation by head": (hw.sink_ablation, LLAMA, TEXTS[:4], {"by": "head", "layers": 1, "modes": "drop"}),
    "each layer's sink": (hw.sink_ablation, LLAMA, TEXTS, {"target": "sink", "by": "layer", "modes": "drop"}),
    "sets of tokens": (hw.sink_ablation, LLAMA, TEXTS[:4], {"target": hw.each([1, [1, 2], None, [0, 1]])}),
    "set metric": (hw.sink_ablation, LLAMA, TEXTS, {"metric": AUC}),
    "ablation of typed nodes": (hw.sink_ablation, network("gatv2"), TYPED, {"modes": "drop"}),
    "norm sweep": (hw.norm_sweep, LLAMA, TEXTS, {"factors": [1, 4]}),
    "token table": (hw.sink_tokens, LLAMA, TEXTS, {"threshold": 0.2, **TOKENIZER}),
    "node table": (hw.sink_tokens, Net("gps"), random_graphs(5, 6, 7, 8), {"threshold": 0.2}),
    "massive": (hw.massive_activations, LLAMA, TEXTS, {"min_size": 0, "min_ratio": 4, **TOKENIZER}),
    "found tokens": (hw.find_sinks, LLAMA, TEXTS, {"ratio": 1.2, **TOKENIZER}),
    "found patches": (hw.find_sinks, tiny("vit"), torch.randn(4, 3, 12, 12), {"ratio": 1}),
    "found typed nodes": (hw.find_sinks, network("gatv2"), TYPED, {"ratio": 1}),
}


@dataclass
class Calls:
    """Counts the model's calls, and presses Ctrl-C in one of them."""

    stop_at: int | None
    count: int = 0

    def hook(self, module, arguments):
        self.count += 1
        if self.count == self.stop_at:
            raise KeyboardInterrupt


@contextmanager
def counting(model, stop_at=None):
    calls = Calls(stop_at)
    with model.register_forward_pre_hook(calls.hook):
        yield calls


def assert_identical(result, expected):
    if isinstance(expected, hw.Result):
        xr.testing.assert_identical(result.data, expected.data)
        return
    if not isinstance(expected, pd.DataFrame):
        assert result == expected
        result, expected = result.table, expected.table
    assert len(expected) and result.attrs == expected.attrs
    pd.testing.assert_frame_equal(result, expected, check_exact=True)


@pytest.mark.parametrize("case", CASES)
def test_a_stopped_study_resumes_to_the_same_result(case, tmp_path):
    study, model, inputs, arguments = CASES[case]
    options = {"batch_size": 2, "progress": False, **arguments}
    with counting(model) as every_call:
        whole = study(model, inputs, **options)

    options["checkpoint"] = tmp_path / "run"
    with counting(model, stop_at=every_call.count), pytest.raises(KeyboardInterrupt) as caught:
        study(model, inputs, **options)
    assert str(caught.value.partial_report) != "None"
    with counting(model) as later_calls:
        assert_identical(study(model, inputs, **options), whole)
    # A finished batch's clean run and first condition, to check them; then the last batch's clean run and last call.
    assert later_calls.count <= 4


def test_a_stop_in_the_first_batch_keeps_its_finished_conditions():
    whole = hw.sink_ablation(LLAMA, TEXTS, progress=False)
    with counting(LLAMA, stop_at=4), pytest.raises(KeyboardInterrupt) as caught:
        hw.sink_ablation(LLAMA, TEXTS, progress=False)
    kept = caught.value.partial_report
    assert kept["excess"].sel(mode="drop") == whole["excess"].sel(mode="drop")
    assert kept["excess"].sel(mode="renormalize").isnull() and "drop" in str(kept)


def test_a_set_metric_leaves_out_a_half_finished_batch():
    with counting(LLAMA, stop_at=8), pytest.raises(KeyboardInterrupt) as caught:
        hw.sink_ablation(LLAMA, TEXTS, metric=AUC, batch_size=4, progress=False)
    first = hw.sink_ablation(LLAMA, TEXTS[:4], metric=AUC, progress=False)
    xr.testing.assert_equal(caught.value.partial_report.data, first.data)


@pytest.mark.parametrize(
    ("study", "change"),
    [
        (hw.sink_ablation, {"seed": 1}),
        (hw.sink_ablation, {"metric": hw.logit_diff(3)}),
        (hw.norm_sweep, {"factors": [2]}),
        (hw.sink_tokens, {"threshold": 0.5}),
        (hw.massive_activations, {"min_ratio": 2}),
        (hw.find_sinks, {"queries": -1}),
    ],
)
def test_a_checkpoint_of_other_arguments_is_refused(study, change, tmp_path):
    study(LLAMA, TEXTS[:1], checkpoint=tmp_path / "run", progress=False)
    with pytest.raises(hw.HeadwalkError, match=next(iter(change))):
        study(LLAMA, TEXTS[:1], checkpoint=tmp_path / "run", progress=False, **change)
