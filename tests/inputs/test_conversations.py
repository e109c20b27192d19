"""Conversations go through the tokenizer's chat template."""

import json

import datasets
import pytest
import reference
from models import TEMPLATE, tiny, tiny_tokenizer, token_lists, words
from torch.utils.data import DataLoader

import headwalk as hw

MODEL = tiny("llama")
TURNS = token_lists(5, 6, 4, 7)
TALKS = [
    [{"role": "user", "content": words(asked)}, {"role": "assistant", "content": words(answered)}]
    for asked, answered in (TURNS[:2], TURNS[2:])
]
IDS = [[1, 4, *asked, 2, 5, *answered, 2] for asked, answered in (TURNS[:2], TURNS[2:])]


def profile(inputs, template=TEMPLATE, **options):
    tokenizer = tiny_tokenizer(adds_bos=True)
    tokenizer.chat_template = template
    return hw.profile(MODEL, inputs, tokenizer=tokenizer, per_input=True, progress=False, **options)


@pytest.mark.parametrize(
    "make, count",
    [
        (lambda: TALKS[0], 1),
        (lambda: iter(TALKS[0]), 1),
        (lambda: {"messages": TALKS[0]}, 1),
        (lambda: TALKS, 2),
        (lambda: {"messages": TALKS}, 2),
        (lambda: datasets.Dataset.from_dict({"id": [1, 2], "messages": TALKS}), 2),
        (lambda: datasets.Dataset.from_dict({"prompt": TALKS}), 2),
        (lambda: datasets.Dataset.from_dict({"messages": TALKS}).to_pandas()["messages"], 2),
        (lambda: DataLoader(TALKS, batch_size=2, collate_fn=list), 2),
        (lambda: [{"prompt": talk[:1], "completion": talk[1:]} for talk in TALKS], 2),
        (lambda: [{"messages": json.dumps(talk)} for talk in TALKS], 2),
        (lambda: [{**message, "conversation_id": n} for n, talk in enumerate(TALKS) for message in talk], 2),
    ],
)
def test_a_conversation_is_one_templated_input(make, count):
    report = profile(make())
    reference.assert_matches(report, reference.statistics(MODEL, IDS[:count]))
    assert report.protocol["chat_template"] and report.protocol["bos"] == "as in the template"
    assert "chat template" in repr(report)


def test_bos_max_length_and_tools():
    for options, expected in (
        ({"bos": True}, IDS),
        ({"bos": False}, [ids[1:] for ids in IDS]),
        ({"max_length": 11}, [ids[:11] for ids in IDS]),
    ):
        reference.assert_matches(profile(TALKS, **options), reference.statistics(MODEL, expected))
    with_tools = profile(
        [{"messages": TALKS[0], "tools": [{"name": "w9"}]}], TEMPLATE + "{{ tools[0].name }}"
    )
    reference.assert_matches(with_tools, reference.statistics(MODEL, [[*IDS[0], 9]]))


def test_experiments_take_conversations_and_say_so():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for experiment, options in ((hw.sink_ablation, {}), (hw.length_sweep, {"lengths": [6, 12]})):
        result = experiment(MODEL, TALKS, tokenizer=tokenizer, progress=False, **options)
        reference.assert_same(result, experiment(MODEL, IDS, progress=False, **options))
        assert result.protocol["chat_template"]


def test_what_is_unclear_is_refused_or_announced():
    with pytest.raises(hw.InputError, match="no chat template"):
        profile(TALKS, None)
    with pytest.raises(hw.InputError, match="refuses input 0: roles must alternate"):
        profile(TALKS, "{{ raise_exception('roles must alternate') }}")
    with pytest.raises(hw.InputError, match="rename from and value"):
        profile([{"conversations": [{"from": "human", "value": "w7"}]}])
    with pytest.raises(hw.InputError, match="no content"):
        profile([{"role": "user", "content": None}])
    for inputs in (TALKS, [talk[:1] for talk in TALKS], [{"messages": talk} for talk in TALKS]):
        with pytest.raises(hw.InputError, match="collate_fn=list"):
            profile(DataLoader(inputs, batch_size=2))
    with pytest.raises(hw.InputError, match="chat_template"):
        profile(TALKS).merge(profile(TALKS, TEMPLATE + " w7"))
    with pytest.warns(hw.HeadwalkWarning, match="both 'prompt' and 'messages'"):
        assert (
            profile([{"prompt": words(IDS[0][1:]), "messages": TALKS[0]}]).protocol["chat_template"] is None
        )
