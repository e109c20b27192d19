"""An edit does what it names, or there is an error."""

import copy
import json
from dataclasses import dataclass

import pytest
import torch
from edit_cases import INPUTS, MATRIX, Hide, assert_edits_match, spec
from edit_reference import assert_close
from models import bridge, tiny

import headwalk as hw
from headwalk.edits.applier import Applier
from headwalk.hosts import find_host
from headwalk.hosts.attachment import Attachment
from headwalk.record.facts import Fact

IDS = torch.tensor(INPUTS[:1])


@dataclass(frozen=True)
class Silence(hw.Edit):
    """Empties head 2, and perhaps sharpens the others."""

    factor: float = 1.0

    def scores(self, scores, tile):
        scores = scores * self.factor
        scores[:, 2] = -torch.inf
        return scores


@pytest.mark.parametrize(
    "edits",
    [
        [Silence()],
        [Silence(2.0, layers=1)],
        [Silence(heads=[2], queries=-1)],
        [hw.ScaleAttention(0, slice(None))],
        [hw.Knockout(None, None, heads=[2])],
        [Hide(), hw.Knockout(None, None, heads=[2])],
    ],
)
def test_taking_every_key_from_a_head_is_an_error(edits):
    model = tiny("llama")
    with pytest.raises(hw.InputError, match="no other key"), hw.intervene(model, *edits):
        model(IDS)
    with pytest.raises(hw.InputError, match="no other key"):
        hw.compare(model, edits, INPUTS, progress=False)


def test_a_head_that_is_not_chosen_may_be_emptied_and_so_may_the_first_row():
    model = tiny("llama")
    assert_edits_match(model, model, [Silence(2.0, heads=[1])], [spec("temperature", t=0.5, heads=[1])])
    assert_edits_match(model, model, [Hide()], [spec("renormalize", keys=[0])])


@dataclass(frozen=True)
class SilenceShortInputs(hw.Edit):
    def scores(self, scores, tile):
        return scores - torch.inf if tile.key_positions.max() < 5 else 2 * scores


@pytest.mark.parametrize(
    "edit, words",
    [
        (hw.Knockout(None, slice(7, None), mode="drop"), "selected nothing"),
        (hw.Knockout(None, hw.matching(20)), "No token of any input"),
        (SilenceShortInputs(), "no other key"),
    ],
)
def test_an_edit_that_acted_in_one_part_of_a_run_has_acted(edit, words):
    model = tiny("llama")
    host = find_host(model)

    def saved_facts(ids):
        applier = Applier(host, [edit])
        with Attachment(host, applier):
            model(torch.tensor([ids]))
        return {Fact(*fact) for fact in json.loads(json.dumps(list(applier.facts())))}

    idle, acted = saved_facts([5, 6, 7]), saved_facts(list(range(15, 24)))
    resumed = Applier(host, [edit])
    resumed.check(idle | acted)
    with pytest.raises(hw.InputError, match=words):
        resumed.check(idle)


def test_a_block_in_which_the_model_never_ran_is_an_error():
    model = tiny("llama")
    other = copy.deepcopy(model)
    with pytest.raises(hw.InputError, match="never ran"), hw.intervene(model, hw.AblateSink()):
        other(IDS)


def test_an_edit_of_a_decoder_that_never_ran_is_an_error():
    model, in_decoder = tiny("t5"), hw.Temperature(2.0, layers=3)
    with (
        pytest.raises(hw.InputError, match=r"Temperature.*never ran"),
        hw.intervene(model, hw.AblateSink(layers=0), in_decoder),
    ):
        model.encoder(IDS)
    with pytest.raises(hw.InputError, match=r"Temperature.*never ran"):
        hw.compare(model, in_decoder, INPUTS, layers=[0, 1], progress=False)


def test_an_edit_after_the_last_measured_layer_is_not_an_error():
    model = tiny("llama")
    with hw.intervene(model, hw.AblateSink(layers=1)):
        edited = hw.profile(model, INPUTS, layers=0, stats=hw.Walk(), progress=False)
    clean = hw.profile(model, INPUTS, layers=0, stats=hw.Walk(), progress=False)
    assert edited["walk_drift"].equals(clean["walk_drift"])


EDITS = [
    hw.AblateSink(),
    hw.AblateSink(mode="renormalize"),
    hw.Knockout(-1, [1, 2], mode="drop"),
    hw.ScaleAttention(3.0, 1),
    hw.Temperature(2.0),
    hw.AblateHeads([1]),
    hw.AblateHeads([1], mode="mean", reference=INPUTS),
    hw.RouteHeads(MATRIX),
    hw.LowRankOV(2),
    hw.ScaleToken(1, 3.0),
    hw.ScaleToken(1, 3.0, dims=[0, 5]),
    hw.ScaleToken(1, 3.0, site="attention_input"),
]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_on_processed_weights_an_edit_is_the_same_or_is_refused_with_a_way_out(family):
    model, refused = tiny(family), []
    options = ("fold_ln", "center_writing_weights", "fold_value_biases")
    processed = {(): bridge(model, compatibility=True)}

    def under(edit, left_out=()):
        if left_out not in processed:
            processed[left_out] = bridge(model, compatibility=True, **dict.fromkeys(left_out, False))
        with hw.intervene(processed[left_out], edit):
            return processed[left_out](IDS).log_softmax(-1)

    for edit in EDITS:
        with hw.intervene(model, edit):
            expected = model(IDS).logits.log_softmax(-1)
        try:
            found = under(edit)
        except hw.NotApplicableError as error:
            refused.append(EDITS.index(edit))
            found = under(edit, tuple(name for name in options if f"{name}=False" in str(error)))
        assert_close(found, expected)
    assert refused == {"gpt2": [0, 2, 5, 7, 8, 10, 11], "llama": [8]}[family]


def test_attach_and_the_experiments_refuse_a_drop_on_folded_biases():
    folded, quiet = bridge(tiny("gpt2"), compatibility=True), {"progress": False}
    for run in (
        lambda: hw.attach(folded, hw.AblateSink()),
        lambda: hw.compare(folded, hw.AblateSink(), INPUTS, **quiet),
        lambda: hw.sink_ablation(folded, INPUTS, modes="drop", **quiet),
        lambda: hw.edge_effects(folded, INPUTS, metric=hw.logit_diff(5, 6), mode="drop", **quiet),
    ):
        with pytest.raises(hw.NotApplicableError, match=r"fold_value_biases=False.*'renormalize'"):
            run()
