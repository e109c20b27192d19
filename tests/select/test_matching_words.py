"""A string chooses whole words and whole special tokens, on either side of an encoder-decoder."""

from functools import cache

import numpy as np
import pytest
import reference
import torch
import transformers as tf
from models import padded, tiny, tiny_tokenizer, token_lists, words

import headwalk as hw

pytestmark = pytest.mark.filterwarnings("error::headwalk.HeadwalkWarning")
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
INPUTS = [[15, 19, 17, 15, 19, 13, 20], [18, 14, 17, 15, 19]]


@cache
def model_and_tokenizer(name):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<think>"])
    return tiny("llama", vocab_size=len(tokenizer)), tokenizer


def chosen(name, text, selection):
    model, tokenizer = model_and_tokenizer(name)
    stat = hw.AttentionTo({"all": slice(None)}, per_query=True, queries=selection)
    report = hw.profile(model, [text], tokenizer=tokenizer, stats=stat, layers=0, progress=False)
    ids = tokenizer(text).input_ids
    return tokenizer.decode([ids[place] for place in report["query"].values])


@pytest.mark.parametrize(
    "name, text, wanted, whole, with_parts",
    [
        (GPT2, "<|endoftext|>The end of a friend", "end", " end", " end friend"),
        (GPT2, "<|endoftext|>The end", "<|endoftext|>", "<|endoftext|>", "<|endoftext|>"),
        (GPT2, "<|endoftext|>The end of The", "The", "The The", "The The"),
        (GPT2, "<think>I think so", "think", " think", " think"),
        (GPT2, "Now they doubt the theories", " the", " the", " they the theories"),
        (GPT2, "Ann's aunt Anna", "Ann", "Ann", "Ann Anna"),
        (GPT2, "It is 47, not 147 or 470", "47", " 47", " 47 147 470"),
        (GPT2, "a café and a caf", "caf", " caf", " café caf"),
        (GPT2, "yes, no, yes", ",", ",,", ",,"),
        (GPT2, "我们喜欢猫和狗", "猫", "猫", "猫"),
        (GPT2, "我用Python写", "Python", "Python", "Python"),
        (GPT2, "これはねこです", "ねこ", "ねこ", "ねこ"),
        (GPT2, "ฉันรักแมวมาก", "แมว", "แมว", "แมว"),
        (BERT, "Sep comes before September", "sep", "sep", "sep september"),
        (BERT, "a [MASK] and a MASK", "[MASK]", "[MASK]", "[MASK]"),
    ],
)
def test_words_match_whole_unless_parts_are_asked_for(name, text, wanted, whole, with_parts):
    # A token may hold some bytes of the character beside it.
    assert chosen(name, text, hw.matching(wanted)).strip("\ufffd") == whole
    assert chosen(name, text, hw.matching(wanted, parts=True)).strip("\ufffd") == with_parts


def test_a_part_of_a_word_alone_is_an_error_that_names_the_option():
    with pytest.raises(hw.InputError, match="parts=True"):
        chosen(GPT2, "They concatenate", hw.matching("cat"))
    with pytest.raises(hw.InputError, match="No token of any input"):
        chosen(GPT2, "<|endoftext|>Hello", hw.matching("endoftext", parts=True))


def decoded_by_hand(prompt, steps, stat):
    model, tokenizer = model_and_tokenizer(GPT2)
    with torch.no_grad(), hw.watch(model, stats=stat, layers=0) as probe:
        cache = model(torch.tensor([tokenizer(prompt).input_ids]), use_cache=True).past_key_values
        for step in steps:
            model(torch.tensor([tokenizer(step).input_ids]), past_key_values=cache)
    return probe.report()


def test_rows_that_ran_before_their_word_was_known_are_refused():
    word = hw.matching(" the", tokenizer=model_and_tokenizer(GPT2)[1])

    def rows(steps, queries):
        stat = hw.AttentionTo({"first": 0}, per_query=True, queries=queries)
        return decoded_by_hand("Read the", steps, stat)["query"].values.tolist()

    assert rows(["m", " and", " the", " rest"], word) == [1, 4]
    with pytest.raises(hw.InputError, match='Add & "prompt"'):
        rows([" and", " the", "ory"], word)
    assert rows([" and", " the", "ory"], word & "prompt") == [1]


def test_an_edit_refuses_such_rows_too():
    model, ids = tiny("llama"), torch.tensor(INPUTS[:1])
    options = dict(max_new_tokens=4, do_sample=False, no_repeat_ngram_size=1)
    phrase = hw.matching(words(model.generate(ids, **options)[0, 7:9].tolist()), tokenizer=tiny_tokenizer())
    with (
        pytest.raises(hw.InputError, match="cannot choose queries"),
        hw.intervene(model, hw.Temperature(2.0, queries=phrase)),
    ):
        model.generate(ids, **options)


@pytest.mark.parametrize("for_each", [False, True])
def test_a_span_of_t5s_source_needs_no_layers(for_each):
    model, text = tiny("t5"), hw.matching("w17 w15", tokenizer=tiny_tokenizer())
    batch = {name: padded(INPUTS)[name] for name in ("input_ids", "attention_mask")}
    batch["labels"] = torch.tensor(token_lists(3, 3))

    def attention(span, **options):
        return hw.profile(model, [batch], stats=hw.AttentionTo({"a": span}), progress=False, **options)

    found = attention(hw.each([text, text]) if for_each else text)
    reference.assert_same(attention(text, layers=[0, 1, 3, 5]), attention([2, 3], layers=[0, 1, 3, 5]))
    np.testing.assert_allclose(
        found["attention_to"][[0, 1, 3, 5]], attention([2, 3], layers=[0, 1, 3, 5])["attention_to"], rtol=1e-6
    )
    assert found["attention_to"][[2, 4]].isnull().all()
    with pytest.raises(hw.InputError, match=r"matching\('w40'\) for input 1"):
        attention(hw.each([text, hw.matching("w40", tokenizer=tiny_tokenizer())]))


@pytest.mark.parametrize("layers", [None, [3, 5]])
def test_t5s_source_is_matched_under_beams(layers):
    model, text = tiny("t5"), hw.matching("w15 w19", tokenizer=tiny_tokenizer())
    batch = {name: padded(INPUTS)[name] for name in ("input_ids", "attention_mask")}

    def scores(keys, layers, rows=slice(None)):
        options = dict(num_beams=3, max_new_tokens=3, output_scores=True, return_dict_in_generate=True)
        with hw.intervene(model, hw.Knockout(None, keys, layers=layers)):
            return model.generate(**{n: part[rows] for n, part in batch.items()}, **options).sequences_scores

    alone = [scores(keys, layers or [0, 1, 3, 5], [row]) for row, keys in enumerate([[0, 1, 3, 4], [3, 4]])]
    torch.testing.assert_close(scores(text & "prompt", layers), torch.cat(alone))
