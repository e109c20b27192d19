"""The machinery that every host shares. It knows no host library.

All the clients on a stack of layers share one `Tap`. For each forward call it makes a `Forward`, and at each attention
`Sublayer` a `Draft`. A host's hooks fill in that draft with the record and with evidence of what the model computed,
the editors' edits are applied to it, and it goes into the `Queue` as an `Entry`. When the queue drains, each entry is
checked and shown to the observers.
"""

from headwalk.tap.attaching import Hooks, shadow, shared
from headwalk.tap.clients import Client, Editor, ForwardStopped, Observer
from headwalk.tap.draft import Draft, LayerEdit, ValueOrigin
from headwalk.tap.entry import Entry, ZCheck
from headwalk.tap.forward import Forward
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.sublayer import AllLayers, Arguments, Sublayer, Wiring
from headwalk.tap.tap import Tap
from headwalk.tap.verdicts import Verdict

__all__ = [
    "AllLayers",
    "Arguments",
    "Client",
    "Draft",
    "Editor",
    "Entry",
    "Forward",
    "ForwardInputs",
    "ForwardStopped",
    "Hooks",
    "LayerEdit",
    "Observer",
    "Sublayer",
    "Tap",
    "ValueOrigin",
    "Verdict",
    "Wiring",
    "ZCheck",
    "shadow",
    "shared",
]
