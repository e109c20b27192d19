"""`hw.role` finds the turns that a chat template wrote, from the token ids alone."""

import copy
import random
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import reference
import torch
from chat_templates import STYLES, known_turns, tokenizer_of
from edit_cases import spec
from edit_reference import assert_close, edited_run
from models import packed, padded, tiny

import headwalk as hw
from headwalk.record import Tokens
from headwalk.select.turns import Spelling

pytestmark = pytest.mark.filterwarnings("error::headwalk.HeadwalkWarning")
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool", "d": "developer"}
TEXTS = [
    "Be brief.",
    "When is the ferry?",
    "At 9, from pier 4",
    "user",
    "Two\n\nlines [sic]",
    "(assistant)",
    "7",
]
SMOL = tokenizer_of("chatml")


def talk(roles, texts=TEXTS):
    return [{"role": ROLES[letter], "content": text} for letter, text in zip(roles, texts, strict=False)]


@cache
def small_model():
    return tiny("llama", vocab_size=len(SMOL) + 16, max_position_embeddings=256, eos_token_id=None)


def found(selection, ids, prompt=None):
    """The chosen positions of one input, whose tokens after `prompt` were generated."""
    real = torch.ones(1, len(ids), dtype=torch.bool)
    tokens = Tokens(real, len(ids), prompt or len(ids), torch.tensor([ids]))
    return selection.choose(tokens).slots[0].nonzero()[:, 0].tolist()


def expected(turns, role, number=slice(None), part="text"):
    own = [turn for turn in turns if turn.role == role]
    return [token for index in np.arange(len(own))[number].flat for token in getattr(own[index], part)]


def rows_of(report):
    return [row.dropna("query")["query"].values.tolist() for row in report.per_input("attention_to")]


def of_rows(selection):
    return hw.AttentionTo({"all": slice(None)}, per_query=True, queries=selection)


def assert_same_turns(style, messages, kind="bytes", **options):
    tokenizer = tokenizer_of(style, kind)
    ids, turns = known_turns(style, messages, kind, **options)
    # A space that the tokenizer adds has the offsets of the letter after it.
    unsure = {n for n, token in enumerate(tokenizer.convert_ids_to_tokens(ids)) if token == "▁"}
    for role in STYLES[style].roles.split():
        for number in [slice(None), *range(sum(turn.role == role for turn in turns))]:
            for part in ("text", "whole"):
                selection = hw.role(role, number, markers=part == "whole", tokenizer=tokenizer)
                wanted = set(expected(turns, role, number, part))
                assert set(found(selection, ids)) - unsure == wanted - unsure, (
                    selection,
                    tokenizer.decode(ids),
                )


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("style", STYLES)
def test_drawn_conversations_in_every_style(style, kind):
    draw = random.Random(0)
    for _ in range(12):
        roles = "uauau"[: draw.randint(1, 5)]
        if "tool" in STYLES[style].roles and draw.random() < 0.4:
            roles = "uata" + roles
        if style != "mistral" and draw.random() < 0.6:
            roles = "s" + roles
        is_prompt = roles[-1] == "u" and draw.random() < 0.5
        assert_same_turns(
            style, talk(roles, draw.choices(TEXTS, k=10)), kind, add_generation_prompt=is_prompt
        )


@pytest.mark.parametrize("style", ["llama3", "mistral_tools", "qwen"])
def test_tools_their_calls_and_another_date(style):
    messages = talk("suatau")
    messages[2] |= {"content": "", "tool_calls": [{"name": "timetable", "arguments": {"pier": 4}}]}
    tools = [{"name": "timetable", "description": "When the ferries leave"}]
    assert_same_turns(style, messages, tools=tools, date_string="1 May 2030")


