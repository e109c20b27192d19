import datasets
import numpy as np
import pytest
import reference
import torch
from models import attachments, padded, tiny, tiny_tokenizer, token_lists, words
from torch.utils.data import DataLoader, TensorDataset

import headwalk as hw

MODEL = tiny("gpt2", n_layer=3)
PROMPTS = token_lists(12, 10, 12)
TEXTS = [words(prompt) for prompt in PROMPTS]


def profile(inputs, **options):
    return hw.profile(
        MODEL, inputs, **{"tokenizer": tiny_tokenizer(), "progress": False, "per_input": True, **options}
    )


def left_padded():
    return {name: value for name, value in padded(PROMPTS, "left").items() if name != "position_ids"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: TEXTS,
        lambda: iter(TEXTS),
        lambda: np.array(TEXTS),
        lambda: [torch.tensor(prompt) for prompt in PROMPTS],
        lambda: [np.array(prompt, dtype=np.uint16) for prompt in PROMPTS],
        left_padded,
        lambda: [{**padded(PROMPTS[:2]), "labels": torch.zeros(2)}, PROMPTS[2]],
        lambda: tiny_tokenizer()(TEXTS, padding=True),
        lambda: DataLoader(TEXTS, batch_size=2),
        lambda: DataLoader(PROMPTS, batch_size=2, collate_fn=padded),
        lambda: datasets.Dataset.from_dict({"id": [1, 2, 3], "text": TEXTS}),
        lambda: DataLoader(datasets.Dataset.from_dict({"id": [1, 2, 3], "text": TEXTS}), batch_size=2),
        lambda: datasets.Dataset.from_dict({name: value.tolist() for name, value in left_padded().items()}),
    ],
)
def test_every_kind_of_input_gives_one_answer(make):
    reference.assert_matches(profile(make()), reference.statistics(MODEL, PROMPTS))


def test_tensors_single_inputs_and_max_length():
    cut = [prompt[:10] for prompt in PROMPTS]
    expected = reference.statistics(MODEL, cut)
    for inputs in (
        torch.tensor(cut),
        DataLoader(TensorDataset(torch.tensor(cut)), batch_size=2),
        TEXTS,
        left_padded(),
    ):
        reference.assert_matches(profile(inputs, max_length=10), expected)
    for single in (TEXTS[0], PROMPTS[0], torch.tensor(PROMPTS[0])):
        assert profile(single).protocol["lengths"] == {"min": 12, "max": 12, "total": 12}


def test_nothing_runs_after_the_last_chosen_layer():
    ran = []
    parts = {
        "block 1 attention": MODEL.transformer.h[1].attn.c_proj,
        "block 2": MODEL.transformer.h[2],
        "head": MODEL.lm_head,
    }
    handles = [
        part.register_forward_pre_hook(lambda *_, name=name: ran.append(name)) for name, part in parts.items()
    ]
    report = profile(PROMPTS, layers=[1])
    profile(PROMPTS)
    for handle in handles:
        handle.remove()
    assert ran == ["block 1 attention", "block 1 attention", "block 2"]
    assert (
        report.data["layer"].values.tolist() == [1] and report.data["module"].item() == "transformer.h.1.attn"
    )
    assert np.isnan(report["walk_drift"]).all()
    np.testing.assert_allclose(
        report["entropy"][0], reference.statistics(MODEL, PROMPTS)["entropy"].mean(0)[1], rtol=1e-4
    )


def test_a_custom_forward_gets_unusual_batches():
    batches = [(torch.tensor([prompt]), "label") for prompt in PROMPTS]
    reference.assert_matches(
        profile(batches, forward=lambda model, batch: model(batch[0])), reference.statistics(MODEL, PROMPTS)
    )
    with pytest.raises(hw.InputError, match="forward="):
        profile(batches)


def test_training_mode_is_off_for_the_run_and_then_restored():
    model = tiny("gpt2").train()
    model.transformer.h[0].eval()
    reference.assert_matches(hw.profile(model, PROMPTS, progress=False), reference.statistics(model, PROMPTS))
    assert model.transformer.h[1].training and not model.transformer.h[0].training


def test_ctrl_c_in_the_middle_of_a_batch_keeps_the_finished_ones():
    calls = []

    def interrupt(*args):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt

    handle = MODEL.transformer.h[1].register_forward_hook(interrupt)
    before = attachments(MODEL)
    with pytest.raises(KeyboardInterrupt) as caught:
        profile(PROMPTS, batch_size=1)
    report = caught.value.partial_report
    assert attachments(MODEL) == before
    handle.remove()
    assert report.protocol["interrupted"]
    reference.assert_matches(report, reference.statistics(MODEL, PROMPTS[:2]))


def test_a_bad_input_in_a_stream_loses_nothing():
    with pytest.raises(hw.InputError, match="Input 3 has 70 tokens") as caught:
        profile(iter([*PROMPTS, [5] * 70]), batch_size=1)
    reference.assert_matches(caught.value.partial_report, reference.statistics(MODEL, PROMPTS))


def test_empty_inputs_are_left_out_and_the_rest_keep_their_numbers():
    with pytest.warns(hw.HeadwalkWarning, match="2 empty inputs"):
        report = profile(["", TEXTS[0], [], TEXTS[1]])
    assert report.data["input"].values.tolist() == [1, 3]


@pytest.mark.parametrize(
    "inputs, options, cause",
    [
        ([], {}, "no inputs"),
        (iter([]), {}, "no inputs"),
        ([""], {}, "every one is empty"),
        (TEXTS, {"tokenizer": None}, "no tokenizer"),
        (PROMPTS, {"layers": [3]}, "out of range"),
        (PROMPTS, {"layers": []}, "selects nothing"),
        (PROMPTS, {"batch_size": 0}, "batch_size"),
        ([[5, 900]], {}, "vocabulary"),
        ([{"words": "w3"}], {}, "no input_ids or text"),
        (None, {}, "iterable"),
        (torch.zeros(2, 5), {}, "float32"),
    ],
)
def test_bad_input_names_its_cause(inputs, options, cause):
    with pytest.raises(hw.InputError, match=cause):
        profile(inputs, **options)


def test_a_folder_without_a_tokenizer_takes_ids_only(tmp_path):
    MODEL.save_pretrained(tmp_path)
    reference.assert_same(hw.profile(tmp_path, PROMPTS, progress=False), profile(PROMPTS))
    with pytest.raises(hw.InputError, match="no tokenizer"):
        hw.profile(tmp_path, TEXTS, progress=False)
