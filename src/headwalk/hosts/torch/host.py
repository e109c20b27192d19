"""Any torch module that holds `nn.MultiheadAttention`, PyG's layers, headwalk's adapters or attention of its own.

No config describes such a model. Its layers and blocks are told from its structure, and its tokens from the tensors
that it is given and from its layers' masks.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from headwalk.adapters import DenseAttention, EdgeAttention
from headwalk.errors import InputError
from headwalk.hosts.arguments import boundaries_among
from headwalk.hosts.base import Host, Sizes, call_by_name, forward_parameters
from headwalk.hosts.finding.layers import Location, all_layers, locate
from headwalk.hosts.finding.recognising import computes_softmax
from headwalk.hosts.image_layout import images_in
from headwalk.hosts.pyg import conv_layers
from headwalk.hosts.pyg.edge_layers import SparseSublayer
from headwalk.hosts.pyg.graph_inputs import graph_inputs, is_adjacency, is_graph
from headwalk.hosts.pyg.graph_token import GraphToken
from headwalk.hosts.pyg.node_types import model_fields, relation_in, typed_inputs
from headwalk.hosts.torch.adapter_layers import AdaptedSublayer, DenseAdaptedSublayer, EdgeAdaptedSublayer
from headwalk.hosts.torch.module_layers import TorchSublayer
from headwalk.hosts.torch.multihead import MultiheadSublayer
from headwalk.hosts.torch.own_layers import CustomSublayer
from headwalk.hosts.transformers.calls import follow_arguments
from headwalk.tap import ForwardInputs, Hooks, Sublayer, Tap
from headwalk.tap.current_batch import CURRENT_BATCH
from headwalk.tap.installing import follow_forward, follow_method, own_methods
from headwalk.tap.introspection import (
    is_a,
    named_arguments,
    named_parts,
    parameter_names,
    takes_only_unnamed,
)
from headwalk.tap.padding import PadTokens

_TORCH_SUBLAYERS: dict[type, type[TorchSublayer]] = {
    nn.MultiheadAttention: MultiheadSublayer,
    DenseAttention: DenseAdaptedSublayer,
    EdgeAttention: EdgeAdaptedSublayer,
}
_LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_CACHE = re.compile("cache|past|start_pos|input_pos")
_KNOWN_BLOCKS = ("GPSConv", "TransformerEncoderLayer", "TransformerDecoderLayer")


def _known_kind(module: nn.Module) -> type[TorchSublayer] | None:
    """For a layer of torch's, PyG's or headwalk's, or a subclass of one."""
    for base in type(module).__mro__:
        if base in _TORCH_SUBLAYERS:
            return _TORCH_SUBLAYERS[base]
        if base.__module__.startswith("torch_geometric") and base.__name__ in conv_layers.SUBLAYERS:
            return conv_layers.SUBLAYERS[base.__name__]
    return None


def _any_kind(module: nn.Module) -> type[Sublayer] | None:
    """Also for a module whose own code computes the attention."""
    if (known := _known_kind(module)) is not None:
        return known
    if is_a(module, "torch_geometric", "MessagePassing") or not computes_softmax(module):
        return None
    return None if any(map(_known_kind, module.modules())) else CustomSublayer


def _block(at: Location) -> nn.Module:
    """The innermost known block or list entry round a sublayer; failing those, its own layer."""
    for parent, module in reversed(list(pairwise((None, *at.modules)))):
        is_listed = isinstance(parent, nn.ModuleList | nn.Sequential)
        is_entry = is_listed and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        if is_entry or any(base.__name__ in _KNOWN_BLOCKS for base in type(module).__mro__):
            return cast(nn.Module, module)
    return at.parent if issubclass(at.kind, AdaptedSublayer) and at.parent is not None else at.module


