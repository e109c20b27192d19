"""Ranking heads, and each head's best inputs and tokens."""

import pickle

import head_reference as dense
import numpy as np
import pytest
import reference
import torch
from folders import FIXTURES
from models import packed, padded, tiny, tiny_tokenizer, token_lists, words

import headwalk as hw

MODEL, TOKENIZER, QUIET = tiny("llama"), tiny_tokenizer(), {"progress": False}
INPUTS = token_lists(12, 30, 11, 25, 14, 10, 13)
SPANS = {"start": [0, 1], "later": slice(4, None)}


def stats():
    return [
        hw.AttentionTo(SPANS),
        hw.Sinks(),
        hw.HeadWrites(basis="stored"),
        hw.MaxLogit(),
        hw.HeadRoles(),
        hw.Received(),
    ]


def run(inputs=INPUTS, **options):
    return hw.profile(
        MODEL, inputs, **{"stats": stats(), "examples": 3, **options}, tokenizer=TOKENIZER, **QUIET
    )


def by_token(ids, layer, head):
    one = reference.dense_layers(MODEL, ids)[layer]
    spans = dense.span_rows(one, [[0, 1], list(range(4, len(ids)))])
    return {
        "attention_to": spans["attention_to"][head, 1],
        "write_from": spans["write_from"][head, 1],
        "entropy": -torch.xlogy(one.A, one.A)[head].sum(-1),
        "head_write": (one.A @ dense.messages(one))[head].norm(dim=-1),
        "previous_token_score": torch.cat([torch.zeros(1), one.A[head].diagonal(-1)]),
        "sink_score": one.A[head].mean(0),
    }


def assert_best(report, inputs, layer=1, head=2):
    tables = [by_token(ids, layer, head) for ids in inputs]
    for key in tables[0]:
        labels = {"span": "later"} if key in hw.AttentionTo._keys else {}
        tokens = sorted(
            ((-float(s), n, i) for n, table in enumerate(tables) for i, s in enumerate(table[key]))
        )[:3]
        found = report.top_tokens(key, (layer, head), **labels)
        assert list(zip(found["input"], found["position"], strict=True)) == [best[1:] for best in tokens], key
        np.testing.assert_allclose(found["score"], [-best[0] for best in tokens], rtol=1e-4)
        for row in found.itertuples():
            assert row.token.strip() == f"w{inputs[row.input][row.position]}"
            assert row.text.partition("[[")[0].strip() == words(inputs[row.input][: row.position][-24:])
        scores = np.array(
            [table[key].max() if key == "sink_score" else table[key].mean() for table in tables]
        )
        found, order = report.top_inputs(key, (layer, head), **labels), np.argsort(-scores)[:3]
        assert found["input"].tolist() == order.tolist()
        assert found["text"].tolist() == [words(inputs[number]) for number in order]
        np.testing.assert_allclose(found["score"], scores[order], rtol=1e-4)


@pytest.mark.parametrize("form, batch_size", [("list", 1), ("list", 3), ("packed", None)])
def test_the_best_inputs_and_tokens_are_the_dense_ones(form, batch_size):
    assert_best(
        run(INPUTS if form == "list" else packed([INPUTS[:3], INPUTS[3:]], "mask")[0], batch_size=batch_size),
        INPUTS,
    )