def test_the_first_token_is_left_out_unless_markers_are_asked_for():
    ids = SMOL.apply_chat_template(talk("su")).input_ids
    for markers, text in {False: "Be brief.", True: "<|im_start|>system\nBe brief.<|im_end|>\n"}.items():
        places = found(hw.role("system", markers=markers, tokenizer=SMOL), ids)
        assert SMOL.decode([ids[place] for place in places]) == text
        assert (0 in places) == markers


def test_white_space_at_a_messages_ends_and_an_empty_message():
    assert_same_turns("chatml", talk("suaua", ["\n Be brief. \n", "", " ", "\n\nWhen?", "Now\n"]))


@pytest.mark.parametrize("number", [0, -1, [0, -1], np.array([1, 2]), slice(1, None), slice(None, -1, 2)])
def test_turns_by_number(number):
    ids, turns = known_turns("chatml", talk("suauau"))
    assert found(hw.role("user", number, tokenizer=SMOL), ids) == expected(turns, "user", number)
    assert found(hw.role("user", [3, -4], tokenizer=SMOL), ids) == []


def test_any_role_that_the_template_writes():
    ids, turns = known_turns("chatml", talk("sduadu"))
    for role in ("developer", "user", "system"):
        assert found(hw.role(role, tokenizer=SMOL), ids) == expected(turns, role)


def test_a_template_that_takes_only_lists_of_parts():
    tokenizer = copy.deepcopy(tokenizer_of("zephyr", "spaces"))
    ids = tokenizer.apply_chat_template(talk("sua")).input_ids
    before = found(hw.role("user", tokenizer=tokenizer), ids)
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", "m.content[0].text")
    assert found(hw.role("user", tokenizer=tokenizer), ids) == before != []


def test_repr_and_bad_arguments():
    assert (
        repr(hw.role("user", [2, 0]) | hw.role("tool", -1).last)
        == "role('user', [0, 2]) | role('tool', -1).last"
    )
    assert (
        repr(hw.role("user", slice(1, None), markers=True))
        == "role('user', slice(1, None, None), markers=True)"
    )
    assert hw.role("user") == hw.role("user", slice(None))
    for arguments in [(0,), (["user"],), ("",), ("user", "last"), ("user", []), ("user", slice(0, 4, -1))]:
        with pytest.raises(hw.InputError, match=r"hw\.role"):
            hw.role(*arguments)


# Where turns cannot be told apart.


@pytest.mark.parametrize(
    "style, role, cause",
    [
        ("gemma", "system", "into a turn of 'user', with nothing to mark where it ends"),
        ("gemma", "model", "refuses .*Roles must alternate.*marks are 'user', 'assistant'\\."),
        ("mistral", "system", "refuses a conversation of system, user"),
        ("zephyr", "tool", "leaves out a message"),
        ("command", "tool", "as a turn of 'system'"),
        ("llama3", "ipython", "as a turn of 'tool'"),
    ],
)
def test_a_role_that_the_template_does_not_mark(style, role, cause):
    ids, _ = known_turns(style, talk("ua"))
    with pytest.raises(hw.InputError, match=cause):
        found(hw.role(role, tokenizer=tokenizer_of(style)), ids)


def test_a_folded_system_prompt_can_be_chosen_by_its_text():
    tokenizer = tokenizer_of("gemma")
    ids, _ = known_turns("gemma", talk("su"))
    rest = hw.role("user", tokenizer=tokenizer) & ~hw.matching(TEXTS[0], tokenizer=tokenizer)
    assert tokenizer.decode([ids[place] for place in found(rest, ids)]).strip() == TEXTS[1]


@pytest.mark.parametrize(
    "template, cause",
    [
        (None, "the tokenizer has none"),
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", "nothing to mark the user's turns"),
        ("{% for m in messages %}> {{ m.content }}</s>{% endfor %}", "no markers by which"),
        (
            "{% for m in messages %}{{ loop.index }} {{ m.role }}: {{ m.content }}</s>{% endfor %}",
            "no markers by which",
        ),
        ("{{ messages[-1].content }}", "leaves out a message"),
    ],
)
def test_a_template_that_marks_no_turns(template, cause):
    tokenizer = copy.deepcopy(tokenizer_of("zephyr", "spaces"))
    tokenizer.chat_template = template
    with pytest.raises(hw.InputError, match=cause):
        found(hw.role("user", tokenizer=tokenizer), [5, 6, 7])


