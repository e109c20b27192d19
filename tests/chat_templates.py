"""Chat templates in the styles of several families, and the tokens of each turn, worked out without headwalk.

Each template says where its own turns are: `⟪role⟫` begins one and `∎` ends it, and `⟦` and `⟧` enclose its text. The
tokenizer gets the template without those signs. With them, the characters of each turn can be read off, and the
tokenizer's offsets give the tokens.
"""

import copy
import re
from functools import cache
from typing import NamedTuple

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIGNS = re.compile("⟪.*?⟫|[∎⟦⟧]")
_SYSTEM_APART = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if system else messages %}"
)
_ALTERNATING = (
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
)


class Style(NamedTuple):
    template: str
    # The first two are BOS and EOS.
    specials: str
    roles: str = "system user assistant"


STYLES = {
    "chatml": Style(
        "{% if messages[0].role != 'system' %}⟪system⟫<|im_start|>system\n"
        "⟦You are a helpful AI assistant named SmolLM, trained by Hugging Face⟧<|im_end|>\n∎{% endif %}"
        "{% for m in messages %}⟪{{ m.role }}⟫<|im_start|>{{ m.role }}\n⟦{{ m.content }}⟧<|im_end|>\n∎{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫<|im_start|>assistant\n⟦⟧∎{% endif %}",
        "<|im_start|> <|im_end|>",
        "system user assistant tool",
    ),
    # The system turn is always there, with a date. A tool is "ipython", and its result is JSON.
    "llama3": Style(
        _SYSTEM_APART + "<|begin|>⟪system⟫<|head|>system<|body|>\n\n⟦{% if tools %}Environment: ipython\n{% endif %}"
        "Today Date: {{ date_string or '26 Jul 2024' }}\n\n{{ system }}⟧<|eot|>∎{% for m in rest %}⟪{{ m.role }}⟫"
        "{% if m.role == 'tool' %}<|head|>ipython<|body|>\n\n⟦{{ m.content | tojson }}⟧<|eot|>∎"
        "{% elif m.tool_calls %}<|head|>assistant<|body|>\n\n⟦<|python|>{{ m.tool_calls | tojson }}⟧<|eom|>∎"
        "{% else %}<|head|>{{ m.role }}<|body|>\n\n⟦{{ m.content | trim }}⟧<|eot|>∎{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫<|head|>assistant<|body|>\n\n⟦⟧∎{% endif %}",
        "<|begin|> <|eot|> <|head|> <|body|> <|eom|> <|python|>",
        "system user assistant tool",
    ),
    # The assistant is "model", and the system prompt is part of the first user turn.
    "gemma": Style(
        _SYSTEM_APART + "<bos>{% for m in rest %}" + _ALTERNATING + "⟪{{ m.role }}⟫<start_of_turn>"
        "{{ 'model' if m.role == 'assistant' else m.role }}\n⟦{% if loop.first and system %}{{ system }}\n\n{% endif %}"
        "{{ m.content | trim }}⟧<end_of_turn>\n∎{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫<start_of_turn>model\n⟦⟧∎{% endif %}",
        "<bos> <eos> <start_of_turn> <end_of_turn>",
        "user assistant",
    ),
    # Plain-text markers, and none before an answer.
    "mistral": Style(
        "<s>{% for m in messages %}" + _ALTERNATING
        + "{% if m.role == 'user' %}⟪user⟫ [INST] ⟦{{ m.content }}⟧ [/INST]∎"
        "{% else %}⟪assistant⟫⟦ {{ m.content }}⟧</s>∎{% endif %}{% endfor %}",
        "<s> </s>",
        "user assistant",
    ),
    "mistral_tools": Style(
        "<s>{% for m in messages %}{% if m.role == 'system' %}⟪system⟫[SYSTEM]⟦{{ m.content }}⟧[/SYSTEM]∎"
        "{% elif m.role == 'user' %}{% if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}"
        "⟪user⟫[INST]⟦{{ m.content }}⟧[/INST]∎"
        "{% elif m.role == 'tool' %}⟪tool⟫[RESULT]⟦{{ m.content }}⟧[/RESULT]∎"
        "{% elif m.tool_calls %}⟪assistant⟫⟦[CALL]{{ m.tool_calls | tojson }}⟧</s>∎"
        "{% elif m.role == 'assistant' %}⟪assistant⟫⟦{{ m.content }}⟧</s>∎{% endif %}{% endfor %}",
        "<s> </s> [SYSTEM] [/SYSTEM] [INST] [/INST] [TOOLS] [/TOOLS] [CALL] [RESULT] [/RESULT]",
        "system user assistant tool",
    ),
    # The system prompt has markers of its own, inside the user's.
    "llama2": Style(
        _SYSTEM_APART + "{% for m in rest %}" + _ALTERNATING + "{% if m.role == 'assistant' %}"
        "⟪assistant⟫⟦ {{ m.content }}⟧ </s>∎{% elif loop.first and system %}"
        "<s>⟪system⟫[INST] <<SYS>>\n⟦{{ system }}⟧\n<</SYS>>\n\n∎⟪user⟫⟦{{ m.content }}⟧ [/INST]∎"
        "{% else %}<s>⟪user⟫[INST] ⟦{{ m.content }}⟧ [/INST]∎{% endif %}{% endfor %}",
        "<s> </s>",
    ),
    "zephyr": Style(
        "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
        "⟪{{ m.role }}⟫<|{{ m.role }}|>\n⟦{{ m.content }}⟧</s>\n∎{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫<|assistant|>\n⟦⟧∎{% endif %}",
        "<s> </s>",
    ),
    # A default system prompt, thinking in the last answer alone, and a tool's result in a user's turn.
    "qwen": Style(
        _SYSTEM_APART + "⟪system⟫<|im_start|>system\n⟦{{ system or 'You are Qwen.' }}"
        "{% if tools %}\n\n# Tools\n{{ tools | tojson }}{% endif %}⟧<|im_end|>\n∎{% for m in rest %}⟪{{ m.role }}⟫"
        "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>\n⟦{{ m.content }}\n</tool_response>⟧"
        "{% elif m.role == 'assistant' %}<|im_start|>assistant\n⟦{{ '<think>\n\n</think>\n\n' if loop.last }}"
        "{{ m.content }}{% if m.tool_calls %}<tool_call>\n{{ m.tool_calls | tojson }}\n</tool_call>{% endif %}⟧"
        "{% else %}<|im_start|>{{ m.role }}\n⟦{{ m.content }}⟧{% endif %}<|im_end|>\n∎{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫<|im_start|>assistant\n⟦<think>\n⟧∎{% endif %}",
        "<|endoftext|> <|im_end|> <|im_start|> <think> </think> <tool_response> </tool_response>",
        "system user assistant tool",
    ),
    # Nothing opens the system prompt, and nothing closes the user's turn.
    "deepseek": Style(
        _SYSTEM_APART + "<|begin▁text|>{% if system %}⟪system⟫⟦{{ system }}⟧∎{% endif %}{% for m in rest %}"
        "{% if m.role == 'user' %}⟪user⟫<|User|>⟦{{ m.content }}⟧∎"
        "{% elif m.role == 'assistant' %}⟪assistant⟫<|Assistant|>⟦{{ m.content }}⟧<|end▁text|>∎{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}⟪assistant⟫<|Assistant|>⟦⟧∎{% endif %}",
        "<|begin▁text|> <|end▁text|> <|User|> <|Assistant|>",
    ),
    # The same with plain words.
    "vicuna": Style(
        _SYSTEM_APART + "<s>⟪system⟫⟦{{ system or 'A chat.' }}⟧∎{% for m in rest %}" + _ALTERNATING
        + "{% if m.role == 'user' %}⟪user⟫ USER: ⟦{{ m.content }}⟧∎"
        "{% else %}⟪assistant⟫ ASSISTANT: ⟦{{ m.content }}⟧</s>∎{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫ ASSISTANT:⟦⟧∎{% endif %}",
        "<s> </s>",
    ),
    # The model writes the end of its own heading, and ends the last answer differently.
    "harmony": Style(
        "<|start|>about<|message|>A model.<|end|>{% for m in messages if m.role != 'tool' %}⟪{{ m.role }}⟫<|start|>"
        "{% if m.role == 'assistant' %}assistant⟦<|channel|>final<|message|>{% else %}"
        "{{ 'developer' if m.role == 'system' else m.role }}<|message|>⟦{% endif %}{{ m.content }}⟧"
        "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}∎{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫<|start|>assistant⟦⟧∎{% endif %}",
        "<s> <|return|> <|start|> <|message|> <|channel|> <|end|>",
    ),
    # Any other role is written as the system's, after a preamble.
    "command": Style(
        "<s>{% for m in messages %}⟪{{ m.role }}⟫<|turn|>"
        "{{ {'user': '<|user|>⟦', 'assistant': '<|bot|>⟦'}.get(m.role, '<|system|>⟦Preamble\n') }}{{ m.content }}⟧</s>∎"
        "{% endfor %}{% if add_generation_prompt %}⟪assistant⟫<|turn|><|bot|>⟦⟧∎{% endif %}",
        "<s> </s> <|turn|> <|user|> <|bot|> <|system|>",
    ),
    # A finished conversation ends with EOS.
    "phi": Style(
        "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
        "⟪{{ m.role }}⟫<|{{ m.role }}|>\n⟦{{ m.content }}⟧<|end|>\n∎{% endfor %}"
        "{% if add_generation_prompt %}⟪assistant⟫<|assistant|>\n⟦⟧∎{% else %}<|endoftext|>{% endif %}",
        "<s> <|endoftext|> <|end|> <|system|> <|user|> <|assistant|>",
    ),
}  # fmt: skip


