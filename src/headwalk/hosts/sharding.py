"""A model whose weights are spread over several processes, and how to read them.

Under tensor parallelism every process runs the same batch on its own slice of each layer. Any weight can be gathered
at any time, since all of them take the same steps. Under FSDP each process may have a batch of its own, and a layer's
weights are whole only while it runs. They are copied then, and nothing is gathered during a call, so no process waits
for another that has gone a different way.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.tap.introspection import is_a, named_parts

_WAY_OUT = 'Load it with tp_plan="auto" and nothing else, or shard it with fully_shard alone.'


class Sharding(NamedTuple):
    # The processes that hold one copy of the weights between them.
    group: Any
    is_tensor_parallel: bool

    def in_any_process(self, is_so: bool) -> bool:
        """All of them must ask."""
        answers = [False] * self.group.size()
        dist.all_gather_object(answers, is_so, group=self.group)
        return any(answers)


def is_shard(tensor: Tensor | None) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def is_under_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether FSDP gathers its parameters as it starts, and lets them go as it ends."""
    return is_a(module, "torch", "FSDPModule") or is_a(module, "torch", "FullyShardedDataParallel")


def _has_processes() -> bool:
    return dist.is_available() and dist.is_initialized()


def _fsdp_units(model: nn.Module, kind: str) -> list[Any]:
    return [part for part in named_parts(model) if is_a(part, "torch", kind)] if _has_processes() else []


def _fsdp1_units(model: nn.Module) -> list[Any]:
    return _fsdp_units(model, "FullyShardedDataParallel")


def _reshard(model: nn.Module) -> None:
    """After a call, FSDP2 keeps the outermost weights whole, perhaps in another dtype, in place of the true ones."""
    for unit in _fsdp_units(model, "FSDPModule"):
        unit.reshard()


def _refuse(what: str) -> NoReturn:
    raise UnsupportedModelError(f"headwalk cannot follow {what}. {_WAY_OUT}")


def sharding_of(model: nn.Module) -> Sharding | None:
    """None for a model that this process holds whole. Refuses the ways of splitting one that are not followed."""
    if not _has_processes():
        return None
    _reshard(model)
    parts = named_parts(model)
    shards: list[tuple[nn.Module, Any]] = [
        (part, p) for part in parts for p in part._parameters.values() if is_shard(p)
    ]
    is_planned = _has_tp_plan(parts)
    if units := _fsdp1_units(model):
        if is_planned or units[0]._fsdp_extension is not None:
            _refuse("tensor parallelism together with FSDP")
        return Sharding(units[0].process_group, is_tensor_parallel=False)
    if any(is_under_fsdp(part) for part, _ in shards):
        return _fsdp2_sharding(shards)
    if is_planned and not shards:
        raise UnsupportedModelError(
            "This release of transformers leaves no record of how it has split each weight, so headwalk cannot follow "
            "its tensor parallelism. Upgrade it with `pip install --upgrade transformers`."
        )
    meshes = {shard.device_mesh for _, shard in shards}
    if all(mesh.size() == 1 for mesh in meshes):
        return None
    if not is_planned or len(meshes) > 1:
        _refuse("tensor parallelism that was set up by hand, as with parallelize_module")
    return Sharding(meshes.pop().get_group(), is_tensor_parallel=True)


def _has_tp_plan(parts: dict[nn.Module, str]) -> bool:
    """Whether transformers has made the model tensor-parallel. It may have split it in other ways too."""
    has_plan = False
    for part in parts:
        split = getattr(vars(part).get("config"), "distributed_config", None)
        if (getattr(split, "pp_size", None) or 1) > 1:
            _refuse("pipeline parallelism (pp_size)")
        if (getattr(split, "ep_size", None) or 1) > 1:
            _refuse("expert parallelism (ep_size)")
        if (vars(part).get("_tp_size") or getattr(split, "tp_size", None) or 1) > 1:
            has_plan = True
            plans = vars(part).get("_tp_plan"), getattr(split, "tp_plan", None)
            if any(isinstance(plan, dict) and "sequence_parallel" in plan.values() for plan in plans):
                _refuse("a tp_plan with sequence_parallel in it")
    return has_plan


def _fsdp2_sharding(shards: list[tuple[nn.Module, Any]]) -> Sharding:
    """FSDP splits a weight along its mesh's last dimension, and at most repeats it along the others."""
    for part, shard in shards:
        if not is_under_fsdp(part) or not all(outer.is_replicate() for outer in shard.placements[:-1]):
            _refuse("tensor parallelism together with FSDP")
    mesh = shards[0][1].device_mesh
    return Sharding(mesh.get_group(mesh.ndim - 1), is_tensor_parallel=False)


