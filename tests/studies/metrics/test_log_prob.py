"""`log_prob` appends each answer, and everything else goes on referring to the prompt."""

from functools import partial

import numpy as np
import pytest
import torch
from circuit_cases import QUIET
from circuit_reference import assert_near, estimated_patches, exact_patches
from edit_cases import spec
from edit_reference import edited_run
from models import FAMILIES, TEMPLATE, VOCAB, bridge, build, padded, tiny, tiny_tokenizer, token_lists, words
from reference import in_float64

import headwalk as hw

PROMPTS, SOURCES = token_lists(8, 5, 6), token_lists(8, 5, 6, seed=1)
ANSWERS = [[7], [20, 21, 22, 23, 24], [9, 10]]
METRIC = hw.log_prob(ANSWERS)


def of_answer(answer, logits):
    return logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()


def dense(model, edits=lambda prompt: [], prompts=PROMPTS):
    """`edits` gives the reference's edits for one prompt."""
    return [
        of_answer(answer, edited_run(model, prompt + answer[:-1], edits(prompt))[0]).item()
        for prompt, answer in zip(prompts, ANSWERS, strict=True)
    ]


def evaluated(model, inputs, edit, metric=METRIC, **options):
    return hw.evaluate(model, inputs, {"edit": edit}, metric=metric, **options, **QUIET)