@cache
def _untouched(kind):
    if kind == "bytes":
        return tf.AutoTokenizer.from_pretrained(SMOL)
    # As a SentencePiece tokenizer does, it adds a space after each special token.
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = [*map(chr, range(33, 127)), "\n"]
    text = "the user and the assistant leave the system when the ferry is at the pier [INST]"
    core.train_from_iterator([text], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return tf.PreTrainedTokenizerFast(tokenizer_object=core)


@cache
def tokenizer_of(style, kind="bytes"):
    """For "chatml" and "bytes" it is SmolLM2's, with its own template."""
    if (style, kind) == ("chatml", "bytes"):
        return _untouched(kind)
    tokenizer = copy.deepcopy(_untouched(kind))
    bos, eos, *others = STYLES[style].specials.split()
    tokenizer.add_special_tokens({"bos_token": bos, "eos_token": eos})
    tokenizer.add_tokens(others, special_tokens=True)
    tokenizer.chat_template = _SIGNS.sub("", STYLES[style].template)
    return tokenizer


class KnownTurn(NamedTuple):
    role: str
    text: list[int]
    whole: list[int]


def known_turns(style, messages, kind="bytes", **options):
    """The conversation's token ids, and its turns."""
    tokenizer = tokenizer_of(style, kind)
    signed = tokenizer.apply_chat_template(
        messages, chat_template=STYLES[style].template, tokenize=False, **options
    )
    plain = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    assert _SIGNS.sub("", signed) == plain
    encoded = tokenizer(plain, add_special_tokens=False, return_offsets_mapping=True)
    offsets = list(enumerate(encoded.offset_mapping))

    def place(index):
        return len(_SIGNS.sub("", signed[:index]))

    turns = []
    for turn in re.finditer("⟪(.*?)⟫.*?⟦(.*?)⟧.*?∎", signed, re.DOTALL):
        start, stop, text_start, text_stop = map(place, (*turn.span(), *turn.span(2)))
        text = [n for n, (a, b) in offsets if max(a, text_start) < min(b, text_stop)]
        whole = [n for n, (_, b) in offsets if start < b <= stop or n in text]
        turns.append(KnownTurn(turn[1], text, whole))
    return encoded.input_ids, turns
