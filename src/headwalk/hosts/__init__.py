"""All that knows a model's library. The rest of headwalk sees only a `Host`, which `find_host` picks for the model.

Each library has a folder, with its `Host` and its kinds of attention layer. `finding` has what they share: how to find
a model's layers, projections and norms. A library is imported only once headwalk is handed one of its models.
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
from headwalk.hosts.transformers.split_layers import follow_split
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
    host = _host_for(model)
    if host.sharding is None:
        return host
    if isinstance(host, BridgeHost | HookedHost):
        raise UnsupportedModelError(
            "headwalk cannot follow a sharded TransformerLens model. Shard and pass the transformers model itself."
        )
    if host.sharding.is_tensor_parallel:
        follow_split(host, host.sharding.group)
    return host


def _host_for(model: Any) -> Host:
    if isinstance(model, str | Path):
        raise UnsupportedModelError(
            f"Load {str(model)!r} first: a `with` block needs the model that you will run."
        )
    is_nnsight = is_a(model, "nnsight", "Envoy")
    if is_nnsight:
        module = dispatched_module(model)
    elif is_pipeline(model):
        module = model.model
    else:
        module = model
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
    if is_pipeline(model):
        return PipelineHost(model, module)
    if is_sentence_model(model):
        return SentenceHost(model, module)
    return NNsightHost(model, module) if is_nnsight else TransformersHost(model, module)
