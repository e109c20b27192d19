"""Any torch module that holds `nn.MultiheadAttention`, PyG's layers, headwalk's adapters or attention of its own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from headwalk.adapters import DenseAttention, EdgeAttention
from headwalk.errors import InputError
from headwalk.hosts.base import Host, Sizes
from headwalk.hosts.calling import call_by_name, required_names
from headwalk.hosts.discovery import all_layers, paths_to
from headwalk.hosts.image_layout import images_in
from headwalk.hosts.pyg import conv_layers
from headwalk.hosts.pyg.edge_layers import SparseSublayer
from headwalk.hosts.pyg.graph_inputs import graph_inputs, is_adjacency, is_graph
from headwalk.hosts.pyg.graph_token import GraphToken
from headwalk.hosts.pyg.node_types import model_fields, typed_inputs
from headwalk.hosts.pyg.relations import relation_in
from headwalk.hosts.torch.adapter_layers import AdaptedSublayer, DenseAdaptedSublayer, EdgeAdaptedSublayer
from headwalk.hosts.torch.module_layers import TorchSublayer
from headwalk.hosts.torch.multihead import MultiheadSublayer
from headwalk.hosts.torch.own_layers import WrittenSublayer
from headwalk.hosts.transformers.outer_call import OuterCall
from headwalk.hosts.transformers.softmax_layers import computes_softmax
from headwalk.hosts.unmeasured import unmeasured_parts
from headwalk.tap import ForwardInputs, Hooks, Sublayer, Tap
from headwalk.tap.current_batch import EXPECTED
from headwalk.tap.entries import follow_forward, follow_method, own_methods
from headwalk.tap.introspection import (
    is_a,
    named_arguments,
    named_parts,
    parameter_names,
    takes_only_unnamed,
)
from headwalk.tap.packed_rows import Boundaries
from headwalk.tap.padding import PadTokens

_TORCH_SUBLAYERS: dict[type, type[TorchSublayer]] = {
    nn.MultiheadAttention: MultiheadSublayer,
    DenseAttention: DenseAdaptedSublayer,
    EdgeAttention: EdgeAdaptedSublayer,
}
_LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_KNOWN_BLOCKS = ("GPSConv", "TransformerEncoderLayer", "TransformerDecoderLayer")


def classify(module: nn.Module) -> type[TorchSublayer] | None:
    for base in type(module).__mro__:
        if base in _TORCH_SUBLAYERS or (
            base.__module__.startswith("torch_geometric") and base.__name__ in conv_layers.SUBLAYERS
        ):
            return _TORCH_SUBLAYERS.get(base) or conv_layers.SUBLAYERS[base.__name__]
    return None


def _block(modules: list[nn.Module], is_adapted: bool) -> nn.Module:
    """The innermost known block or list entry round a sublayer; failing those, its own layer."""
    for parent, module in reversed(list(zip([None, *modules], modules, strict=False))):
        is_entry = isinstance(parent, nn.ModuleList | nn.Sequential) and not isinstance(
            module, nn.ModuleList | nn.ModuleDict
        )
        if is_entry or any(base.__name__ in _KNOWN_BLOCKS for base in type(module).__mro__):
            return module
    return modules[-2] if is_adapted and len(modules) > 1 else modules[-1]


def torch_sublayers(root: nn.Module) -> list[Sublayer]:
    """Numbered in order. A walk is compared with the last one of its kind."""
    has_decoder = any(isinstance(module, nn.TransformerDecoder) for module in root.modules())
    sublayers: list[Sublayer] = []
    latest: dict[Any, int] = {}
    for number, path in enumerate(paths_to(root, classify)):
        modules, name = [module for _, module in path], ".".join(name for name, _ in path[1:])
        kind = classify(modules[-1])
        assert kind is not None
        stacks = [
            m for m in modules if has_decoder and isinstance(m, nn.TransformerEncoder | nn.TransformerDecoder)
        ]
        # One relation's layer is a block of its own, since those beside it have other nodes.
        depth = next((n for n, (key, _) in enumerate(path) if relation_in(key)), None)
        relation = None if depth is None else relation_in(path[depth][0])
        block = _block(modules, issubclass(kind, AdaptedSublayer)) if depth is None else modules[depth]
        sublayer = kind(number, name, modules[-1], block, [root, *stacks][-1], is_optional=depth is not None)
        if isinstance(sublayer, AdaptedSublayer):
            sublayer.parent = modules[max(0, len(modules) - 2)]
        role = sublayer.stack, sublayer.is_sparse, name.endswith("multihead_attn"), relation
        sublayer.role, sublayer.previous, latest[role] = role, latest.get(role), number
        sublayers.append(sublayer)
    if not any(is_a(part, "transformers", "PreTrainedModel") for part in named_parts(root)):
        sublayers += _written_sublayers(root, len(sublayers))
    return all_layers(sublayers)


def _written_sublayers(root: nn.Module, first_number: int) -> list[Sublayer]:
    def find(module: nn.Module) -> type[Sublayer] | None:
        if (known := classify(module)) is not None:
            return known
        is_plain = not is_a(module, "torch_geometric", "MessagePassing") and computes_softmax(module)
        return WrittenSublayer if is_plain and not any(map(classify, module.modules())) else None

    paths = [path for path in paths_to(root, find) if classify(path[-1][1]) is None]
    sublayers, latest = list[Sublayer](), dict[Any, int]()
    lineages = [[module for _, module in path] for path in paths]
    towers = _towers(lineages) if not first_number else [root] * len(paths)
    for number, (path, modules, stack) in enumerate(zip(paths, lineages, towers, strict=True), first_number):
        name = ".".join(name for name, _ in path[1:])
        sublayer = WrittenSublayer(number, name, modules[-1], _block(modules, False), stack)
        sublayer.parent, sublayer.is_tower = modules[-2] if len(modules) > 1 else None, stack is not root
        role = stack, "written", path[-1][0] if sublayer.block is not sublayer.module else None
        sublayer.role, sublayer.previous, latest[role] = role, latest.get(role), number
        sublayers.append(sublayer)
    return sublayers


def _towers(lineages: list[list[nn.Module]]) -> list[nn.Module]:
    """Each layer's stack. That is the model, unless its lists of blocks lie in separate parts, as an encoder's and a
    decoder's do.
    """
    parts = [lineage[1] for lineage in lineages if len(lineage) > 3 and not isinstance(lineage[1], _LISTS)]
    have_lists = all(any(isinstance(module, _LISTS) for module in lineage[2:]) for lineage in lineages)
    are_apart = len(parts) == len(lineages) and len(set(parts)) > 1 and have_lists
    return parts if are_apart else [lineage[0] for lineage in lineages]


def _is_square(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim > 1 and mask.shape[-1] == mask.shape[-2]


def _pad_tokens(model: nn.Module) -> PadTokens:
    """The largest embedding is taken for the tokens'."""
    tables = (part for part in named_parts(model) if isinstance(part, nn.Embedding))
    pad = getattr(max(tables, key=lambda table: table.num_embeddings, default=None), "padding_idx", None)
    return PadTokens(frozenset() if pad is None else frozenset([pad]))


