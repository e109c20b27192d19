"""Finds the parts of a model by what they do, with no list of families.

Before the model runs, only its structure and its code can be read. `recognising` tells an attention module by what it
calls, `layers` walks the model for those, and `linears` lists a module's linear layers and reads their weights.

The rest shows in a layer's first call, and is found in one way: list what the layer's own parts could be computing,
and keep the guess that reproduces the call. `scalings` does that for the values and for what scales z. `frames` does
it for the norms and multipliers that join the layer to the residual stream, from a `survey` of the call. Both take
their guesses at a norm from `norms`. What is kept names parameters and holds no values, so `surroundings` can read
them afresh in each later call, even while the model is being trained.
"""
