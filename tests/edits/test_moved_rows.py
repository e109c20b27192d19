"""`Patch(source_queries=)`: rows of z or q from other rows of a source of any length."""

from types import SimpleNamespace

import pytest
import torch
from circuit_cases import captured
from edit_cases import INPUTS, spec
from edit_reference import assert_close, edited_run
from models import HOSTS, build, in_host, logits_of, packed, padded, tiny, tiny_tokenizer, token_lists

import headwalk as hw

SOURCES = token_lists(4, 12, seed=7)
BATCH = padded(INPUTS, "left")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def expected(model, ids, source, site, queries, source_queries):
    """The dense run in which heads 1 and 2 of both layers get these rows."""
    moved = []
    for layer in edited_run(model, source, [])[1]:
        theirs = getattr(layer, site)
        table = theirs.new_zeros(4, len(ids), theirs.shape[2])
        table[:, queries] = theirs[:, source_queries]
        moved.append(SimpleNamespace(**{site: table}))
    return edited_run(model, ids, [spec("patch", site=site, source=moved, heads=[1, 2], queries=queries)])[0]


def patched(model, batch, *edits):
    with hw.intervene(model, *edits):
        return logits_of(model, batch)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("family", "site"), [("llama", "z"), ("gpt2", "q"), ("bert", "q")])
def test_rows_pair_up_in_order_or_one_serves_all(family, site, host):
    model = tiny(family)
    hosted = in_host(model, host)
    source = captured(hosted, padded(SOURCES))
    for rows in (([1, -1], [0, -2]), ([1, 2, -1], [-1])):
        edits = [hw.Patch(source, site, heads=[h], queries=rows[0], source_queries=rows[1]) for h in (1, 2)]
        logits = patched(hosted, BATCH, *edits)
        for row, (ids, theirs) in enumerate(zip(INPUTS, SOURCES, strict=True)):
            assert_close(logits[row, -len(ids) :], expected(model, ids, theirs, site, *rows))


def test_packed_saved_and_batched_sources_with_selectors(tmp_path):
    model, (batch, places) = tiny("llama"), packed([INPUTS])
    rows = [([2, 3], [0, 3]), ([4], [7])]
    spelled = [hw.matching(f"w{SOURCES[0][3]}", tokenizer=tiny_tokenizer()).last | 0, 7]
    where = dict(heads=[1, 2], queries=hw.each([own for own, _ in rows]), source_queries=hw.each(spelled))
    wanted = [expected(model, ids, own, "z", *r) for ids, own, r in zip(INPUTS, SOURCES, rows, strict=True)]
    captured(model, padded(SOURCES, "left")).save(tmp_path / "source")
    for source in (captured(model, packed([SOURCES])[0]), hw.load_capture(tmp_path / "source")):
        seen = []
        with hw.intervene(model, hw.Patch(source, **where)):
            logits = logits_of(model, batch)
            hw.profile(
                model,
                INPUTS,
                batch_size=1,
                forward=lambda m, b, seen=seen: seen.append(m(**b).logits[0]),
                progress=False,
            )
        for place, alone, own in zip(places, seen, wanted, strict=True):
            assert_close(logits[place], own)
            assert_close(alone, own)


@pytest.mark.parametrize("cached", [True, False])
def test_generation_moves_rows_into_the_prompt_only(cached):
    model = tiny("llama")
    edit = hw.Patch(
        captured(model, padded(SOURCES[:1])), heads=[1, 2], queries=slice(7, None), source_queries=[1, 2]
    )
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with hw.intervene(model, edit):
        made = model.generate(torch.tensor(INPUTS[:1]), use_cache=cached, **options)
    wanted = expected(model, made.sequences[0, :-1].tolist(), SOURCES[0], "z", [7, 8], [1, 2])
    assert_close(torch.cat(made.logits), wanted[-3:])


def test_a_rotated_q_moves_only_between_equal_positions():
    model = tiny("llama")
    source = captured(model, padded(SOURCES))
    refusal = "rotates q by position, and input 0's row at position 8 would get a q from position 3"
    with pytest.raises(hw.NotApplicableError, match=refusal):
        patched(model, BATCH, hw.Patch(source, "q", queries=-1, source_queries=-1))
    logits = patched(model, BATCH, hw.Patch(source, "q", heads=[1, 2], queries=3, source_queries=3))
    assert_close(logits[0], expected(model, INPUTS[0], SOURCES[0], "q", [3], [3]))


def test_a_rotation_that_the_config_does_not_name_is_found():
    model = build(
        "RoFormerForMaskedLM",
        "eager",
        vocab_size=61,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=8,
        max_position_embeddings=16,
    )
    source = captured(model, {"input_ids": torch.tensor(SOURCES[:1])})
    with pytest.raises(hw.NotApplicableError, match="q may depend on position"):
        patched(
            model,
            {"input_ids": torch.tensor(INPUTS[:1])},
            hw.Patch(source, "q", queries=-1, source_queries=-1),
        )


def test_rows_that_do_not_pair_up_are_refused_by_input():
    model = tiny("llama")
    source = captured(model, padded(SOURCES))
    for queries, source_queries, message in [
        (slice(4), slice(None), "chooses 4 of input 1's rows, but source_queries= chooses 12"),
        (-1, hw.each([0, None]), "chooses 1 of input 1's rows, but source_queries= chooses 0"),
        (-1, 5, "source_queries= does not fit the source. Position 5"),
    ]:
        with pytest.raises(hw.InputError, match=message):
            patched(model, BATCH, hw.Patch(source, queries=queries, source_queries=source_queries))
    only_first = hw.Patch(source, queries=hw.each([-1, None]), source_queries=hw.each([0, None]))
    assert torch.equal(patched(model, BATCH, only_first)[1], logits_of(model, BATCH)[1])
    with pytest.raises(hw.InputError, match="moves rows of 'z' or 'q'"):
        hw.Patch(source, "v", source_queries=-1)
