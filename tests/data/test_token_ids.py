"""Ids that the user made lose their padding, follow `bos`, and keep their labels."""

import datasets
import pytest
import reference
import torch
from models import TEMPLATE, padded, tiny, tiny_tokenizer, token_lists, words
from torch.utils.data import DataLoader

import headwalk as hw
from headwalk.data.batches import Batcher
from headwalk.hosts import find_host
from headwalk.tap.padding import PadTokens

MODEL = tiny("gpt2")
TEXTS = token_lists(9, 8, 5)
PAD, BOS, EOS = 0, 1, 2


def profile(inputs, **options):
    return hw.profile(MODEL, inputs, per_input=True, progress=False, **options)


def batches(inputs, model=MODEL, **options):
    return list(Batcher(find_host(model), inputs, **options).batches())


def real_ids(inputs, **options):
    fields = [batch.payload for batch in batches(inputs, **options)]
    masks = [each.get("attention_mask", torch.ones_like(each["input_ids"])) for each in fields]
    return [
        ids[mask != 0].tolist()
        for each, rows in zip(fields, masks, strict=True)
        for ids, mask in zip(each["input_ids"], rows, strict=True)
    ]


FORMS = {
    "tensor": lambda ids: ids,
    "lists": lambda ids: ids.tolist(),
    "array": lambda ids: ids.numpy(),
    "batch": lambda ids: {"input_ids": ids},
    "columns": lambda ids: {"input_ids": ids.tolist()},
    "loader": lambda ids: DataLoader(ids, batch_size=3),
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", FORMS)
def test_padded_ids_with_no_mask_measure_as_their_texts(form, side):
    ids = padded(TEXTS, side)["input_ids"]
    reference.assert_matches(profile(FORMS[form](ids)), reference.statistics(MODEL, TEXTS))
    # GPT-2's users pad with EOS, and the second row has just one.
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    assert real_ids(FORMS[form](ids.masked_fill(ids == PAD, EOS)), tokenizer=tokenizer) == TEXTS


def test_one_row_and_rows_padded_alike_lose_their_padding_unless_a_mask_says_otherwise():
    row = [PAD, *TEXTS[2], PAD, PAD]
    for inputs in (row, [row], torch.tensor([row]), datasets.Dataset.from_dict({"input_ids": [row]})):
        assert real_ids(inputs) == [TEXTS[2]]
    assert real_ids([row, row]) == [TEXTS[2]] * 2
    for ids in (row, torch.tensor([row])):
        assert real_ids({"input_ids": ids, "attention_mask": torch.as_tensor(ids).ge(0).long()}) == [row]


@pytest.mark.parametrize(
    "rows, bos, lengths, is_sure",
    [
        ([[2, 5, 6, 2]], None, [4], False),
        ([[5, 6, 2, 2]], None, [2], True),
        ([[5, 6, 7, 2], [5, 6, 2, 2]], None, [4, 3], True),
        ([[2, 2, 2, 5]], 2, [2], True),
        ([[2, 2, 2, 5]], None, [1], True),
        ([[2, 2, 2, 2]], None, [4], False),
        ([[5, 6, 7, 2]] + [[5, 6, 7, 8]] * 20, None, [4] * 21, False),
    ],
)
def test_a_texts_own_eos_is_not_padding(rows, bos, lengths, is_sure):
    rule = PadTokens(*[frozenset([2])] * 3)
    assert rule.real(torch.tensor(rows), bos).sum(1).tolist() == lengths
    assert rule.surely_padded(torch.tensor(rows)) == is_sure


def test_padding_that_continues_a_packed_rows_positions_is_masked():
    first, second = TEXTS[1:]
    ids, positions = torch.tensor([[*first, *second, PAD, PAD]]), torch.tensor([[*range(8), *range(7)]])
    assert real_ids({"input_ids": ids, "position_ids": positions}) == [first, second]


def test_a_selector_mask_refers_to_the_table_as_it_was_given():
    ids = padded(TEXTS, "left")["input_ids"]
    chosen = torch.zeros_like(ids, dtype=torch.bool)
    chosen[:, -2] = True
    by_mask = profile(ids, stats=hw.AttentionTo({"it": chosen}), batch_size=2)
    by_position = profile(TEXTS, stats=hw.AttentionTo({"it": -2}))
    torch.testing.assert_close(by_mask["attention_to"].values, by_position["attention_to"].values)


@pytest.mark.parametrize("form", [list, padded, lambda rows: padded(rows, "left")])
def test_bos_is_added_to_ids_once_or_removed(form):
    mixed, expected = [TEXTS[0], [BOS, *TEXTS[1]], TEXTS[2]], [[BOS, *ids] for ids in TEXTS]
    report = profile(form(mixed), bos=True)
    reference.assert_matches(report, reference.statistics(MODEL, expected))
    assert report.protocol["bos"] is True
    reference.assert_matches(profile(form(mixed), bos=False), reference.statistics(MODEL, TEXTS))
    assert real_ids(form(mixed), bos=True, max_length=7) == [ids[:7] for ids in expected]


def test_bos_is_refused_where_the_model_has_none():
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = None
    with pytest.raises(hw.InputError, match="no BOS token is known"):
        profile(TEXTS, bos=True, tokenizer=tokenizer)


def test_labels_follow_their_tokens():
    columns = {
        "input_ids": [[PAD, 5, 6, 7, 8], [9, 10]],
        "attention_mask": [[0, 1, 1, 1, 1], [1, 1]],
        "labels": [[-100, -100, 6, 7, 8], [9, 10]],
    }
    split = datasets.Dataset.from_dict(columns)
    for inputs in (columns, split, list(split), split.with_format("torch")):
        (batch,) = batches(inputs, bos=True, max_length=4)
        assert batch.extras["labels"].tolist() == [[-100, -100, 6, 7], [-100, 9, 10, -100]]
        assert batch.payload["input_ids"].tolist() == [[BOS, 5, 6, 7], [BOS, 9, 10, PAD]]
        assert "labels" not in batch.payload and batch.cut == {0}
    (batch,) = batches([{"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2], "labels": [-100, 6, -100, 8]}])
    assert batch.extras["labels"].tolist() == [[-100, 6], [-100, 8]]
    (batch,) = batches(
        [{"input_ids": [5, 6], "labels": [7, 8, 9]}, {"input_ids": [5], "labels": [7]}], tiny("t5")
    )
    assert batch.payload["labels"].tolist() == [[7, 8, 9], [7, -100, -100]]


def test_a_texts_label_reaches_the_metric():
    split = datasets.Dataset.from_dict({"text": list(map(words, TEXTS)), "label": [2, 0, 1]})
    for inputs in (split, split[:], DataLoader(split, batch_size=2)):
        (batch,) = batches(inputs, tokenizer=tiny_tokenizer())
        assert batch.extras["label"].tolist() == [2, 0, 1]


def test_a_batch_says_which_inputs_were_cut_or_closed():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for inputs in (TEXTS, list(map(words, TEXTS)), padded(TEXTS, "left")):
        (batch,) = batches(inputs, tokenizer=tokenizer, max_length=8)
        assert (batch.cut, batch.closed) == ({0}, set())
    talks = [[{"role": "user", "content": words(ids)}] for ids in TEXTS]
    (batch,) = batches([words(TEXTS[2]), *talks], tokenizer=tokenizer, max_length=8)
    assert (batch.cut, batch.closed) == ({1, 2}, {1, 2, 3})


def test_a_batchs_digest_changes_with_anything_in_it():
    def digest(ids=(5, 6, 7, 8), label=0, **options):
        (batch,) = batches([{"input_ids": list(ids), "label": label}], **options)
        return batch.digest()

    assert digest() == digest()
    assert len({digest(), digest(ids=(5, 6, 8, 7)), digest(label=1), digest(max_length=3)}) == 4

    def of_opaque(value):
        (batch,) = batches([{"a": {"b": {"c": {"d": value}}}}], opaque_allowed=True)
        return batch.digest()

    values = [torch.zeros(2, 3), torch.zeros(3, 2), torch.ones(2, 3), "x", [[1], 2], [[1, 2]]]
    assert len(set(map(of_opaque, values))) == len(values)