def _known_sublayer(number: int, at: Location, has_decoder: bool) -> Sublayer:
    stack = at.modules[0]
    for module in at.modules:
        if has_decoder and isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            stack = module
    # One relation's layer is a block of its own, since those beside it have other nodes.
    depth = next((depth for depth, name in enumerate(at.names) if relation_in(name)), None)
    block = _block(at) if depth is None else at.modules[depth]
    sublayer = at.kind(number, at.name, at.module, block, stack, is_optional=depth is not None)
    assert isinstance(sublayer, TorchSublayer)
    sublayer.role = stack, sublayer.is_sparse, at.name.endswith("multihead_attn"), relation_in(at.name)
    if isinstance(sublayer, AdaptedSublayer):
        sublayer.parent = at.module if at.parent is None else at.parent
    return sublayer


def _custom_sublayer(number: int, at: Location, is_tower: bool) -> Sublayer:
    stack = at.modules[1 if is_tower else 0]
    sublayer = CustomSublayer(number, at.name, at.module, _block(at), stack, is_tower=is_tower)
    sublayer.parent = at.parent
    sublayer.role = stack, "custom", None if sublayer.block is at.module else at.names[-1]
    return sublayer


def _are_in_towers(locations: list[Location]) -> bool:
    """Whether the lists of blocks lie in separate children of the model, as an encoder's and a decoder's do."""
    for at in locations:
        if len(at.modules) <= 3 or isinstance(at.modules[1], _LISTS):
            return False
        if not any(isinstance(module, _LISTS) for module in at.modules[2:]):
            return False
    return len({at.modules[1] for at in locations}) > 1


def torch_sublayers(root: nn.Module) -> list[Sublayer]:
    """The libraries' layers in order, and then those with attention code of their own."""
    parts = named_parts(root)
    has_decoder = any(isinstance(part, nn.TransformerDecoder) for part in parts)
    # The code in a transformers model is for that library's host to read.
    has_transformers = any(is_a(part, "transformers", "PreTrainedModel") for part in parts)
    found = locate(root, _known_kind if has_transformers else _any_kind)
    known = [at for at in found if at.kind is not CustomSublayer]
    custom = [at for at in found if at.kind is CustomSublayer]
    are_towers = not known and _are_in_towers(custom)
    sublayers = [_known_sublayer(number, at, has_decoder) for number, at in enumerate(known)]
    sublayers += [_custom_sublayer(number, at, are_towers) for number, at in enumerate(custom, len(known))]
    return all_layers(sublayers)


