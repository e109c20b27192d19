"""GPT-2's sink by the attention it gets and by what it contributes. Draws inert_sink.png."""

import pandas as pd
from common import GPT2, arguments, load, wikitext
from matplotlib import pyplot

import headwalk as hw

options = arguments(__doc__, sequences=64)
model, tokenizer = load(GPT2)
windows = wikitext(tokenizer, options.sequences, 64)
report = hw.profile(model, windows, stats=[hw.Sinks(), hw.Contribution(), hw.Transport()])
shares = {
    "attention": report["first_token_score"].mean("head"),
    "contribution": report["first_token_contribution"],
}
print(pd.DataFrame({name: share.to_series() for name, share in shares.items()}).T.round(2).to_string())
table = hw.sink_tokens(model, windows)
print(table.groupby("is_first")[["occurrences", "as_sink"]].sum(), table[~table["is_first"]].head(), sep="\n")

figure, (left, middle, right) = pyplot.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
figure.get_layout_engine().set(w_pad=0.15)
report.plot("first_token_score", ax=left)
for (name, share), colour, marker in zip(shares.items(), ("#0072B2", "#D55E00"), "os", strict=True):
    middle.plot(share["layer"], share, color=colour, marker=marker, markersize=3, label=f"of the {name}")
middle.set(xlabel="Layer", ylabel="The first token's share", ylim=(0, 1), xticks=range(0, 12, 2))
middle.spines[["top", "right"]].set_visible(False)
middle.legend(frameon=False, loc="upper left")
report.plot("isometry_deviation", ax=right)
figure.savefig("inert_sink.png", dpi=130)
