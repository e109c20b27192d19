"""Turns a live attention call into an `AttentionCall`, whichever library runs the model.

Only this package knows a host library, and it imports one only when handed one of its models.
"""

from pathlib import Path
from typing import Any

from torch import nn

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.base import Folding, Host, Sizes
from headwalk.hosts.finding.recognising import calls_attention_function
from headwalk.hosts.lens.host import BridgeHost, HookedHost
from headwalk.hosts.refusals import require_plain
from headwalk.hosts.torch.host import TorchHost, torch_sublayers
from headwalk.hosts.transformers.host import TransformersHost
from headwalk.hosts.transformers.wrappers import (
    NNsightHost,
    PipelineHost,
    SentenceHost,
    dispatched_module,
    is_pipeline,
    is_sentence_model,
)
from headwalk.tap.introspection import is_a, named_parts

__all__ = ["Folding", "Host", "Sizes", "find_host"]


def find_host(model: Any) -> Host:
    if isinstance(model, str | Path):
        raise UnsupportedModelError(
            f"Load {str(model)!r} first: a `with` block needs the model that you will run."
        )
    wrapped = is_a(model, "nnsight", "Envoy")
    module = dispatched_module(model) if wrapped else model.model if is_pipeline(model) else model
    if any(is_a(module, "transformer_lens", name) for name in ("BridgeCore", "TransformerBridge")):
        return BridgeHost(module)
    if is_a(module, "transformer_lens", "HookedTransformer"):
        return HookedHost(module)
    if not isinstance(module, nn.Module):
        raise UnsupportedModelError(
            f"A {type(model).__name__} is not a supported model. Pass a transformers model or pipeline, an nnsight "
            "model or a TransformerLens model, or a torch module."
        )
    parts = list(named_parts(module))
    require_plain(parts)
    is_transformers = any(calls_attention_function(part) for part in parts)
    if not is_transformers and (sublayers := torch_sublayers(module)):
        return TorchHost(model, module, sublayers)
    if is_pipeline(model) or is_sentence_model(model):
        return (PipelineHost if is_pipeline(model) else SentenceHost)(model, module)
    return (NNsightHost if wrapped else TransformersHost)(model, module)