@pytest.mark.parametrize(
    "style, text, is_clear",
    [
        ("chatml", "Is user\nassistant\n a marker?", True),
        ("chatml", "Is <|im_start|> a marker?", True),
        ("chatml", "Is <|im_start|>users a marker?", True),
        ("chatml", "Is <|im_end|> a marker?", False),
        ("chatml", "Is <|im_start|>assistant\n a marker?", False),
        ("zephyr", "Is <|assistant|> a marker?", False),
        ("mistral", "Is [INST] a marker?", False),
        ("mistral", "Is [/INST] a marker?", False),
        ("vicuna", "Is SUPERUSER: a marker?", True),
        ("vicuna", "Is USER: a marker?", False),
        ("vicuna", "Is ASSISTANT: a marker?", False),
    ],
)
def test_a_message_that_quotes_a_marker(style, text, is_clear):
    messages = talk("ua", [text, "Yes"])
    if is_clear:
        assert_same_turns(style, messages)
        return
    with pytest.raises(hw.InputError, match="Either a message quotes"):
        found(hw.role("user", tokenizer=tokenizer_of(style)), known_turns(style, messages)[0])


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma", "zephyr", "deepseek", "mistral_tools"])
def test_a_conversation_that_is_cut_anywhere(style):
    tokenizer = tokenizer_of(style)
    ids, turns = known_turns(style, talk("suaua"))
    for role in ("user", "assistant"):
        selection, whole = hw.role(role, tokenizer=tokenizer), expected(turns, role)
        for stop in range(1, len(ids)):
            assert found(selection, ids[:stop]) == [place for place in whole if place < stop]
    inside_an_answer = expected(turns, "assistant", 0)[1]
    with pytest.raises(hw.InputError, match="its start was cut off"):
        found(hw.role("user", tokenizer=tokenizer), ids[inside_an_answer:])


@pytest.mark.parametrize("selection", [hw.role("sytem"), hw.role("user", 5), hw.role("tool")])
def test_a_turn_that_no_input_has(selection):
    with pytest.raises(hw.InputError, match=r"hw\.role needs such a turn"):
        hw.profile(
            small_model(),
            [talk("ua"), "Plain text"],
            tokenizer=SMOL,
            stats=of_rows(selection),
            progress=False,
        )


# In real calls.

TALKS = [talk("suaua"), talk("ua"), talk("suau", TEXTS[::-1])]
IDS, TURNS = zip(*(known_turns("chatml", messages) for messages in TALKS), strict=True)


def test_profile_with_each_first_and_last():
    def chosen(selection):
        options = dict(tokenizer=SMOL, per_input=True, layers=0, batch_size=2, progress=False)
        return rows_of(hw.profile(small_model(), TALKS, stats=of_rows(selection), **options))

    assert chosen(hw.role("user", -1)) == [expected(turns, "user", -1) for turns in TURNS]
    each = hw.each([hw.role("user", 1).first, hw.role("system").last, hw.role("assistant")])
    assert chosen(each) == [
        expected(TURNS[0], "user", 1)[:1],
        expected(TURNS[1], "system")[-1:],
        expected(TURNS[2], "assistant"),
    ]


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
def test_statistics_and_edits_in_a_batch(layout):
    model = small_model()
    batch, places = packed([IDS[:2], IDS[2:]]) if layout == "packed" else (padded(IDS, layout), None)
    answers, question = hw.role("assistant", tokenizer=SMOL), hw.role("user", 0, markers=True, tokenizer=SMOL)
    with (
        torch.no_grad(),
        hw.intervene(model, hw.Knockout(answers, question)),
        hw.watch(model, stats=of_rows(answers), per_input=True) as probe,
    ):
        logits = model(**batch).logits
    assert rows_of(probe.report()) == [expected(turns, "assistant") for turns in TURNS]
    for row, (ids, turns) in enumerate(zip(IDS, TURNS, strict=True)):
        edit = spec(
            "renormalize", queries=expected(turns, "assistant"), keys=expected(turns, "user", 0, "whole")
        )
        own = logits[places[row]] if places else logits[row, batch["attention_mask"][row].bool()]
        assert_close(own, edited_run(model, ids, [edit])[0])