class TorchHost(Host):
    """No config describes such a model, so its tokens come from the tensors that it is given and its layers' masks."""

    library = "torch"
    may_loop = True

    def __init__(self, model: Any, module: nn.Module, sublayers: list[Sublayer]) -> None:
        self.model, self.module, self.sublayers, self.name = model, module, sublayers, type(module).__name__
        # All of timm's ViTs are one class.
        self.name = (getattr(module, "pretrained_cfg", None) or {}).get("architecture", self.name)
        self.takes_padding = "attention_mask" in parameter_names(module)
        self.pad_tokens = _pad_tokens(module)
        self._is_written = all(isinstance(sublayer, WrittenSublayer) for sublayer in sublayers)
        self._batch_first = all(
            sublayer.batch_first for sublayer in sublayers if isinstance(sublayer, TorchSublayer)
        )

    def sizes(self, sublayer: Sublayer) -> Sizes:
        assert isinstance(sublayer, TorchSublayer | WrittenSublayer)
        return sublayer.sizes()

    @cached_property
    def unmeasured(self) -> dict[str, str]:
        return unmeasured_parts(self.module, self.sublayers)

    def bracket(self, stack: nn.Module, hooks: Hooks, tap: Tap) -> None:
        def holder_within(module: nn.Module) -> nn.Module | None:
            return next((child for child in module.children() if blocks <= named_parts(child).keys()), None)

        def read(module: nn.Module, method: str, args: tuple, kwargs: dict) -> ForwardInputs:
            # A method such as GAE's `encode` names nothing, and passes its arguments on.
            while takes_only_unnamed(module, method) and (inner := holder_within(module)) is not None:
                module, method = inner, "forward"
            inputs = self._inputs(named_arguments(module, args, kwargs, method))
            return replace(token.expecting(inputs) if dense else inputs, is_companion=bool(whole.value))

        own = [sublayer for sublayer in self.sublayers if sublayer.stack is stack]
        dense = [sublayer for sublayer in own if not isinstance(sublayer, SparseSublayer)]
        whole, token = OuterCall(), GraphToken(stack, dense, hooks)
        if stack not in (self.module, self.sublayers[0].stack):
            whole.follow(self.module, hooks)

        follow_forward(stack, hooks, tap, partial(read, stack, "forward"))
        blocks = {sublayer.block for sublayer in own}
        holder: nn.Module | None = stack
        # Down from the stack, each module that holds all the blocks is another way in.
        while holder is not None and (holder is stack or holder not in blocks):
            methods = [*own_methods(holder), *["forward"] * (holder is not stack)]
            for method in methods if not isinstance(holder, _LISTS) else ():
                follow_method(holder, method, hooks, tap, partial(read, holder, method))
            holder = holder_within(holder)

    def _inputs(self, named: dict[str, Any]) -> ForwardInputs:
        if (inputs := typed_inputs(named) or graph_inputs(named)) is not None:
            return inputs
        pairwise = any(
            "mask" in name and _is_square(mask) for name, mask in named.items() if "padding" not in name
        )
        # A layer written by hand may show no mask, as a causal one needs none for padding on the right.
        mask = (
            named.get("attention_mask", EXPECTED.value.field("attention_mask")) if self._is_written else None
        )
        mask = (
            mask
            if isinstance(mask, Tensor) and mask.ndim == 2 and not (pairwise or mask.is_floating_point())
            else None
        )
        # A mask of one row for each input says what is padding. A square one may only be causal.
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor) and value.ndim}
        given = [m for name, m in tensors.items() if "mask" in name or m.dtype == torch.bool]
        is_marked = any(m.ndim == 2 and not _is_square(m) for m in given) or mask is not None
        boundaries = Boundaries.among(
            {**named, "attention_mask": None}, mask_is_callers=pairwise, layers_show_padding=not is_marked
        )
        if (ids := EXPECTED.value.field("input_ids")) is not None:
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
            rows=len(first) if first.ndim > 3 and self._is_written else None,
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
        required = required_names(self.module)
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
