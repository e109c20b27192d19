"""Under beam search an input is a returned sequence, with the numbers of one plain call on it."""

from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
from edit_reference import assert_close
from head_reference import padded_stack
from models import padded, tiny, token_lists
from transformers import DynamicCache

import headwalk as hw

PROMPTS = token_lists(9, 6)
NEW = 7
SEARCHES = {
    "plain": dict(num_beams=3),
    "several returned": dict(num_beams=4, num_return_sequences=3),
    "sampled": dict(num_beams=3, num_return_sequences=2, do_sample=True),
    "static": dict(num_beams=3, cache_implementation="static"),
    "as a dict": dict(num_beams=2, return_dict_in_generate=True, output_scores=True),
}
# A third of the vocabulary ends a hypothesis, so they end at many different steps.
ENDS = list(range(40, 61))
ENDING = dict(num_beams=4, num_return_sequences=3, eos_token_id=ENDS, length_penalty=0.7)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def statistics():
    spans = hw.AttentionTo({"first": 0, "late": slice(5, None)})
    by_row = hw.AttentionTo({"first": 0}, per_query=True, prefix="row_")
    defaults = [hw.Sinks(), hw.Walk(), hw.Transport(), hw.Energy()]
    return [*defaults, spans, by_row, hw.Received(), hw.HeadRoles(), hw.Contribution(), hw.HeadWrites()]


def until_its_end(answer, ends):
    return answer[: next((n + 1 for n, token in enumerate(answer) if token in ends), None)]


