"""Find the edges that carry a fact across a few thousand tokens, and knock them out to check."""

import torch
from common import SMOL, arguments, load, wikitext

import headwalk as hw

options = arguments(__doc__, length=3000, top=5000, verify=10)
model, tokenizer = load(SMOL)
filler = wikitext(tokenizer, 1, options.length)[0]
before, after = (tokenizer.decode(part) for part in filler.tensor_split([options.length // 10]))
stem, right, wrong = "The password for the blue door is", " tiger", " apple"
text = f"{before}\n{stem}{right}.\n{after}\n{stem}"

metric = hw.logit_diff(right, wrong)
result = hw.edge_effects(model, [text], metric=metric, top=options.top, verify=options.verify)
print(result)

edges = result.edges
carrying = edges[(edges["key_token"] == right) & (edges["query"] - edges["key"] > options.length // 2)]
helping = carrying[carrying["effect"] < 0]
print(
    f"\n{len(carrying)} of the {len(edges)} largest edges read {right!r} from afar, and {len(helping)} of those help."
)

ids = tokenizer(text, return_tensors="pt").input_ids
right_id, wrong_id = (tokenizer.encode(word)[0] for word in (right, wrong))
trials = {
    "the 10 that help most": helping.nsmallest(10, "effect"),
    "all that help": helping,
    "the same heads' edges to a token 20 places on": helping.assign(key=helping["key"] + 20),
}
for label, table in trials.items():
    with torch.no_grad(), hw.intervene(model, *result.knockouts(table)):
        logits = model(ids, logits_to_keep=1).logits[0, -1]
    print(
        f"Without {label}: logit difference {logits[right_id] - logits[wrong_id]:.2f}, "
        f"and {right!r} has probability {logits.softmax(-1)[right_id]:.3f}."
    )