def whole(tensor: Any) -> Tensor:
    """A tensor as it is, or a shard joined with the other processes'. All of them must ask."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_shard(tensor) else tensor


def as_it_runs(module: nn.Module, parameter: Tensor) -> Tensor:
    """One of the module's parameters, whole, and safe to keep."""
    if not is_under_fsdp(module):
        return whole(parameter)
    if is_shard(parameter) or not parameter.untyped_storage().size() or _is_flattened(module, parameter):
        raise NotApplicableError(
            "FSDP holds a weight that it needs only while another part of the model runs"
        )
    return parameter.clone()


def _is_flattened(module: nn.Module, parameter: Tensor) -> bool:
    """Between its runs, FSDP1 may show a linear layer's weight as a run of this process's entries."""
    return hasattr(module, "in_features") and parameter is module.weight and parameter.ndim == 1


@contextmanager
def with_whole_parameters(module: nn.Module) -> Iterator[None]:
    """For reading a small part of the model between calls, which all processes must do together."""
    with ExitStack() as undo:
        for part in named_parts(module):
            for name, parameter in part._parameters.items():
                if is_shard(parameter):
                    undo.callback(part._parameters.__setitem__, name, parameter)
                    part._parameters[name] = whole(parameter)  # type: ignore[assignment]
        yield


def require_readable_between_calls(model: nn.Module) -> None:
    if _fsdp1_units(model):
        raise NotApplicableError(
            "FullyShardedDataParallel keeps no unembedding between calls; shard the model with fully_shard"
        )


def stored_parameters(model: nn.Module) -> list[Tensor]:
    """The parameters as they are kept between calls. FSDP1 has one flat parameter for each of its units."""
    _reshard(model)
    units = [unit for unit in _fsdp1_units(model) if unit._handle is not None]
    if not units:
        return list(model.parameters())
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    mesh = DeviceMesh.from_group(units[0].process_group, units[0].compute_device.type)
    # Until the first call, a flat parameter is its own shard.
    flat = (unit._handle.flat_param for unit in units)
    return [DTensor.from_local(getattr(own, "_local_shard", own.data), mesh, [Shard(0)]) for own in flat]


def every_nth(tensor: Any, step: int) -> Tensor:
    """`tensor.flatten()[::step]`. Of a shard, only those entries travel."""
    if not is_shard(tensor) or any(hasattr(placement, "split_factor") for placement in tensor.placements):
        return whole(tensor).flatten()[::step]
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, own = tensor.device_mesh, tensor.to_local()
    _, corner = compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
    wanted = torch.unravel_index(torch.arange(0, tensor.numel(), step, device="cpu"), tensor.shape)
    places = torch.stack([index - start for index, start in zip(wanted, corner, strict=True)])
    is_own = ((places >= 0) & (places < torch.tensor(own.shape, device="cpu")[:, None])).all(0)
    # Adding a negative zero changes no bit of any number.
    entries = torch.full(is_own.shape, -0.0, dtype=own.dtype, device=mesh.device_type)
    entries[is_own] = own[tuple(places[:, is_own])].to(entries)
    for dim, placement in enumerate(tensor.placements):
        if placement.is_shard():
            dist.all_reduce(entries, group=mesh.get_group(dim))
    return entries


@contextmanager
def leaving_fsdp_whole(model: nn.Module) -> Iterator[None]:
    """A check may end a call halfway. FSDP must still let go of the weights, and be ready for the next call."""
    with ExitStack() as undo:
        undo.callback(_reshard, model)
        undo.callback(_end_fsdp1_calls, model)
        for unit in _fsdp_units(model, "FSDPModule"):
            always_called = unit._forward_hooks_always_called
            for number, hook in unit._forward_hooks.items():
                if (
                    is_a(getattr(hook, "__self__", None), "torch", "FSDPState")
                    and number not in always_called
                ):
                    always_called[number] = True
                    undo.callback(always_called.pop, number, None)
        yield


def _end_fsdp1_calls(model: nn.Module) -> None:
    for unit in reversed(_fsdp1_units(model)):
        if unit.training_state.name == "FORWARD_BACKWARD":
            from torch.distributed.fsdp._runtime_utils import _post_forward, _post_forward_reshard

            _post_forward(unit, unit._handle, _post_forward_reshard, unit, None, None)