def search(model, prompts=PROMPTS, **options):
    """The returned sequences, with no padding."""
    batch = padded(prompts, "left")
    del batch["position_ids"]
    torch.manual_seed(0)
    output = model.generate(**batch, max_new_tokens=NEW, suppress_tokens=[0], **options)
    answers = getattr(output, "sequences", output)[:, batch["input_ids"].shape[1] :].tolist()
    each = len(answers) // len(prompts)
    ends = options.get("eos_token_id", [])
    return [prompts[row // each] + until_its_end(answer, ends) for row, answer in enumerate(answers)]


def assert_same_inputs(report, plain_reports):
    assert report.protocol["inputs"] == len(plain_reports)
    assert set(report) == set(plain_reports[0])
    for key in report:
        expected = padded_stack([plain.per_input(key).values[0] for plain in plain_reports])
        np.testing.assert_allclose(report.per_input(key), expected, rtol=2e-4, atol=1e-5, err_msg=key)


def plain_report(model, stats, **inputs):
    with hw.watch(model, stats=stats, per_input=True) as probe:
        model(**inputs)
    return probe.report()


def plain_reports(model, sequences, stats):
    return [plain_report(model, stats, input_ids=torch.tensor([ids[:-1]])) for ids in sequences]


@pytest.mark.parametrize(
    ("family", "name"), [*(("llama", name) for name in SEARCHES), ("gpt2", "sampled"), ("gemma3", "sampled")]
)
def test_an_input_is_a_returned_sequence(family, name):
    model = tiny(family)
    with hw.watch(model, stats=statistics(), per_input=True) as probe:
        sequences = search(model, **SEARCHES[name])
    assert sequences == search(model, **SEARCHES[name]) and sequences[0] != search(model)[0]
    assert_same_inputs(probe.report(), plain_reports(model, sequences, statistics()))


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_hypotheses_that_end_early_keep_their_own_rows(early_stopping):
    model = tiny("llama")
    with hw.watch(model, per_input=True) as probe:
        sequences = search(model, **ENDING, early_stopping=early_stopping)
    assert len({len(ids) for ids in sequences[:3]}) > 1
    reference.assert_matches(probe.report(), reference.statistics(model, [ids[:-1] for ids in sequences]))
    assert probe.report().protocol["lengths"]["total"] == sum(len(ids) - 1 for ids in sequences)


def test_a_search_longer_than_the_steps_that_may_wait(monkeypatch):
    monkeypatch.setattr("headwalk.tap.steps.MAX_STEPS", 2)
    model = tiny("llama")
    with hw.watch(model, per_input=True) as probe:
        sequences = search(model, **SEARCHES["several returned"])
    reference.assert_matches(probe.report(), reference.statistics(model, [ids[:-1] for ids in sequences]))


def test_searches_and_other_calls_share_a_block_and_each_prompt_counts_once():
    model = tiny("llama")
    with hw.watch(model, per_input=True) as probe:
        sequences = search(model, num_beams=2) + search(model) + search(model, PROMPTS[:1], **ENDING)
    report = probe.report()
    for key, each in reference.statistics(model, [ids[:-1] for ids in sequences]).items():
        by_prompt = np.stack([*each[:4], each[4:].mean(0)])
        np.testing.assert_allclose(report.per_input(key), each, rtol=1e-4, atol=1e-6, err_msg=key)
        np.testing.assert_allclose(report[key], by_prompt.mean(0), rtol=1e-4, atol=1e-6, err_msg=key)


def test_selectors_follow_each_hypothesis():
    model, options = tiny("llama"), SEARCHES["several returned"]
    sequences = search(model, PROMPTS[:1], **options)
    # A token that the hypotheses do not all have at the same places.
    token = next(column[0] for column in zip(*sequences, strict=True) if len(set(column)) > 1)

    def stats(generated):
        spans = {"token": hw.matching(token), "answer": generated}
        return [hw.AttentionTo(spans), hw.Sinks(queries=generated), hw.Walk(queries=hw.matching(token))]

    with hw.watch(model, stats=stats("generated"), per_input=True) as probe:
        search(model, PROMPTS[:1], **options)
    texts = torch.tensor(sequences)[:, :-1]
    reference.assert_same(
        probe.report(), plain := plain_report(model, stats(slice(9, None)), input_ids=texts)
    )
    for key in plain:
        np.testing.assert_allclose(
            probe.report().per_input(key), plain.per_input(key), 2e-4, 1e-5, err_msg=key
        )


def test_examples_are_of_the_returned_sequences():
    model, options = tiny("llama"), dict(stats=hw.Sinks(), examples=4)
    with hw.watch(model, **options) as probe:
        sequences = search(model, **SEARCHES["several returned"])
    with hw.watch(model, **options) as plain:
        model(**padded([ids[:-1] for ids in sequences]))
    found, expected = (own.report().top_inputs("entropy", (1, 2)) for own in (probe, plain))
    assert found["text"].tolist() == expected["text"].tolist()
    np.testing.assert_allclose(found["score"], expected["score"], rtol=1e-4)
    found, expected = (own.report().top_tokens("entropy", (1, 2)) for own in (probe, plain))
    np.testing.assert_allclose(found["score"], expected["score"], rtol=1e-4)
    assert set(found["token"]) == set(expected["token"])


@pytest.mark.parametrize("is_watched", [False, True])
def test_an_edit_of_a_generated_token_follows_each_hypothesis(is_watched):
    model, options = tiny("llama"), dict(num_beams=4, num_return_sequences=4, length_penalty=0.0)
    ids = torch.tensor(PROMPTS[:1])
    tokens = model.generate(ids, max_new_tokens=NEW, **options)[:, 9:12].unique().tolist()
    chosen = hw.matching(tokens[0]) | hw.matching(tokens[-1])
    with hw.intervene(model, hw.Knockout(None, chosen, mode="drop"), hw.Temperature(0.7)):
        with hw.watch(model, stats=hw.Sinks(), per_input=True) if is_watched else nullcontext() as probe:
            output = model.generate(
                ids, max_new_tokens=NEW, output_scores=True, return_dict_in_generate=True, **options
            )
        whole = model(output.sequences[:, :-1]).logits[:, 8:].log_softmax(-1)
        assert_close(output.sequences_scores, whole.gather(2, output.sequences[:, 9:, None]).sum((1, 2)))
        if is_watched:
            assert_same_inputs(probe.report(), plain_reports(model, output.sequences.tolist(), hw.Sinks()))


def test_a_search_may_go_on_from_a_shared_cache():
    model, ids = tiny("llama"), torch.tensor(PROMPTS[:1])
    cache = DynamicCache()
    model(ids[:, :5], past_key_values=cache)
    cache.batch_repeat_interleave(3)
    with hw.watch(model, stats=[hw.Sinks(), hw.Walk()], per_input=True) as probe:
        sequences = search(model, PROMPTS[:1], num_beams=3, num_return_sequences=2, past_key_values=cache)
    rows = slice(5, None)
    assert_same_inputs(
        probe.report(), plain_reports(model, sequences, [hw.Sinks(queries=rows), hw.Walk(queries=rows)])
    )


@pytest.mark.parametrize("options", [SEARCHES["plain"], ENDING], ids=["plain", "ending"])
@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_an_encoder_decoders_input_is_a_source_with_a_returned_sequence(family, options):
    model = tiny(family)
    if family == "t5":
        sources = [{"input_ids": torch.tensor([ids])} for ids in PROMPTS]
        batch = {name: part for name, part in padded(PROMPTS).items() if name != "position_ids"}
    else:
        sources = [{"input_features": torch.randn(1, 5, 14)} for _ in PROMPTS]
        batch = {"input_features": torch.cat([source["input_features"] for source in sources])}
    with hw.watch(model, per_input=True) as probe:
        returned = model.generate(
            **batch, max_new_tokens=NEW, no_repeat_ngram_size=1, return_dict_in_generate=True, **options
        )
    plain = []
    for row, (start, *answer) in enumerate(returned["sequences"].tolist()):
        read = [start, *until_its_end(answer, options.get("eos_token_id", []))[:-1]]
        source = sources[row // options.get("num_return_sequences", 1)]
        plain.append(plain_report(model, None, **source, decoder_input_ids=torch.tensor([read])))
    assert_same_inputs(probe.report(), plain)
