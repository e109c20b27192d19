"""The machinery that every host shares. It knows no host library.

All the blocks on a stack of layers are `Client`s of one `Tap`. For each forward call the tap makes a `Forward`,
and at each attention `Sublayer` a `CallBuilder`. A host's hooks feed that builder, which builds the
`AttentionCall`, applies the editors' edits, checks it against the model, and hands it to the observers.
"""

from headwalk.hooks.attaching import Hooks, hidden_state, shadow, shared, with_hidden_state
from headwalk.hooks.builder import CallBuilder, LayerEdit
from headwalk.hooks.clients import Client, Editor, ForwardStopped, Observer
from headwalk.hooks.forward import Forward
from headwalk.hooks.forward_inputs import ForwardInputs
from headwalk.hooks.sublayer import AllLayers, Arguments, Sublayer, Wiring
from headwalk.hooks.tap import Tap

__all__ = [
    "AllLayers",
    "Arguments",
    "CallBuilder",
    "Client",
    "Editor",
    "Forward",
    "ForwardInputs",
    "ForwardStopped",
    "Hooks",
    "LayerEdit",
    "Observer",
    "Sublayer",
    "Tap",
    "Wiring",
    "hidden_state",
    "shadow",
    "shared",
    "with_hidden_state",
]