def baseline(model, inputs, metric=METRIC, **options):
    return hw.edge_effects(model, inputs, metric=metric, top=1, verify=0, **options, **QUIET).per_input(
        "baseline"
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_form_of_the_inputs_and_answers(family):
    model, tokenizer = tiny(family), tiny_tokenizer(adds_bos=True)
    expected = dense(model)
    assert_near(baseline(model, PROMPTS), expected)
    assert_near(baseline(model, padded(PROMPTS, "left")), expected)
    assert_near(baseline(bridge(model), iter(PROMPTS), batch_size=2), expected)
    assert_near(baseline(model, padded(PROMPTS), forward=lambda model, batch: model(**batch)), expected)
    spelled = hw.log_prob([" " + words(answer) for answer in ANSWERS])
    found = baseline(model, list(map(words, PROMPTS)), spelled, tokenizer=tokenizer)
    assert_near(found, dense(model, prompts=[[1, *prompt] for prompt in PROMPTS]))
    for shared in (ANSWERS[1], " " + words(ANSWERS[1])):
        assert_near(baseline(model, PROMPTS, hw.log_prob(shared), tokenizer=tokenizer)[1], expected[1])


def last_given(side):
    """A mask of the batch as given. It is also True on all the padding."""
    real = padded(PROMPTS, side)["attention_mask"] == 1
    return ~real | (real.cumsum(1) == real.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("queries", "meant"),
    [
        (-1, lambda n: [n - 1]),
        (slice(-3, -1), lambda n: [n - 3, n - 2]),
        (slice(-1, None), lambda n: slice(n - 1, None)),
        ("prompt", lambda n: slice(0, n)),
        ("generated", lambda n: slice(n, None)),
        (last_given("left"), lambda n: [n - 1]),
        (hw.each([None, 7, None]), lambda n: [7] if n == 5 else slice(0, 0)),
    ],
)
def test_selectors_take_the_answer_for_generated_tokens(queries, meant):
    model = tiny("llama")
    result = evaluated(model, padded(PROMPTS, "left"), hw.AblateHeads([0, 2], queries=queries))
    expected = dense(model, lambda prompt: [spec("heads", heads=[0, 2], queries=meant(len(prompt)))])
    assert_near(result.per_input("value")[:, 0], expected)


@pytest.mark.parametrize(
    "edit", [hw.AblateSink("sink"), hw.AblateSink("random"), hw.Knockout("generated", -1)]
)
def test_it_equals_generating_the_answer_under_the_same_edit(edit):
    model, expected = tiny("llama"), []
    for prompt, answer in zip(PROMPTS[1:], ANSWERS[1:], strict=True):
        with hw.intervene(model, edit):
            output = model.generate(
                torch.tensor([prompt]),
                max_new_tokens=len(answer),
                prefix_allowed_tokens_fn=lambda _, ids, whole=prompt + answer: [whole[len(ids)]],
                output_logits=True,
                return_dict_in_generate=True,
            )
        expected.append(of_answer(answer, torch.cat(output.logits)).item())
    result = evaluated(model, PROMPTS[1:], edit, hw.log_prob(ANSWERS[1:]))
    assert_near(result.per_input("value")[:, 0], expected)


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_only_the_prompts_rows_are_patched(method):
    model, sites = tiny("llama"), ["z", "pattern", "v"]
    find = exact_patches if method == "exact" else estimated_patches
    result = hw.patch_heads(
        model, PROMPTS, SOURCES, metric=METRIC, sites=sites, method=method, verify=0, **QUIET
    )
    run = partial(edited_run, model)
    expected = [
        find(
            run,
            own + answer[:-1],
            source + answer[:-1],
            partial(of_answer, answer),
            sites,
            queries=slice(0, len(own)),
        )
        for own, source, answer in zip(PROMPTS, SOURCES, ANSWERS, strict=True)
    ]
    assert_near(result.per_input("effect"), np.array(expected))
    assert_near(result.per_input("source"), dense(model, prompts=SOURCES))


@pytest.mark.parametrize(
    ("mode", "queries"), [("mean", None), ("mean", slice(-1, None)), ("position_mean", "prompt")]
)
def test_the_default_reference_is_the_inputs_without_their_answers(mode, queries):
    run = partial(hw.patch_heads, tiny("llama"), PROMPTS, mode, metric=METRIC, queries=queries, **QUIET)
    assert_near(run(batch_size=2).per_input("effect"), run(reference=PROMPTS).per_input("effect"))


def test_a_position_that_no_input_reaches_gets_the_mean_of_the_answers():
    model, answers = tiny("llama"), [[7, 8, 9], [20, 21, 22, 23, 24, 25], [9, 10]]
    whole = [prompt + answer[:-1] for prompt, answer in zip(PROMPTS, answers, strict=True)]
    longest, metric = max(map(len, PROMPTS)), hw.log_prob(answers)
    ablate = partial(hw.AblateHeads, [(0, 1)], mode="position_mean")
    edits = [
        ablate(reference=PROMPTS, queries=slice(0, longest)),
        ablate(reference=whole, queries=slice(longest, None)),
    ]
    found = hw.patch_heads(
        model, PROMPTS, "position_mean", metric=metric, heads=[(0, 1)], batch_size=1, **QUIET
    ).per_input("effect")
    assert_near(found[:, 0, 0, 1], evaluated(model, PROMPTS, edits, metric).per_input("effect")[:, 0])


def test_a_result_counts_the_inputs_tokens_and_names_the_answers_plainly():
    model, metric = tiny("llama"), hw.log_prob([list(range(7, 14))] * 3)
    for result in (
        evaluated(model, PROMPTS, hw.AblateSink(), metric),
        hw.patch_heads(model, PROMPTS, "zero", metric=metric, heads=[(0, 1)], **QUIET),
        hw.edge_effects(model, PROMPTS, metric=metric, top=1, verify=0, **QUIET),
        hw.sink_ablation(model, PROMPTS, metric=metric, modes="drop", **QUIET),
    ):
        assert (result.protocol["lengths"]["min"], result.protocol["lengths"]["max"]) == (5, 8)
        printed = " ".join(str(result).split())
        assert "log_prob((7, 8, 9, 10, 11, 12, ...) and 2 more)" in printed and "1 comparison" not in printed


def test_one_input_is_promised_no_intervals():
    model, options = tiny("llama"), {"metric": hw.log_prob(7), **QUIET}
    for count in (1, 3):
        for result in (
            hw.evaluate(model, PROMPTS[:count], {"edit": hw.AblateSink()}, **options),
            hw.patch_heads(model, PROMPTS[:count], "zero", layers=0, **options),
            hw.sink_ablation(model, PROMPTS[:count], modes="drop", **options),
        ):
            assert ("95%" in str(result)) == (count > 1)


def test_an_answer_that_would_run_on_from_the_last_word_is_refused(gpt2, gpt2_tokenizer):
    def scored(prompt, answer):
        return baseline(gpt2, [prompt], hw.log_prob(answer), tokenizer=gpt2_tokenizer, layers=-1).item()

    for prompt, answer in [("It is in", "San Francisco"), ("In the year", "1745"), ("Room 12", "Paris")]:
        with pytest.raises(hw.InputError, match=r"would run on .* Start it with a space, .* as ids"):
            scored(prompt, answer)
    assert scored("It is in", " San Francisco") > scored(
        "It is in", gpt2_tokenizer("San Francisco").input_ids
    )
    for prompt, answer in [("In the year 17", "45"), ("It is in", ", or"), ("東京は", "Japan")]:
        assert scored(prompt, answer) == scored(prompt, [gpt2_tokenizer(answer).input_ids])


def test_a_capture_of_the_prompts_alone_is_a_source():
    model = tiny("llama")
    with torch.no_grad(), hw.capture(model) as source:
        model(**padded(SOURCES))
    given = evaluated(model, PROMPTS, hw.Patch(source, layers=0))
    twins = evaluated(model, PROMPTS, hw.Patch(layers=0), sources=SOURCES)
    assert_near(given.per_input("value"), twins.per_input("value"))
    assert abs(given.per_input("effect")).min() > 1e-2


def test_sink_ablation_chooses_its_tokens_on_the_prompt():
    model = tiny("llama")
    run = partial(hw.sink_ablation, model, PROMPTS, modes="drop", controls=["random", "second_sink"], **QUIET)
    result, other = run(metric=METRIC), run(metric="loss")
    for key in ("sink_position", "random_position", "second_sink_position"):
        assert result[key].equals(other[key])
    sinks = dict(zip(map(tuple, PROMPTS), result["sink_position"].values.tolist(), strict=True))
    expected = dense(model, lambda prompt: [spec("drop", keys=[sinks[tuple(prompt)]])])
    assert_near(result.per_input("sink")[:, 0], expected)


def test_an_encoder_decoders_answer_is_the_decoders():
    model = tiny("t5")

    def expected(start):
        runs = (
            in_float64(model)(torch.tensor([prompt]), decoder_input_ids=torch.tensor([start + answer[:-1]]))
            for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)
        )
        return [of_answer(answer, run.logits[0]).item() for answer, run in zip(ANSWERS, runs, strict=True)]

    assert_near(baseline(model, [{"input_ids": ids, "labels": [5, 6]} for ids in PROMPTS]), expected([0]))
    # This tokenizer opens a target with BOS, as BART's does.
    spelled = hw.log_prob(list(map(words, ANSWERS)), tokenizer=tiny_tokenizer(adds_bos=True))
    assert_near(baseline(model, PROMPTS, spelled), expected([0, 1]))
    batch = padded(PROMPTS)
    del batch["position_ids"]
    batch |= {
        "decoder_input_ids": torch.tensor([[0, 5]] * 3),
        "decoder_attention_mask": torch.ones(3, 2).long(),
    }
    assert_near(baseline(model, batch), expected([0, 5]))
    with pytest.raises(hw.InputError, match=r"pass layers=\[0, 1\]"):
        hw.sink_ablation(model, PROMPTS, metric=METRIC, **QUIET)
    ablation = hw.sink_ablation(model, PROMPTS, metric=METRIC, layers=[0, 1], modes="drop", **QUIET)
    assert_near(ablation.per_input("clean")[0], expected([0])[0])
    # The first answer is one token, so none of its rows is generated.
    effects = evaluated(model, PROMPTS, hw.AblateHeads([0, 1], queries="generated")).per_input("effect")[:, 0]
    assert abs(effects[0]) < 1e-5 and abs(effects[1:]).min() > 1e-3


