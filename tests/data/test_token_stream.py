"""A text that is tokenised a piece at a time gives the tokens of the whole."""

import random

import pytest
from transformers import AutoTokenizer

import headwalk as hw
from headwalk.data import encoding
from headwalk.data.encoding import Encoder
from headwalk.data.samples import SAMPLE_TEXTS

AWKWARD = [
    "  ",
    "\n\n",
    "é",
    "1234567",
    "it's",
    "<|endoftext|>",
    "</s>",
    "漢字かな" * 90,
    "a" * 700,
    "=" * 333,
    "😀",
]


def lines(seed):
    generator, parts = random.Random(seed), [*" ".join(SAMPLE_TEXTS).split(), *AWKWARD * 3]
    return [
        generator.choice(["", " "]).join(generator.choices(parts, k=generator.randint(1, 40)))
        for _ in range(150)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M",
    ],
)
def test_windows_are_those_of_the_whole_text(name, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 4000)
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder = Encoder(tokenizer, False, None)
    tail = encoder.tail
    for texts in (lines(0), lines(1), ["漢字とかなの文です。" * 2000], ["ab" * 6000, "end"]):
        whole, room = (
            tokenizer("\n".join(texts), add_special_tokens=False, verbose=False).input_ids,
            2 - len(tail),
        )
        expected = [whole[start : start + room] + tail for start in range(0, len(whole) - room + 1, room)]
        assert list(encoder.windows(iter(texts), 2)) == expected
        assert encoder.encode("\n".join(texts), 3000) == whole[: 3000 - len(tail)] + tail


def test_text_with_no_spaces_is_cut_between_tokens(gpt2_tokenizer, monkeypatch):
    for name in ("PIECE_CHARACTERS", "_LONGEST_WORD", "MAX_UNBROKEN_CHARACTERS"):
        monkeypatch.setattr(encoding, name, 4000)
    text = "".join(random.Random(0).choices("漢字とかなの文です。", k=20000))
    windows = Encoder(gpt2_tokenizer, False, None).windows([text], 1)
    assert [token for (token,) in windows] == gpt2_tokenizer(text, verbose=False).input_ids


def test_only_what_is_needed_is_read(gpt2_tokenizer):
    def endless():
        for number in range(10**4):
            yield SAMPLE_TEXTS[number % 12]
        pytest.fail("the whole corpus was read")

    assert len(next(Encoder(gpt2_tokenizer, None, None).windows(endless(), 128))) == 128


def test_a_huge_text_is_refused_without_being_tokenised(gpt2, gpt2_tokenizer):
    with pytest.raises(hw.InputError, match="50,000,000 characters"):
        hw.profile(gpt2, ["word " * 10**7], tokenizer=gpt2_tokenizer, progress=False)
