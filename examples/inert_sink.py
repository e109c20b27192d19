"""GPT-2's first token by the attention it gets and by what it contributes, and its other sinks."""

import pandas as pd
from common import GPT2, arguments, load, wikitext

import headwalk as hw

options = arguments(__doc__, sequences=64)
model, tokenizer = load(GPT2)
windows = wikitext(tokenizer, options.sequences, 64)
report = hw.profile(model, windows, stats=[hw.Sinks(), hw.Contribution()])
shares = {
    "attention": report["first_token_score"].mean("head"),
    "contribution": report["first_token_contribution"],
}
print(pd.DataFrame({name: share.to_series() for name, share in shares.items()}).T.round(2).to_string())
table = hw.sink_tokens(model, windows)
print(table.groupby("is_first")[["occurrences", "as_sink"]].sum(), table[~table["is_first"]].head(), sep="\n")