def test_it_can_be_called_on_logits_that_cover_the_answers():
    model = tiny("llama")
    expected = dense(model)
    whole = [prompt + answer for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
    spelled = hw.log_prob([" " + words(answer) for answer in ANSWERS], tokenizer=tiny_tokenizer())
    batch = padded(whole, "left")
    for metric in (METRIC, spelled):
        assert_near(metric(model(**batch).logits, batch).detach(), expected)
    assert_near(baseline(model, whole, lambda *both: METRIC(*both)), expected)
    assert_near(baseline(model, PROMPTS, lambda *both: hw.log_prob(7)(*both))[0], expected[0])
    with pytest.raises(hw.InputError, match="does not end in its answer"):
        baseline(model, PROMPTS, lambda *both: METRIC(*both))


def test_a_checkpoint_knows_the_answers(tmp_path):
    run = partial(baseline, tiny("llama"), PROMPTS, checkpoint=tmp_path / "run")
    assert run(hw.log_prob(ANSWERS)).equals(run(hw.log_prob([torch.tensor(ids) for ids in ANSWERS])))
    with pytest.raises(hw.FileError, match="metric or its answers"):
        run(hw.log_prob([*ANSWERS[:2], [9, 11]]))


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ([7, 8, 9], {}, "answers lists 3 tokens, which could be one for each input"),
        ([[7], [8]], {}, "answers has 2 answers, but there are 3 inputs"),
        ([[7], [], [8]], {}, "The answer for input 1 is empty"),
        ([[7], [8, VOCAB], [8]], {}, "The answer for input 1 has id 61"),
        ([" w7", " w8", " w9 nine"], {}, "input 2, ' w9 nine', is not in the tokenizer's vocabulary"),
        ("w7", {}, "Input 0 ends in .* which the tokenizer would join to its answer"),
        (" w7", {"tokenizer": None}, "there is no tokenizer"),
        ([[7], [8] * 61, [8]], {}, "Input 1 has 5 tokens and its answer 61, .* context of 64"),
        (7, {"max_length": 7}, "max_length cut the end off input 0, which is where log_prob reads"),
    ],
)
def test_what_is_wrong_is_named(answers, options, message):
    tokenizer = tiny_tokenizer()
    tokenizer.unk_token = "w3"
    with pytest.raises(hw.InputError, match=message):
        baseline(
            tiny("gpt2", n_positions=64),
            PROMPTS,
            hw.log_prob(answers),
            **{"tokenizer": tokenizer, **options},
        )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("BertForMaskedLM", "a masked language model"),
        ("BertForSequenceClassification", "a classifier"),
        ("BertForTokenClassification", "a classifier"),
        ("BertLMHeadModel", "sees later tokens"),
    ],
)
def test_a_model_that_does_not_predict_the_next_token_is_refused(name, message):
    with pytest.raises(hw.InputError, match=message):
        baseline(build(name, "sdpa", **FAMILIES["bert"][1]), PROMPTS)