def test_they_cover_packed_rows_and_generated_tokens():
    hosted = tiny("llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(hw.hosts.find_host(hosted)), "tokenizer", lambda self: TOKENIZER)
        with hw.watch(hosted, stats=stats(), examples=3) as probe:
            hosted(**packed([INPUTS[:3]])[0])
            tokens = hosted.generate(
                **padded(INPUTS[4:], "left"), max_new_tokens=9, do_sample=False, suppress_tokens=[0, 1, 2]
            )
        generated = [ids + row[-9:-1].tolist() for ids, row in zip(INPUTS[4:], tokens, strict=True)]
        assert_best(probe.report(), INPUTS[:3] + generated)


def test_they_survive_merging_saving_and_resuming(tmp_path):
    run(INPUTS[:4]).merge(run(INPUTS[4:])).save(tmp_path / "merged.json")
    assert_best(hw.Report.load(tmp_path / "merged.json"), INPUTS)

    def broken():
        yield from INPUTS[:4]
        raise MemoryError

    with pytest.raises(MemoryError):
        run(broken(), batch_size=1, checkpoint=tmp_path / "kept", per_input=True)
    resumed, whole = run(batch_size=1, checkpoint=tmp_path / "kept", per_input=True), run(per_input=True)
    assert_best(resumed, INPUTS)
    for name in whole.data:
        np.testing.assert_allclose(resumed.data[name], whole.data[name], rtol=1e-4, atol=1e-6, err_msg=name)
    with pytest.raises(hw.FileError, match="examples"):
        run(batch_size=1, checkpoint=tmp_path / "kept", per_input=True, examples=2)


def test_a_merge_numbers_inputs_past_the_empty_ones():
    with pytest.warns(hw.HeadwalkWarning, match="empty"):
        merged, whole = (
            run([INPUTS[0], [], INPUTS[1]]).merge(run(INPUTS[2:])),
            run([INPUTS[0], [], *INPUTS[1:]]),
        )
    for head in whole.top("entropy", 8):
        assert merged.top_inputs("entropy", head)["input"].equals(whole.top_inputs("entropy", head)["input"])


def test_a_report_of_version_2_opens():
    assert_best(hw.Report.load(FIXTURES / "report-v2.json"), INPUTS[:4], layer=1)


def test_their_size_does_not_grow_with_the_corpus():
    few, many = (run(token_lists(*[20] * count), stats=hw.MaxLogit())._examples for count in (10, 800))
    for examples in (few, many):
        # Three inputs and three tokens for each of eight heads, each with three numbers and a short text.
        assert sum(ranking.texts.size for ranking in examples.rankings.values()) == 48
        assert len(pickle.dumps(examples)) < 48 * 200


def test_top_ranks_heads_for_an_edit():
    report = run()
    scores = report["attention_to"].sel(span="start").values
    order = [divmod(int(place), 4) for place in np.argsort(-scores, axis=None)]
    assert report.top("attention_to", 3, span="start") == order[:3]
    assert report.top("attention_to", 99, span="start", lowest=True) == order[::-1]
    assert report.top("received", 2, position=0) == report.top("first_token_score", 2)
    assert report.top("attention_to", span="start", layer=1) == [head for head in order if head[0] == 1]
    for count in (1, 2):
        with hw.intervene(MODEL, hw.AblateHeads(heads := report.top("head_write", count))):
            writes = run(examples=None)["head_write"].to_series()
        assert sorted(writes.index[writes == 0]) == sorted(heads)
    ablation = hw.sink_ablation(MODEL, INPUTS[:2], by="head", **QUIET)
    assert ablation.top("excess", 1, mode="drop") == [
        ablation["excess"].sel(mode="drop").to_series().idxmax()
    ]


@pytest.mark.parametrize(
    "ask, message",
    [
        (lambda r: r.top("attention_to"), "Choose one, as in span='start'"),
        (lambda r: r.top("attention_to", span="end"), "It has 'start', 'later'"),
        (lambda r: r.top("entropy", span="start"), "Leave out span="),
        (lambda r: r.top("sink_rate"), "no value for each head"),
        (lambda r: r.top("entropy", 0), "at least 1"),
        (lambda r: r.top_inputs("entropy", (5, 0)), "one of the report's"),
        (lambda r: r.top_tokens("head_gain", (0, 0)), "has them for: .*entropy"),
        (lambda r: run(examples=None).top_inputs("entropy", (0, 0)), "examples=5"),
        (lambda r: r.merge(run(examples=None)), "only one of them has examples"),
        (
            lambda r: run(stats=hw.AttentionTo(SPANS, per_query=True)).top_tokens("attention_to", (0, 0)),
            "leave out per_query",
        ),
        (lambda r: run(examples=0), "from 1 to 100"),
    ],
)
def test_errors_say_what_to_do(ask, message):
    with pytest.raises(hw.HeadwalkError, match=message):
        ask(run(INPUTS[:2]))
