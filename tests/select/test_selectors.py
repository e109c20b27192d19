"""Selectors, wherever a selection is taken."""

import numpy as np
import pytest
import reference
import torch
import transformers as tf
from edit_cases import spec
from edit_reference import assert_close, edited_run
from hypothesis import given
from hypothesis import strategies as st
from models import HOSTS, build, in_host, logits_of, packed, padded, tiny, tiny_tokenizer, token_lists, words

import headwalk as hw

INPUTS = [[15, 19, 17, 15, 19, 13, 20, 21, 22, 23, 24], [18, 14, 17, 15, 19], [11, 13, 21, 22, 23, 24, 25]]
MODEL, TOKENIZER, QUIET = tiny("llama"), tiny_tokenizer(), {"progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*empty input")


def chosen(selection, inputs=INPUTS, model=MODEL, **options):
    """Each input's chosen positions, as a statistic sees them."""
    stat = hw.AttentionTo({"all": slice(None)}, per_query=True, queries=selection)
    rows = hw.profile(model, inputs, stats=stat, per_input=True, layers=0, **options, **QUIET).per_input(
        "attention_to"
    )
    return [row.dropna("query")["query"].values.tolist() for row in rows]


def simple_selections():
    def by_id(token):
        return hw.matching(token), [{i for i, t in enumerate(ids) if t == token} for ids in INPUTS]

    def by_entries(entries):
        sets = [
            set(np.arange(len(ids))[[] if e is None else e].flat)
            for e, ids in zip(entries, INPUTS, strict=True)
        ]
        return hw.each(entries), sets

    entry = st.integers(-5, 4) | st.just(slice(2, -1))
    entry |= st.lists(st.integers(0, 4), min_size=1) | st.lists(st.integers(-5, -1), min_size=1)
    text = hw.matching("w15 w19", tokenizer=TOKENIZER), [{0, 1, 3, 4}, {3, 4}, set()]
    by_input = st.tuples(entry, st.none() | entry, entry).map(by_entries)
    return st.sampled_from([17, 13, 24]).map(by_id) | by_input | st.just(text)


def combined(parts):
    every = [set(range(len(ids))) for ids in INPUTS]
    return st.one_of(
        parts.map(lambda a: (~a[0], list(map(set.difference, every, a[1])))),
        st.tuples(parts, parts).map(
            lambda p: (p[0][0] & p[1][0], list(map(set.intersection, p[0][1], p[1][1])))
        ),
        st.tuples(parts, parts).map(lambda p: (p[0][0] | p[1][0], list(map(set.union, p[0][1], p[1][1])))),
    )


@given(case=st.recursive(simple_selections(), combined, max_leaves=4), batch_size=st.integers(1, 3))
def test_combinations_are_those_of_sets(case, batch_size):
    selection, sets = case
    assert chosen(selection | 0, batch_size=batch_size) == [sorted(own | {0}) for own in sets]


def test_plain_forms_join_a_selector_from_either_side():
    assert chosen(slice(1, None) & hw.matching(15)) == [[3], [3], []]
    assert chosen(np.array([0, -1]) | hw.matching(17)) == [[0, 2, 10], [0, 2, 4], [0, 6]]
    assert chosen("first" | hw.matching(17)) == [[0, 2], [0, 2], [0]]
    assert chosen("prompt" & hw.matching(17)) == [[2], [2], []]
    assert (
        repr(~hw.matching(3) & ("generated" | hw.matching("a")))
        == "~matching(3) & ('generated' | matching('a'))"
    )


def test_each_counts_empty_inputs_and_takes_a_tensor():
    assert chosen(hw.each(torch.tensor([1, 9, 2])), [INPUTS[0], [], INPUTS[1]], batch_size=1) == [[1], [2]]
    assert chosen(hw.each([hw.matching(19), None, hw.matching(13) | -1])) == [[1, 4], [], [1, 6]]


