"""Profile GPT-2, an untrained GPT-2 and SmolLM2-135M on WikiText-2, and average deviations by depth."""

import numpy as np
import torch
from common import GPT2, SMOL, arguments, load, wikitext

import headwalk as hw

options = arguments(__doc__, sequences=1024, untrained=128, length=64)
stats = [
    hw.Sinks(),
    hw.Walk(),
    hw.Transport(),
    hw.Energy(),
    # The paper takes the weights as they are stored.
    hw.Transport(basis="stored", prefix="stored_"),
    hw.Transport(basis="stored", edges="uniform", prefix="stored_uniform_"),
]


def show(label: str, model: torch.nn.Module, windows: torch.Tensor) -> None:
    report = hw.profile(model, windows, stats=stats, per_input=True)
    print(
        f"\n== {label}\n{report}\nFirst-token sink rate: {float(report['first_token_sink_rate'].mean()):.3f}"
    )
    layers = report.data.sizes["layer"]
    ends = round(0.2 * layers)
    stored = ("stored_isometry_deviation", "stored_uniform_isometry_deviation")
    for key in ("isometry_deviation", "isometry_chance", *stored):
        bands = [
            band.mean(1) for band in np.split(report.per_input(key).values, [ends, layers - ends], axis=1)
        ]
        cells = (f"{band.mean():.3f} ± {band.std(ddof=1) / len(band) ** 0.5:.4f}" for band in bands)
        print(f"{key}, first 20% / middle 60% / last 20% of layers:", " / ".join(cells))


gpt2, tokenizer = load(GPT2)
show("GPT-2", gpt2, wikitext(tokenizer, options.sequences, options.length))
torch.manual_seed(0)
show("GPT-2, untrained", type(gpt2)(gpt2.config), wikitext(tokenizer, options.untrained, options.length))
smol, tokenizer = load(SMOL)
show("SmolLM2-135M", smol, wikitext(tokenizer, options.sequences, options.length))
print("\nLin et al. report 0.152 / 0.096 / 0.284 for GPT-2, to set beside the stored keys.")
