"""A model that is written by hand decodes from a cache of its own, under watch, capture and intervene."""

import pytest
import reference
import torch
from edit_reference import assert_close
from models import token_lists
from written_caches import Decoder, dense_run

import headwalk as hw

# The second text repeats its tokens.
TEXTS = [*token_lists(14), [5, 9, 5, 5, 8, 9, 5, 9, 9, 5, 8, 8, 5, 9]]
IDS = torch.tensor(TEXTS)
STEPS = [6, *[1] * 8]
WHOLE_STYLES = ["Passed", "Grown", "Sliced", "FullWidth"]
STYLES = [*WHOLE_STYLES, "Sliding", "Streaming"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=[(style, kernel) for style in STYLES for kernel in ("sdpa", "softmax")], ids=" ".join)
def model(request):
    style, kernel = request.param
    return Decoder(style, is_fused=kernel == "sdpa")


def expected(model, texts=TEXTS, **options):
    return reference.stack_statistics([dense_run(model, ids)[1] for ids in texts], **options)


def test_its_steps_are_one_input(model):
    with hw.watch(model, per_input=True) as probe:
        logits = model.read(IDS, STEPS)
    assert torch.equal(logits, model.read(IDS, STEPS))
    reference.assert_matches(probe.report(), expected(model))


def test_a_capture_knows_each_keys_position(model):
    with hw.capture(model) as run:
        model.read(IDS, STEPS)
    for row, ids in enumerate(TEXTS):
        for number, layer in enumerate(dense_run(model, ids)[1]):
            for call, wanted in zip(run.calls, layer.A.split(STEPS, 1), strict=True):
                found = torch.zeros(wanted.shape).index_add(
                    2, call[number].key_positions[row].clamp(min=0), call[number].pattern()[row]
                )
                assert_close(found, wanted)


def test_edits_name_tokens_and_not_places_in_the_cache(model):
    edits = hw.Knockout(slice(4, None), [1, 3]), hw.Knockout("generated", hw.matching(8) & "prompt")
    with hw.intervene(model, *edits):
        logits = model.read(IDS, STEPS)
    for row, ids in enumerate(TEXTS):

        def hidden(query, key, is_eight=IDS[row] == 8):
            return (query >= 4) & ((key == 1) | (key == 3)) | (query >= 6) & (key < 6) & is_eight

        assert_close(logits[row], dense_run(model, ids, hidden)[0])


@pytest.mark.parametrize("style", STYLES)
def test_a_second_text_in_the_same_buffers_is_another_input(style):
    model, texts = Decoder(style), [TEXTS[0], TEXTS[0][:4] + TEXTS[1][4:10], TEXTS[0]]
    with hw.watch(model, per_input=True) as probe:
        for ids in texts:
            model.read(torch.tensor([ids]), STEPS[: len(ids) - 5])
    reference.assert_matches(probe.report(), expected(model, texts))


@pytest.mark.parametrize("style", WHOLE_STYLES)
def test_a_cache_that_no_block_saw_is_refused(style):
    model = Decoder(style)
    _, past = model(IDS[:, :6])
    with pytest.raises(hw.UnsupportedModelError, match="must be filled inside a block"), hw.watch(model):
        model(IDS[:, 6:7], 6, past)


@pytest.mark.parametrize("style", STYLES)
def test_a_second_block_measures_the_later_rows(style):
    model = Decoder(style)
    with hw.capture(model):
        _, past = model(IDS[:, :6])
    with hw.watch(model, stats=[hw.Sinks(), hw.Walk()], per_input=True) as probe:
        for start in range(6, 14):
            _, past = model(IDS[:, start : start + 1], start, past)
    keys = reference.SINKS + reference.WALK
    reference.assert_matches(probe.report(), expected(model, rows=list(range(6, 14))), keys)


@pytest.mark.parametrize("style", WHOLE_STYLES)
def test_a_turn_of_several_tokens_reads_the_cache(style):
    model = Decoder(style)
    with hw.intervene(model, hw.Knockout(slice(7, None), [2, 6])):
        logits = model.read(IDS, [7, 1, 3, 1, 2])
    wanted, _ = dense_run(model, TEXTS[0], lambda query, key: (query >= 7) & ((key == 2) | (key == 6)))
    assert_close(logits[0], wanted)


def test_two_texts_may_take_turns():
    model, pasts = Decoder("Passed"), [None, None]
    with hw.watch(model, per_input=True) as probe:
        for start, end in [(0, 6), *((start, start + 1) for start in range(6, 14))]:
            for row in range(2):
                _, pasts[row] = model(IDS[row : row + 1, start:end], start, pasts[row])
    reference.assert_matches(probe.report(), expected(model))


@pytest.mark.parametrize(
    "block", [hw.watch, hw.capture, lambda model: hw.intervene(model, hw.Knockout(None, 3))]
)
def test_a_ring_is_refused_once_its_newest_key_is_not_last(block):
    model = Decoder("Rolling")
    with pytest.raises(hw.UnsupportedModelError, match="newest key"), block(model):
        model.read(IDS, STEPS)


def test_a_capture_keeps_a_layer_whose_keys_cannot_be_told_apart():
    model = Decoder("Streaming")
    # Copies of a token then have the same keys in the first layer, as they do under ALiBi.
    model.places.weight.zero_()
    with hw.capture(model) as run:
        model.read(IDS[1:], STEPS)
    assert all(list(call) == [0, 1] for call in run.calls)
    last, kept = run.calls[-1], [0, 1, *range(9, 14)]
    for number, layer in enumerate(dense_run(model, TEXTS[1])[1]):
        assert_close(last[number].pattern()[0, :, 0], layer.A[:, -1, kept])
    assert last[1].key_positions.tolist() == [kept]
    with pytest.raises(hw.NotApplicableError, match="look alike"):
        _ = last[0].key_positions