TEXT = "Zoë met José at the café; 你好, said Zoë 🙂 to Mary's aunt. aaa"


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
@pytest.mark.parametrize("wanted", ["Zoë", "os", "the café", "好", "🙂", "Mary's aunt", "aa"])
def test_a_string_chooses_the_tokens_that_the_tokenizers_offsets_cover(name, wanted):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    if tokenizer.unk_token_id in tokenizer(wanted, add_special_tokens=False).input_ids:
        with pytest.raises(hw.InputError, match="No token of any input"):
            chosen(hw.matching(wanted), [TEXT], tiny("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer)
        return
    starts = [place for place in range(len(TEXT)) if TEXT.startswith(wanted, place)]
    offsets = tokenizer(TEXT, return_offsets_mapping=True).offset_mapping
    covering = [n for n, (a, b) in enumerate(offsets) if any(a < s + len(wanted) and s < b for s in starts)]
    found = chosen(
        hw.matching(wanted, parts=True), [TEXT], tiny("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer
    )
    # T5 gives a lone space marker the offsets of the letter after it.
    tokens = tokenizer.convert_ids_to_tokens(tokenizer(TEXT).input_ids)
    assert [n for n in found[0] if tokens[n] != "▁"] == [n for n in covering if tokens[n] != "▁"]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("layout", ["left", "packed"])
def test_edits_take_them(host, layout):
    hosted, text = in_host(MODEL, host), hw.matching("w17 w15", tokenizer=TOKENIZER)
    edits = [
        hw.ScaleToken(hw.each([2, None, -1]), 3.0, layers=0),
        hw.Knockout(~text, text),
        hw.ScaleAttention(3.0, hw.matching(13), queries=hw.each([slice(6, None), 1, [2, 3]])),
        hw.AblateSink(hw.each([0, 1, 2]), heads=[1]),
    ]
    batch, places = packed([INPUTS]) if layout == "packed" else (padded(INPUTS, "left"), None)
    with hw.intervene(hosted, *edits):
        logits = logits_of(hosted, batch)
    for row, ids in enumerate(INPUTS):
        span = [2, 3] * (row < 2)
        specs = [
            *[spec("residual", token=[2, None, -1][row], factor=3.0, layers=[0])] * (row != 1),
            spec("renormalize", queries=[i for i in range(len(ids)) if i not in span], keys=span),
            spec("scale", factor=3.0, keys=[[5], [], [1]][row], queries=[slice(6, None), [1], [2, 3]][row]),
            spec("drop", keys=[row], heads=[1]),
        ]
        own = logits[places[row]] if places else logits[row, -len(ids) :]
        assert_close(own, edited_run(MODEL, ids, specs)[0])


@pytest.mark.parametrize("use_cache", [True, False])
def test_an_edit_reaches_generated_tokens(use_cache):
    edits = hw.Knockout("generated", hw.matching(19) & "prompt"), hw.ScaleAttention(5.0, "generated")
    options = dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with hw.intervene(MODEL, *edits):
        output = MODEL.generate(**padded(INPUTS[:2], "left"), use_cache=use_cache, **options)
    for row, prompt in enumerate(INPUTS[:2]):
        new = slice(len(prompt), None)
        keys = [place for place, token in enumerate(prompt) if token == 19]
        specs = [spec("renormalize", queries=new, keys=keys), spec("scale", factor=5.0, keys=new)]
        logits = edited_run(MODEL, prompt + output.sequences[row, -4:-1].tolist(), specs)[0]
        assert_close(torch.stack(output.logits)[:, row], logits[-4:])


@pytest.mark.parametrize("in_blocks", [True, False])
def test_a_string_in_generated_text_counts_from_its_last_token(in_blocks):
    model, ids = tiny("llama"), torch.tensor(INPUTS[:1])
    options = dict(max_new_tokens=8, do_sample=False, no_repeat_ngram_size=1)
    whole = model.generate(ids, **options)[0, :-1].tolist()
    if not in_blocks:
        model.model.register_forward_pre_hook(lambda *_: None, with_kwargs=True)
    phrase = hw.matching(words(whole[13:16]), tokenizer=TOKENIZER)
    with hw.watch(model, stats=hw.AttentionTo({"phrase": phrase}, per_query=True)) as probe:
        model.generate(ids, **options)
    with pytest.warns(hw.HeadwalkWarning, match="only from its last token"):
        found = probe.report()["attention_to"].sel(layer=1, span="phrase")
    expected = reference.dense_layers(model, whole)[1].A[:, :, 13:16].sum(-1) * (
        torch.arange(len(whole)) >= 15
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_match_follows_each_beam():
    ids, options = torch.tensor(INPUTS[:1]), dict(max_new_tokens=5, num_beams=3, do_sample=False)
    options |= dict(return_dict_in_generate=True, output_scores=True)
    written = int(MODEL.generate(ids, **options).sequences[0, ids.shape[1]])
    text = hw.matching("w15 w19", tokenizer=TOKENIZER)
    scores = []
    for keys, use_cache in ((text, True), (text & "prompt", True), ([0, 1, 3, 4], False)):
        with hw.intervene(MODEL, hw.Knockout("generated", keys), hw.ScaleAttention(3, hw.matching(written))):
            scores.append(torch.stack(MODEL.generate(ids, use_cache=use_cache, **options).scores))
    torch.testing.assert_close(scores[0], scores[2])
    torch.testing.assert_close(scores[1], scores[2])


def test_text_can_be_stopped_from_reading_an_image():
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=40)
    model = build(
        "LlavaForConditionalGeneration",
        text_config=tf.LlamaConfig(vocab_size=61, eos_token_id=None, **sizes),
        vision_config=tf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        image_token_id=60,
    )
    ids, image = torch.tensor([[5, 60, 60, 60, 60, 7, 8]]), hw.matching(60)

    def logits(seed):
        pixels = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
        options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
        return torch.stack(model.generate(input_ids=ids, pixel_values=pixels, **options).logits)

    assert not torch.allclose(logits(0), logits(1), atol=1e-3)
    with hw.intervene(model, hw.Knockout(~image, image)):
        assert_close(logits(0), logits(1))


def test_cross_attention_matches_the_encoders_tokens():
    model, batch = tiny("t5"), {name: padded(INPUTS[:2])[name] for name in ("input_ids", "attention_mask")}
    spans = {"text": hw.matching("w17 w15", tokenizer=TOKENIZER), "places": [2, 3]}
    with hw.watch(model, stats=hw.AttentionTo(spans), layers=[3, 5]) as probe:
        model.generate(**batch, max_new_tokens=4)
        model(**batch, labels=torch.tensor(token_lists(3, 3)))
    found = probe.report()["attention_to"]
    np.testing.assert_array_equal(found.sel(span="text"), found.sel(span="places"))
    states = model.encoder(**batch)
    with (
        pytest.raises(hw.InputError, match="needs the token ids"),
        hw.watch(model, stats=hw.AttentionTo(spans), layers=3),
    ):
        model.encoder(input_ids=batch["input_ids"].flip(1))
        model(encoder_outputs=states, labels=torch.tensor(token_lists(3, 3)))


def test_experiments_take_them():
    places, options = [2, 4, 1], dict(batch_size=2, **QUIET)
    ablation = hw.sink_ablation(MODEL, INPUTS, target=hw.each(places), **options)
    sweep = hw.norm_sweep(MODEL, INPUTS, target=hw.each(places), factors=[3], **options)
    assert ablation["sink_position"].values.tolist() == places
    for row, place in enumerate(places):
        for result, key, alone in (
            (ablation, "sink", hw.sink_ablation(MODEL, [INPUTS[row]], target=place, **QUIET)),
            (sweep, "token_score", hw.norm_sweep(MODEL, [INPUTS[row]], target=place, factors=[3], **QUIET)),
        ):
            np.testing.assert_allclose(result.per_input(key)[row], alone[key], rtol=1e-4)
    # Only the last batch has the token.
    distances = hw.compare(MODEL, hw.Knockout(None, hw.matching(11)), INPUTS, **options).per_input(
        "walk_distance"
    )
    assert (distances[:, 0] > 1e-4).values.tolist() == [False, False, True]
    stat = hw.AttentionTo({"own": hw.each([0, None, 1])})
    lengths = hw.length_sweep(MODEL, iter(INPUTS), lengths=[3, 6], stats=stat, per_input=True, **QUIET)
    alone = hw.profile(MODEL, [INPUTS[2][:3]], stats=hw.AttentionTo({"own": 1}), **QUIET)
    np.testing.assert_allclose(
        lengths.per_input("attention_to").sel(input=2, length=3), alone["attention_to"], 1e-4
    )


def spans(**named):
    return {"stats": hw.AttentionTo(named), **QUIET}


def edited(edit, **batch):
    with hw.intervene(MODEL, edit):
        MODEL(**(batch or padded(INPUTS)))


@pytest.mark.parametrize(
    "run, message",
    [
        (lambda: hw.profile(MODEL, INPUTS, **spans(a=0, b=hw.matching(40))), r"by matching\(40\)"),
        (lambda: hw.profile(MODEL, INPUTS, **spans(a=~hw.matching(40))), r"by matching\(40\)"),
        (lambda: hw.profile(MODEL, INPUTS, **spans(late=50)), "by the span 'late'"),
        (lambda: hw.profile(MODEL, INPUTS, **spans(answer="generated")), "needs a generation"),
        (lambda: hw.profile(MODEL, INPUTS, stats=hw.Energy(keys=50)), "by keys=50"),
        (lambda: chosen("generated"), "nothing was generated"),
        (lambda: edited(hw.Temperature(2, queries=~hw.matching(40))), r"by matching\(40\)"),
        (lambda: edited(hw.ScaleAttention(2, "generated")), "selected nothing"),
        (lambda: hw.norm_sweep(MODEL, INPUTS, target=hw.matching(40)), r"by matching\(40\)"),
        (lambda: hw.compare(MODEL, hw.Knockout(None, hw.matching(40)), INPUTS), r"by matching\(40\)"),
        (lambda: hw.sink_ablation(MODEL, INPUTS, target=~hw.matching(40) & 1), r"by matching\(40\)"),
        (lambda: chosen(hw.each([hw.matching(17)] * 3), batch_size=1), "entry for input 2, matches nothing"),
        (lambda: chosen(hw.each([0, 1])), "2 entries, but there are 3 inputs"),
        (lambda: chosen(hw.each([0] * 4), batch_size=1), "4 entries, but there are 3 inputs"),
        (lambda: chosen(hw.each([0, 1]), iter(INPUTS), batch_size=1), "2 entries, but there are more than 2"),
        (lambda: chosen(hw.each([0] * 4), iter(INPUTS), batch_size=1), "4 entries, but there are 3 inputs"),
        (lambda: edited(hw.AblateSink(hw.each([0, 1]))), "there are 3 rows in this call"),
        (lambda: edited(hw.AblateSink(hw.each([0])), **packed([INPUTS])[0]), "there are 3 documents"),
        (lambda: edited(hw.AblateSink(hw.each([9, 9, 0]))), "only 5 tokens. It is input 1"),
        (
            lambda: chosen(hw.each([0, 1]), [torch.ones(2, 4).long()], forward=lambda m, b: m(b)),
            "cannot tell which",
        ),
        (lambda: chosen(hw.matching("w17")), "needs a tokenizer"),
        (
            lambda: edited(hw.AblateSink(hw.matching(5)), inputs_embeds=torch.ones(1, 4, 32)),
            "needs the token ids",
        ),
        (lambda: hw.Sinks(queries="Mary"), r"hw.matching\('Mary'\)"),
        (lambda: hw.each(["Mary", "John"]), r"hw.matching\('Mary'\)"),
        (lambda: hw.each("Mary"), "one entry for each input"),
        (lambda: hw.each([None, []]), "no entry that chooses"),
        (lambda: hw.each([hw.each([1])]), "cannot hold a mask or another"),
        (lambda: hw.matching(torch.tensor([4, 5])), "Join several with"),
        (lambda: hw.matching(""), "empty string"),
        (lambda: hw.matching(1) or hw.matching(2), "not with Python's"),
        (lambda: bool(hw.Sinks(queries=0).queries), "use `is None`"),
        (lambda: hw.AttentionTo({}), "at least one"),
        (lambda: hw.ScaleAttention(-1, 0), "at least 0"),
        (lambda: edited(hw.ScaleToken(0, 2, dims=32)), "has 0 to 31"),
    ],
)
def test_errors_name_their_cause(run, message):
    with pytest.raises(hw.InputError, match=message):
        run()


def test_reports_merge_across_other_entries_of_each():
    def run(part):
        return hw.profile(MODEL, INPUTS[part], **spans(own=hw.each([1, [2, 3], -1][part])))

    reference.assert_same(run(slice(1)).merge(run(slice(1, 2)), run(slice(2, 3))), run(slice(3)))
    with pytest.raises(hw.InputError, match="differ in their statistics"):
        run(slice(1)).merge(hw.profile(MODEL, INPUTS, **spans(own=1)))


def test_the_ways_out_work():
    assert chosen(hw.matching("w17"), tokenizer=TOKENIZER) == [[2], [2], []]
    assert chosen(hw.each([hw.matching(17), hw.matching(17), None]), batch_size=1) == [[2], [2], []]
    batches = [{"input_ids": torch.ones(2, 4).long()}]
    assert chosen(hw.each([0, 1]), batches, forward=lambda model, batch: model(**batch)) == [[0], [1]]


def test_a_span_that_never_matched_loses_none_of_the_others():
    with pytest.raises(hw.InputError) as caught:
        hw.profile(MODEL, INPUTS, **spans(a=0, b=hw.matching(40)))
    kept = caught.value.partial_report
    np.testing.assert_array_equal(
        kept["attention_to"][..., :1], hw.profile(MODEL, INPUTS, **spans(a=0))["attention_to"]
    )
    assert "matching(40)" in repr(kept)


def test_a_cache_from_outside_the_block_has_no_known_prompt():
    cache = MODEL(torch.tensor([[33, 31, 32, 30]]), use_cache=True).past_key_values
    with pytest.raises(hw.UnsupportedModelError, match="where the prompt ended"):
        edited(hw.Knockout("generated", 0), input_ids=torch.tensor([[5]]), past_key_values=cache)