def test_a_closed_conversation_is_refused():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    with pytest.raises(hw.InputError, match="Input 0 is a conversation whose last turn is closed"):
        baseline(tiny("llama"), [[{"role": "user", "content": "w8"}]], hw.log_prob(7), tokenizer=tokenizer)


def test_strings_get_the_tokens_that_they_have_in_the_whole_text(gpt2, gpt2_tokenizer):
    pairs = [
        ("The Eiffel Tower stands in", " Paris, France"),
        ("Q: Say hi in Japanese.\nA: こ", "んにちは"),
        ("2+2=", "4"),
    ]
    prompts, answers = map(list, zip(*pairs, strict=True))
    expected = []
    for prompt, answer in pairs:
        ids = gpt2_tokenizer(prompt + answer)["input_ids"]
        with torch.no_grad():
            logits = gpt2(torch.tensor([ids[:-1]])).logits[0]
        expected.append(of_answer(ids[len(gpt2_tokenizer(prompt)["input_ids"]) :], logits.double()).item())
    run = partial(baseline, gpt2, tokenizer=gpt2_tokenizer, layers=-1)
    assert_near(run(prompts, hw.log_prob(answers)), expected)
    with pytest.raises(hw.InputError, match="Input 0 ends in ' ', which the tokenizer would join"):
        run(["The Eiffel Tower stands in "], hw.log_prob("Paris"))
