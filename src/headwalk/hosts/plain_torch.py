"""Any torch module that holds `nn.MultiheadAttention`, PyG attention layers or headwalk's adapters."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from headwalk.adapters import DenseAttention, EdgeAttention
from headwalk.errors import InputError
from headwalk.hosts import pyg
from headwalk.hosts.adapted import AdaptedSite, DenseAdaptedSite, EdgeAdaptedSite
from headwalk.hosts.base import Host, Sizes
from headwalk.hosts.discovery import paths_to, with_loop_ends
from headwalk.hosts.documents import Boundaries
from headwalk.hosts.expected import expected
from headwalk.hosts.forward import ForwardInputs
from headwalk.hosts.graph_inputs import graph_inputs, is_graph
from headwalk.hosts.hooks import Hooks
from headwalk.hosts.introspection import named_arguments, parameter_names
from headwalk.hosts.multihead import MultiheadSite
from headwalk.hosts.site import Site
from headwalk.hosts.tap import Begin, End
from headwalk.hosts.torch_site import TorchSite

_TORCH_SITES: dict[type, type[TorchSite]] = {
    nn.MultiheadAttention: MultiheadSite,
    DenseAttention: DenseAdaptedSite,
    EdgeAttention: EdgeAdaptedSite,
}
_KNOWN_BLOCKS = ("GPSConv", "TransformerEncoderLayer", "TransformerDecoderLayer")


def classify(module: nn.Module) -> type[TorchSite] | None:
    for base in type(module).__mro__:
        if base in _TORCH_SITES or (
            base.__module__.startswith("torch_geometric") and base.__name__ in pyg.SITES
        ):
            return _TORCH_SITES.get(base) or pyg.SITES[base.__name__]
    return None


def _block(modules: list[nn.Module], is_adapted: bool) -> nn.Module:
    """The innermost known block or list entry round a site; failing those, its own layer."""
    for parent, module in reversed(list(zip([None, *modules], modules, strict=False))):
        is_entry = isinstance(parent, nn.ModuleList | nn.Sequential) and not isinstance(
            module, nn.ModuleList | nn.ModuleDict
        )
        if is_entry or any(base.__name__ in _KNOWN_BLOCKS for base in type(module).__mro__):
            return module
    return modules[-2] if is_adapted and len(modules) > 1 else modules[-1]


def torch_sites(root: nn.Module) -> list[Site]:
    """Numbered in order. A walk is compared with the last one of its kind."""
    has_decoder = any(isinstance(module, nn.TransformerDecoder) for module in root.modules())
    sites: list[Site] = []
    latest: dict[Any, int] = {}
    for number, path in enumerate(paths_to(root, classify)):
        modules, name = [module for _, module in path], ".".join(name for name, _ in path[1:])
        kind = classify(modules[-1])
        assert kind is not None
        stacks = [
            m for m in modules if has_decoder and isinstance(m, nn.TransformerEncoder | nn.TransformerDecoder)
        ]
        site = kind(
            number, name, modules[-1], _block(modules, issubclass(kind, AdaptedSite)), [root, *stacks][-1]
        )
        if isinstance(site, AdaptedSite):
            site.parent = modules[max(0, len(modules) - 2)]
        role = site.stack, site.is_sparse, name.endswith("multihead_attn")
        site.previous, latest[role] = latest.get(role), number
        sites.append(site)
    return with_loop_ends(sites)


def _is_square(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim > 1 and mask.shape[-1] == mask.shape[-2]


class TorchHost(Host):
    library = "torch"

    def __init__(self, model: Any, module: nn.Module, sites: list[Site]) -> None:
        self.model, self.module, self.sites, self.name = model, module, sites, type(module).__name__
        self.takes_padding = "attention_mask" in parameter_names(module)
        self._batch_first = all(site.batch_first for site in sites if isinstance(site, TorchSite))

    def sizes(self, site: Site) -> Sizes:
        assert isinstance(site, TorchSite)
        return site.sizes()

    def bracket(self, stack: nn.Module, hooks: Hooks, begin: Begin, end: End) -> None:
        hooks.before(
            stack, lambda args, kwargs: begin(lambda: self._inputs(named_arguments(stack, args, kwargs)))
        )
        hooks.after(stack, lambda args, output: end(output), always=True)

    def _inputs(self, named: dict[str, Any]) -> ForwardInputs:
        if (inputs := graph_inputs(named)) is not None:
            return inputs
        pairwise = any(
            "mask" in name and _is_square(mask) for name, mask in named.items() if "padding" not in name
        )
        boundaries = Boundaries.among({**named, "attention_mask": None}, mask_is_callers=pairwise)
        if (ids := expected().field("input_ids")) is not None:
            return ForwardInputs(ids=ids, boundaries=boundaries)
        first = next((value for value in named.values() if isinstance(value, Tensor)), None)
        if first is None or first.ndim < 2 or first.is_nested:
            return ForwardInputs(boundaries=boundaries)
        first = first if self._batch_first else first.transpose(0, 1)
        return ForwardInputs(
            ids=first if first.ndim == 2 and not first.is_floating_point() else None,
            content=first,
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
        parameters = [
            p
            for p in list(inspect.signature(type(self.module).forward).parameters.values())[1:]
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        required = [p.name for p in parameters if p.default is p.empty]
        if is_graph(batch) and len(required) == 1 and required != ["x"]:
            return self.module(batch)
        fields = batch if isinstance(batch, Mapping) else batch.to_dict()
        if missing := [name for name in required if name not in fields] or ["unnamed arguments"] * (
            not parameters
        ):
            raise InputError(
                f"{self.name} takes {missing[0]}, but the batch has {list(fields)}. Pass "
                "forward=lambda model, batch: ... to say how to run it."
            )
        return self.module(**{p.name: fields[p.name] for p in parameters if p.name in fields})