def generate(ids, answer, **options):
    """Has the model write `answer` after `ids`."""

    def allowed(_, so_far):
        return [answer[len(so_far) - len(ids)]]

    options |= dict(max_new_tokens=len(answer), do_sample=False, prefix_allowed_tokens_fn=allowed)
    given = torch.tensor([ids])
    return small_model().generate(
        given, attention_mask=torch.ones_like(given), return_dict_in_generate=True, **options
    )


def chat(ids, turns):
    """Each answer is generated, up to its closer, on the cache of the turns before it."""
    cache = None
    for turn in turns:
        if turn.role == "assistant":
            start, stop = turn.text[0], turn.text[-1] + 2
            cache = generate(ids[:start], ids[start:stop], past_key_values=cache).past_key_values


def test_the_turns_of_a_cached_chat_match_dense_attention():
    ids, turns = IDS[0], TURNS[0]
    spans = {"system": ("system", 0), "second": ("user", 1), "answers": ("assistant", slice(None))}
    selections = {name: hw.role(*own, tokenizer=SMOL) for name, own in spans.items()}
    stat = hw.AttentionTo(selections, queries=hw.role("assistant", tokenizer=SMOL))
    with hw.watch(small_model(), stats=stat) as probe:
        chat(ids, turns)
    pattern = reference.dense_layers(small_model(), ids)[1].A[:, expected(turns, "assistant")]
    for name, own in spans.items():
        measured = probe.report()["attention_to"].sel(layer=1, span=name)
        np.testing.assert_allclose(measured, pattern[..., expected(turns, *own)].sum(-1).mean(-1), rtol=1e-4)


def test_a_negative_number_stays_put_or_is_refused():
    ids, turns = known_turns("chatml", talk("uaua"))
    answer = expected(turns, "assistant", -1)
    last = hw.role("assistant", -1, tokenizer=SMOL)
    with hw.watch(small_model(), stats=of_rows(last), per_input=True) as probe:
        generate(ids[: answer[0]], ids[answer[0] :])
    assert rows_of(probe.report()) == [answer]
    with pytest.raises(hw.InputError, match=r"Count from the start, as in hw\.role\('assistant', 1\)"):
        with hw.watch(small_model(), stats=of_rows(last)) as probe:
            chat(ids, turns)
        probe.report()


def test_an_answer_that_was_stopped_or_that_writes_a_marker():
    prompt = SMOL.apply_chat_template(talk("u"), add_generation_prompt=True).input_ids
    answer, question = (
        SMOL.encode("So <|im_start|>user\n is"),
        SMOL.encode("<|im_start|>user\nWhy?<|im_end|>\n"),
    )
    ids, end = prompt + answer + question, len(prompt) + len(answer)
    real = torch.ones(1, len(ids), dtype=torch.bool)
    tokens = Tokens(
        real, len(question), len(prompt), torch.tensor([ids]), later_turns=(range(end, len(ids)),)
    )
    for selection, text in {("assistant", 0): "So <|im_start|>user\n is", ("user", 1): "Why?"}.items():
        assert SMOL.decode(tokens.ids[hw.role(*selection, tokenizer=SMOL).choose(tokens).slots]) == text


