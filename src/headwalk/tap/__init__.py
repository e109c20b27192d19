"""The machinery that every host shares. It knows no host library.

All the blocks on a stack of layers are `Client`s of one `Tap`. For each forward call the tap makes a `Forward`,
and at each attention `Sublayer` a `CallBuilder`. A host's hooks feed that builder, which builds the
`AttentionCall`, applies the editors' edits, checks it against the model, and hands it to the observers.
"""

from headwalk.tap.attaching import Hooks, hidden_state, shadow, shared, with_hidden_state
from headwalk.tap.builder import CallBuilder, LayerEdit
from headwalk.tap.clients import Client, Editor, ForwardStopped, Observer
from headwalk.tap.forward import Forward
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.sublayer import AllLayers, Arguments, Sublayer, Wiring
from headwalk.tap.tap import Tap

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
