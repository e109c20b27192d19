"""Ablate the sink, and the token beside it, in GPT-2 and SmolLM2-135M on WikiText-2."""

from common import GPT2, SMOL, arguments, load, wikitext

import headwalk as hw

options = arguments(__doc__, sequences=64, length=64)
for name in (GPT2, SMOL):
    model, tokenizer = load(name)
    result = hw.sink_ablation(model, wikitext(tokenizer, options.sequences, options.length))
    print(
        f"\n{result}\nThe sink is the first token in {float((result['sink_position'] == 0).mean()):.0%} of inputs."
    )
