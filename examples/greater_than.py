"""Find GPT-2's greater-than circuit by two estimates of its paths, and run the model as each circuit."""

import pandas as pd
from common import GPT2, arguments, data_path, load
from matplotlib import pyplot

import headwalk as hw

options = arguments(__doc__, pairs=1000, paths=200, steps=5)
model, tokenizer = load(GPT2)
# "The war lasted from the year 1732 to the year 17" has the label 32. Its twin starts in 1701.
pairs = pd.read_csv(data_path("greater-than/pairs.csv"), nrows=options.pairs)
prompts, twins = pairs["clean"].tolist(), pairs["corrupted"].tolist()
years = [f"{year:02d}" for year in range(100)]
later = [years[start + 1 :] for start in pairs["label"]]
others = [years[: start + 1] for start in pairs["label"]]
shared = {"metric": hw.prob_diff(later, others), "tokenizer": tokenizer, "bos": True, "progress": False}

# The published circuits are ranked by the estimates alone, so none is replaced by its exact value.
found = {
    method: hw.patch_paths(model, prompts, twins, method=method, steps=options.steps, verify=0, **shared)
    for method in ("integrated", "gradient")
}
circuits = {method: result.circuit(options.paths) for method, result in found.items()}
circuits["no path"] = []
edits = {name: hw.KeepOnly(paths) for name, paths in circuits.items()}
kept = hw.evaluate(model, prompts, edits, sources=twins, **shared)

low, high = kept.interval("baseline").values
print(f"On {len(pairs)} pairs, the probability of a later year less that of the others:")
print(
    f"whole model, {len(found['gradient'].paths)} paths: {kept['baseline'].item():.4f} [{low:.4f}, {high:.4f}]"
)
for name, paths in circuits.items():
    value = kept["value"].sel(condition=name).item()
    low, high = kept.interval("value").sel(condition=name).values
    print(f"{name}, {len(paths)} paths: {value:.4f} [{low:.4f}, {high:.4f}]")

print("\nThe largest paths by integrated gradients:")
print(found["integrated"].paths.head(8).drop(columns="exact").round(3).to_string(index=False))
found["integrated"].draw()
pyplot.savefig("greater_than.png", dpi=150)
