"""Find the heads that copy a fact out of a long chat, and knock them out beside random ones. After Wu et al. 2024."""

import random
from contextlib import nullcontext
from functools import reduce
from operator import or_

import pandas as pd
import torch
from common import SMOL, arguments, load, wikitext

import headwalk as hw

options = arguments(__doc__, length=1000, prompts=6, heads=10, controls=3)
model, tokenizer = load(f"{SMOL}-Instruct")
generator = random.Random(0)


def chat(filler: torch.Tensor, depth: float) -> tuple[torch.Tensor, str]:
    """A passage with a code hidden in it, a question, and the start of the answer."""
    code, cut = str(generator.randrange(10**5, 10**6)), int(depth * len(filler))
    before, after = tokenizer.decode(filler[:cut]), tokenizer.decode(filler[cut:])
    text = f"{before}\nThe code for the blue door is {code}.\n{after}\n\nWhat is the code for the blue door?"
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    return tokenizer(prompt + "The code for the blue door is", return_tensors="pt").input_ids, code


def answer(ids: torch.Tensor) -> str:
    return tokenizer.decode(model.generate(ids, max_new_tokens=7, do_sample=False)[0, ids.shape[1] :])


fillers = wikitext(tokenizer, 2 * options.prompts, options.length)
chats = [chat(filler, (number // 2 + 0.5) / options.prompts) for number, filler in enumerate(fillers)]
search, held_out = chats[::2], chats[1::2]

codes = reduce(or_, (hw.matching(code) for _, code in search)) & "prompt"
with hw.watch(model, stats=hw.AttentionTo({"code": codes}, queries="generated")) as probe:
    right = sum(code in answer(ids) for ids, code in search)
report = probe.report()
found = report.top("top_key_in", options.heads)
print(f"{right} of {len(search)} answers are right, from prompts of about {search[0][0].shape[1]} tokens.")
print(report["top_key_in"].sel(span="code").to_series()[found].round(2).to_string())


def held_out_scores(heads: list[tuple[int, int]]) -> dict[str, float]:
    with hw.intervene(model, hw.AblateHeads(heads)) if heads else nullcontext(), torch.no_grad():
        answers = [answer(ids) for ids, _ in held_out]
        text = fillers[:2, :256]
        return {
            "right": sum(code in given for (_, code), given in zip(held_out, answers, strict=True)),
            "loss on plain text": round(model(text, labels=text).loss.item(), 2),
        }


others = [head for head in report.top("top_key_in", 10**6) if head not in found]
trials = {"none": [], "retrieval heads": found}
trials |= {f"random {n + 1}": generator.sample(sorted(others), len(found)) for n in range(options.controls)}
print(f"\nWith {len(found)} heads knocked out, on {len(held_out)} other prompts:")
print(pd.DataFrame({name: held_out_scores(heads) for name, heads in trials.items()}).T.to_string())
