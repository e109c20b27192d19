"""Conversations go through the tokenizer's chat template."""

import json
from datetime import datetime

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from models import TEMPLATE, tiny, tiny_tokenizer, token_lists, words
from torch.utils.data import DataLoader

import headwalk as hw
from headwalk.data.batches import Batcher
from headwalk.data.encoding import rendered
from headwalk.data.files import read_inputs
from headwalk.data.inputs import Splitter
from headwalk.hosts import find_host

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
    with pytest.raises(hw.InputError, match="both 'prompt' and 'messages'"):
        profile([{"prompt": words(IDS[0][1:]), "messages": TALKS[0]}])
    with pytest.raises(hw.InputError, match="both 'input' and 'instruction'"):
        profile([{"instruction": "w7 w8", "input": "w9"}])


def tool_record(name, **arguments):
    schema = {"type": "object", "properties": {argument: {"type": "string"} for argument in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [{"role": "user", "content": "w7"}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def rendered_texts(inputs):
    """What a template that prints all it is given makes of each input."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ tools | tojson }} {{ messages | tojson }}"
    rows = Splitter(False, lambda item: None, lambda ids: ids).split(inputs)
    return [rendered(tokenizer, row.content, datetime.now()) for row in rows]


def test_tool_calls_give_the_same_text_from_any_store(tmp_path):
    records = [tool_record("weather", city="Oslo"), tool_record("ferry", port="Hull", day="Friday")]
    expected = [f"{json.dumps(record['tools'])} {json.dumps(record['messages'])}" for record in records]
    as_text = [{**record, "tools": json.dumps(record["tools"])} for record in records]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, as_text)))
    pq.write_table(table := pa.Table.from_pylist(records), tmp_path / "a.parquet")
    datasets.Dataset.from_list(records).to_parquet(tmp_path / "b.parquet")
    for inputs in (
        records,
        as_text,
        datasets.Dataset(table),
        datasets.Dataset(table)[:],
        table.to_pandas().to_dict("records"),
        *(read_inputs(tmp_path / name) for name in ("a.jsonl", "a.parquet", "b.parquet")),
    ):
        assert rendered_texts(inputs) == expected
    assert '"city": null' in rendered_texts([tool_record("weather", city=None)])[0]
    with pytest.raises(hw.InputError, match="tools must be a list"):
        rendered_texts([{**records[0], "tools": "weather, ferry"}])


def test_a_template_sees_the_time_at_which_the_run_began():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% if strftime_now is defined %}w{{ strftime_now('%d') }}{% endif %} w5"
    batcher = Batcher(find_host(MODEL), TALKS, tokenizer)
    batcher.started = datetime(2020, 2, 29)
    assert batcher.batches()[0].payload["input_ids"].tolist() == [[29, 5]] * 2
