import pytest
import torch
from edit_cases import MATRIX, Boost, Flatten, boosted, flattened, random_routing, spec
from edit_reference import assert_close, edited_run
from models import bridge, padded, tiny, token_lists

import headwalk as hw

PROMPTS = token_lists(6, 4)
CASES = {
    "one edge of one head": (
        [hw.Knockout(7, 5, heads=[(1, 2)])],
        [spec("renormalize", queries=[7], keys=[5], heads=[2], layers=[1])],
    ),
    "a whole row": ([hw.Knockout(6, None, mode="drop")], [spec("drop", queries=[6], keys=slice(None))]),
    "a whole row, renormalised": (
        [hw.Knockout([6, 7], slice(0, 7))],
        [spec("renormalize", queries=[7], keys=slice(0, 7))],
    ),
    "first": ([hw.AblateSink(), hw.Temperature(0.5)], [spec("drop", keys=[0]), spec("temperature", t=0.5)]),
    "values": (
        [hw.LowRankOV(2), hw.RouteHeads(MATRIX)],
        [spec("low_rank", rank=2), spec("route", matrix=MATRIX)],
    ),
    "own": (
        [Boost(2.0), Flatten(queries=slice(7, None))],
        [spec("scores", function=boosted), spec("pattern", function=flattened, queries=slice(7, None))],
    ),
    "state": ([hw.ScaleToken(1, 3.0)], [spec("residual", token=1, factor=3.0)]),
}


def generate(model, edits, **options):
    batch = padded(PROMPTS, "left")
    with hw.intervene(model, *edits):
        result = model.generate(
            batch["input_ids"],
            attention_mask=batch["attention_mask"],
            max_new_tokens=5,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
    return [
        prompt + row[6:-1].tolist() for prompt, row in zip(PROMPTS, result.sequences, strict=True)
    ], torch.stack(result.logits, 1)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_generation_equals_one_edited_pass(family, options):
    model = tiny(family)
    routing, routed = random_routing(model)
    for edits, specs in [*CASES.values(), ([routing], routed)]:
        for ids, logits in zip(*generate(model, edits, **options), strict=True):
            assert_close(logits, edited_run(model, ids, specs)[0][-5:])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_bridge_generates_alike(family):
    model = tiny(family)
    hosted, (routing, routed) = bridge(model), random_routing(model)
    for edits, specs in [*CASES.values(), ([routing], routed)]:
        with hw.intervene(hosted, *edits):
            result = hosted.generate(
                torch.tensor(PROMPTS[:1]),
                max_new_tokens=5,
                do_sample=False,
                stop_at_eos=False,
                output_logits=True,
                verbose=False,
            )
        assert_close(
            torch.cat(result.logits), edited_run(model, result.sequences[0, :-1].tolist(), specs)[0][-5:]
        )


@pytest.mark.parametrize("target", ["sink", "random", -1])
@pytest.mark.parametrize("cached", [True, False])
def test_the_target_chosen_on_the_prompt_stays(target, cached):
    model = tiny("llama")
    with hw.capture(model) as run:
        generate(model, [hw.AblateSink(target)], use_cache=cached)
    for layer in (0, 1):
        gone = [
            ((call[layer].pattern()[:, :, -1].sum(1) == 0) & call[layer].key_mask).nonzero().tolist()
            for call in run.calls
        ]
        assert len(gone[0]) == 2
        assert gone == [gone[0]] * 5


def test_beam_search_is_edited_and_assisted_decoding_refused():
    model, ids = tiny("llama"), torch.tensor(PROMPTS[:1])
    with hw.intervene(model, hw.AblateSink("sink")):
        runs = [
            model.generate(ids, num_beams=3, max_new_tokens=5, use_cache=cached) for cached in (True, False)
        ]
    assert torch.equal(*runs)
    with pytest.raises(hw.UnsupportedModelError, match="assisted"), hw.intervene(model, hw.AblateSink()):
        model.generate(ids, prompt_lookup_num_tokens=2, max_new_tokens=3)
