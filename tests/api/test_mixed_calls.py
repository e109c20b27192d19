"""One `watch` gives means over like inputs, each counted once, or refuses."""

import pytest
import reference
import torch
from models import HOSTS, in_host, logits_of, tiny, token_lists

import headwalk as hw

TEXTS = token_lists(12, 12)
IDS = torch.tensor(TEXTS)


@pytest.mark.parametrize("host", HOSTS)
def test_clean_and_edited_calls_are_not_mixed(host):
    model = tiny("llama")
    hosted, batch = in_host(model, host), {"input_ids": IDS}
    with hw.watch(hosted, per_input=True) as probe:
        logits_of(hosted, batch)
        with (
            pytest.raises(hw.InputError, match="under no edit, and this"),
            hw.intervene(hosted, hw.AblateSink()),
        ):
            logits_of(hosted, batch)
    reference.assert_matches(probe.report(), reference.statistics(model, TEXTS))


@pytest.mark.filterwarnings("error::headwalk.HeadwalkWarning")
def test_equal_edits_may_share_a_watch_and_others_may_not():
    model = tiny("t5")
    with hw.watch(model, stats=hw.Sinks(threshold=0.9)) as probe:
        for _ in range(2):
            with hw.intervene(model, hw.Temperature(2, layers=3)):
                model(IDS, labels=IDS)
        assert probe.report().protocol["inputs"] == 4
        with pytest.raises(hw.InputError, match="mix them"), hw.intervene(model, hw.Temperature(3, layers=3)):
            model(IDS, labels=IDS)


def test_an_edit_that_is_being_trained_may_be_watched():
    model = tiny("llama")
    routing = hw.CrossHeadRouting(model)
    optimiser = torch.optim.SGD(routing.parameters(), 0.1)
    with pytest.warns(hw.HeadwalkWarning, match="as in training"), hw.watch(model, stats=hw.Sinks()) as probe:
        for _ in range(2):
            with hw.intervene(model, routing):
                model(IDS, labels=IDS).loss.backward()
            optimiser.step()
    assert probe.report().protocol["inputs"] == 4


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("window", [12, 5])
def test_a_decoding_loop_with_no_cache_is_refused(host, window):
    model = in_host(tiny("llama"), host)
    with pytest.raises(hw.UnsupportedModelError, match="no cache"), hw.watch(model):
        for stop in (6, 7, 8):
            logits_of(model, {"input_ids": IDS[:, :stop][:, -window:]})


def test_such_a_loop_is_refused_in_a_decoder_and_under_forward():
    with (
        pytest.raises(hw.UnsupportedModelError, match="no cache"),
        hw.watch(model := tiny("t5"), stats=hw.Sinks()),
    ):
        for stop in (1, 2, 3):
            model(IDS, decoder_input_ids=IDS[:, :stop])

    def decode(model, batch):
        return [model(batch["input_ids"][:, :stop]) for stop in (6, 7, 8)]

    with pytest.raises(hw.UnsupportedModelError, match="no cache"):
        hw.profile(tiny("llama"), TEXTS, forward=decode, progress=False)


def test_minimal_pairs_and_profiled_prefixes_are_inputs():
    model, pairs = tiny("llama"), [text[:stop] for text in TEXTS for stop in (11, 12)]
    with hw.watch(model, per_input=True) as probe:
        for text in pairs:
            model(torch.tensor([text]))
    reference.assert_matches(probe.report(), reference.statistics(model, pairs))
    prefixes = [TEXTS[0][:stop] for stop in range(8, 12)]
    report = hw.profile(model, prefixes, batch_size=1, per_input=True, progress=False)
    reference.assert_matches(report, reference.statistics(model, prefixes))


def test_a_layer_that_a_decoding_step_passes_over_keeps_its_sums():
    model, ids = tiny("gpt2", add_cross_attention=True), torch.tensor([[3, 4, 5, 6, 7]])
    states = torch.randn(1, 3, model.config.n_embd)
    with torch.no_grad(), hw.watch(model, stats=hw.Sinks()) as probe:
        cache = model(ids[:, :4], encoder_hidden_states=states, use_cache=True).past_key_values
        before = probe.report()["entropy"]
        model(ids[:, 4:], past_key_values=cache)
    is_cross = before.module.str.contains("cross")
    assert is_cross.any() and probe.report()["entropy"][is_cross].equals(before[is_cross])