def _is_square(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim > 1 and mask.shape[-1] == mask.shape[-2]


class TorchHost(Host):
    library = "torch"
    may_loop = True

    def __init__(self, model: Any, module: nn.Module, sublayers: list[Sublayer]) -> None:
        # All of timm's ViTs are one class.
        timm_config = getattr(module, "pretrained_cfg", None) or {}
        super().__init__(model, module, timm_config.get("architecture", type(module).__name__))
        self.sublayers = sublayers
        self.takes_padding = "attention_mask" in parameter_names(module)
        # The largest embedding is taken for the tokens'.
        tables = (part for part in named_parts(module) if isinstance(part, nn.Embedding))
        pad = getattr(max(tables, key=lambda table: table.num_embeddings, default=None), "padding_idx", None)
        if pad is not None:
            self.pad_tokens = PadTokens(frozenset([pad]))
        self._is_custom = all(isinstance(sublayer, CustomSublayer) for sublayer in sublayers)
        self._batch_first = all(
            sublayer.batch_first for sublayer in sublayers if isinstance(sublayer, TorchSublayer)
        )

    def sizes(self, sublayer: Sublayer) -> Sizes:
        assert isinstance(sublayer, TorchSublayer | CustomSublayer)
        return sublayer.sizes()

    def bracket(self, stack: nn.Module, hooks: Hooks, tap: Tap) -> None:
        own = [sublayer for sublayer in self.sublayers if sublayer.stack is stack]
        blocks = {sublayer.block for sublayer in own}
        dense = [sublayer for sublayer in own if not isinstance(sublayer, SparseSublayer)]
        custom = next((sublayer.module for sublayer in own if isinstance(sublayer, CustomSublayer)), None)
        token = GraphToken(stack, dense, hooks)
        is_later_stack = stack not in (self.module, self.sublayers[0].stack)
        whole = follow_arguments(self.module if is_later_stack else None, hooks)

        def child_with_blocks(module: nn.Module) -> nn.Module | None:
            return next((child for child in module.children() if blocks <= named_parts(child).keys()), None)

        def read(module: nn.Module, method: str, args: tuple, kwargs: dict) -> ForwardInputs:
            # A method such as GAE's `encode` names nothing, and passes its arguments on.
            while takes_only_unnamed(module, method) and (inner := child_with_blocks(module)) is not None:
                module, method = inner, "forward"
            inputs = self._inputs(named_arguments(module, args, kwargs, method), all_sparse=not dense)
            if custom is not None and inputs.graph is None:
                names = chain(
                    parameter_names(module),
                    parameter_names(custom),
                    vars(custom),
                    custom._buffers,
                    custom._modules,
                )
                inputs = replace(inputs, may_hide_cache=True, names_a_cache=any(map(_CACHE.search, names)))
            return replace(token.expecting(inputs) if dense else inputs, is_companion=bool(whole.value))

        follow_forward(stack, hooks, tap, partial(read, stack, "forward"))
        # Down from the stack, each module that holds all the blocks is another way in.
        entry: nn.Module | None = stack
        while entry is not None and (entry is stack or entry not in blocks):
            if not isinstance(entry, _LISTS):
                methods = own_methods(entry) if entry is stack else [*own_methods(entry), "forward"]
                for method in methods:
                    follow_method(entry, method, hooks, tap, partial(read, entry, method))
            entry = child_with_blocks(entry)

    def _inputs(self, named: dict[str, Any], all_sparse: bool) -> ForwardInputs:
        if (inputs := typed_inputs(named) or graph_inputs(named, may_pack=all_sparse)) is not None:
            return inputs
        is_pairwise = any(
            "mask" in name and _is_square(mask) for name, mask in named.items() if "padding" not in name
        )
        # A custom layer may show no mask, as a causal one needs none for padding on the right.
        mask = None
        if self._is_custom and not is_pairwise:
            padding = named.get("attention_mask", CURRENT_BATCH.value.field("attention_mask"))
            if isinstance(padding, Tensor) and padding.ndim == 2 and not padding.is_floating_point():
                mask = padding
        # A mask of one row for each input says what is padding. A square one may only be causal.
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor) and value.ndim}
        given = [m for name, m in tensors.items() if "mask" in name or m.dtype == torch.bool]
        is_marked = any(m.ndim == 2 and not _is_square(m) for m in given) or mask is not None
        boundaries = boundaries_among(
            {**named, "attention_mask": None}, mask_is_callers=is_pairwise, layers_show_padding=not is_marked
        )
        if (ids := CURRENT_BATCH.value.field("input_ids")) is not None:
            return ForwardInputs(ids=ids, mask=mask, pad_tokens=self.pad_tokens, boundaries=boundaries)
        first = next((value for value in named.values() if isinstance(value, Tensor)), None)
        if first is None or first.ndim < 2 or first.is_nested:
            return ForwardInputs(boundaries=boundaries)
        first = first if self._batch_first else first.transpose(0, 1)
        return ForwardInputs(
            ids=first if first.ndim == 2 and not first.is_floating_point() else None,
            content=first,
            mask=mask,
            pad_tokens=self.pad_tokens,
            missing_mask=None if is_marked or any(len(m) == len(first) for m in given) else "attention_mask",
            rows=len(first) if first.ndim > 3 and self._is_custom else None,
            images=images_in(self.module, self.module, named),
            boundaries=boundaries,
        )

    def collate(self, graphs: list[Any]) -> Any:
        from torch_geometric.data import Batch

        try:
            return Batch.from_data_list(graphs)
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f"These graphs cannot be batched, since their attributes differ: {error}"
            ) from error

    def run(self, batch: Any) -> Any:
        """A model of one argument gets the graphs whole; otherwise each parameter gets the field of its name."""
        required = [name for name, is_required in forward_parameters(self.module).items() if is_required]
        if (
            is_graph(batch)
            and len(required) == 1
            and not (is_adjacency(required[0]) or required[0] in ("x", "x_dict"))
        ):
            return self.module(batch)
        return call_by_name(
            self.module,
            batch if isinstance(batch, Mapping) else model_fields(batch, parameter_names(self.module)),
        )
