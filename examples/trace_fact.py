"""Find the edges that carry a fact across a few thousand tokens, and knock them out to check."""

import torch
from common import SMOL, arguments, load, wikitext

import headwalk as hw

options = arguments(__doc__, length=3000, top=20, verify=8)
model, tokenizer = load(SMOL)
filler = wikitext(tokenizer, 1, options.length)[0]
before, after = (tokenizer.decode(part) for part in filler.tensor_split([options.length // 10]))
fact = "The lighthouse keeper's parrot is named Oliver."
text = f"{before}\n{fact}\n{after}\nThe lighthouse keeper's parrot is named"
metric = hw.logit_diff(" Oliver", " Henry")

result = hw.edge_effects(
    model, [text], metric=metric, top=options.top, verify=options.verify, spans={"fact": hw.matching(fact)}
)
print(result)

edges = result.edges
to_name = edges[(edges.key_token == " Oliver") & (edges.effect < 0)]
print(f"\n{len(to_name)} of the {len(edges)} largest edges help by reading the name.")
print(f"They span {(to_name['query'] - to_name['key']).min()} tokens or more.")

# The control has the same heads read nothing from a token ten places on.
ids = tokenizer(text, return_tensors="pt").input_ids
for label, table in {"those edges": to_name, "a control": to_name.assign(key=to_name["key"] + 10)}.items():
    with torch.no_grad(), hw.intervene(model, *result.knockouts(table)):
        logits = model(ids, logits_to_keep=1).logits[0, -1]
    name, other = (tokenizer.encode(word)[0] for word in (" Oliver", " Henry"))
    print(
        f"Without {label}: logit difference {logits[name] - logits[other]:.2f}, "
        f"from {result['baseline'].item():.2f}; next token {tokenizer.decode(logits.argmax())!r}"
    )