@pytest.mark.parametrize("markers", [False, True])
def test_a_conversation_that_is_fed_a_token_at_a_time(markers):
    """A turn's opener runs before it is known whose turn it is."""
    model, (ids, turns) = small_model(), known_turns("chatml", talk("sua"))
    start = turns[1].text[0]
    selection = hw.role("assistant", markers=markers, tokenizer=SMOL)
    with torch.no_grad(), hw.watch(model, stats=of_rows(selection), per_input=True) as probe:
        cache = model(torch.tensor([ids[:start]])).past_key_values
        for token in ids[start:]:
            model(torch.tensor([[token]]), past_key_values=cache)
    if markers:
        with pytest.raises(hw.InputError, match="some rows ran before it was known"):
            probe.report()
    else:
        assert rows_of(probe.report()) == [expected(turns, "assistant")]


def test_a_step_spells_only_its_new_token(monkeypatch):
    ids, turns = known_turns(
        "chatml", talk("sua", ["Be brief. " * 30, "When?", "At nine, from the fourth pier."])
    )
    start, selection = turns[-1].text[0], hw.role("system", tokenizer=SMOL)
    found(selection, ids)
    spelt = []
    monkeypatch.setattr(
        Spelling, "__getitem__", lambda self, token: spelt.append(token) or self.get(token), False
    )
    with hw.intervene(small_model(), hw.Knockout("generated", selection)):
        generate(ids[:start], ids[start:-1])
    assert spelt == ids[:-2]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_block_for_each_turn_on_a_shared_system_prompt(by_hand):
    """In each block, -1 is that turn's question."""
    model, ids, turns = small_model(), IDS[0], TURNS[0]
    pattern = reference.dense_layers(model, ids)[1].A
    spans = {"system": hw.role("system", tokenizer=SMOL), "question": hw.role("user", -1, tokenizer=SMOL)}
    stat = hw.AttentionTo(spans, queries=hw.role("assistant", -1, tokenizer=SMOL))
    # Only `generate` is given the ids of a cache that no block saw.
    with torch.no_grad(), hw.capture(model) if by_hand else nullcontext():
        cache = copy.deepcopy(model(torch.tensor([ids[: turns[1].whole[0]]])).past_key_values)
    for number in range(2):
        answer = expected(turns, "assistant", number)
        start, stop = answer[0], answer[-1] + 2
        with torch.no_grad(), hw.watch(model, stats=stat) as probe:
            if by_hand:
                model(torch.tensor([ids[cache.get_seq_length() : stop]]), past_key_values=cache)
            else:
                generate(ids[:start], ids[start:stop], past_key_values=cache)
        for name, keys in {"system": turns[0].text, "question": expected(turns, "user", number)}.items():
            measured = probe.report()["attention_to"].sel(layer=1, span=name)
            np.testing.assert_allclose(measured, pattern[:, answer][..., keys].sum(-1).mean(-1), rtol=1e-4)


def test_each_beam_has_its_own_answer():
    model, prompt = small_model(), SMOL.apply_chat_template(talk("su"), add_generation_prompt=True).input_ids
    # The beams close their answers at different steps.
    words = [*SMOL.encode("At nine"), SMOL.eos_token_id]
    options = dict(max_new_tokens=7, num_beams=3, num_return_sequences=3)
    selection = hw.role("assistant", tokenizer=SMOL) | 0
    with hw.watch(model, stats=of_rows(selection), per_input=True) as probe:
        output = model.generate(torch.tensor([prompt]), prefix_allowed_tokens_fn=lambda *_: words, **options)
    answers = [[*row[len(prompt) : -1].tolist(), words[-1]] for row in output]
    lengths = [answer.index(words[-1]) for answer in answers]
    assert len(set(lengths)) > 1
    assert rows_of(probe.report()) == [[0, *range(len(prompt), len(prompt) + length)] for length in lengths]
