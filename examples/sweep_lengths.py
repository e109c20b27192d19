"""GPT-2's walk drift and isometry deviation from 16 to 1,024 tokens of WikiText-2."""

from common import GPT2, arguments, load, wikitext

import headwalk as hw

options = arguments(__doc__, sequences=16)
model, tokenizer = load(GPT2)
windows = wikitext(tokenizer, options.sequences, 1024)
print(hw.length_sweep(model, windows, lengths=[16, 64, 256, 1024], stats=[hw.Walk(), hw.Transport()]))
