"""Two devices, gpu:0 and gpu:1, that follow CUDA's rules and compute on the CPU.

A `DeviceTensor` reports a real device of torch's Python backend, and keeps its values in a CPU tensor. Each
operation is first held to the rules for mixing devices. Importing this changes torch for the whole process.
It cannot show real kernels' rounding, branches on `is_cuda`, or a backward pass on gpu:1.
"""

from collections import Counter
from functools import cache, partial

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
# Apple's GPUs have none.
HAS_FLOAT64 = True
# What CUDA would do: launch a kernel, or make the CPU wait for a read or for a blocking upload.
COUNTS = Counter()
_READS = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "bincount",
}

_INDEXING = {
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
}
# Besides the pointwise ones, these take a CPU tensor of no dimensions as a number.
_TAKE_SCALARS = {
    "masked_fill",
    "fill",
    "where",
    "index_fill",
    "floor_divide",
    "div",
    "mul",
    "add",
    "sub",
    "isin",
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}
_FACTORIES = """
    empty.memory_format empty_strided.default _to_copy.default zeros.default ones.default full.default
    scalar_tensor.default triu_indices.default tril_indices.default randn.default randn.generator rand.default
    rand.generator arange.default arange.start arange.start_step eye.default eye.m linspace.default
    randperm.default randperm.generator
"""


class _Backend(_DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def device(self, index):
        return torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))


_setup_privateuseone_for_python_backend("gpu", _Backend())


def _with_tensor_indices(index):
    if isinstance(index, tuple):
        return tuple(map(_with_tensor_indices, index))
    return torch.tensor(index, device="cpu") if isinstance(index, list) else index


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        if not HAS_FLOAT64 and values.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"{device} has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=device
        )
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"{self.on_cpu!r} on {self.device}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __getitem__(self, index):
        return super().__getitem__(_with_tensor_indices(index))

    def __setitem__(self, index, value):
        # torch would build the number's tensor with Python dispatch switched off.
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=self.dtype, device="cpu")
        super().__setitem__(_with_tensor_indices(index), value)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self):
        raise TypeError(f"a tensor on {self.device} must be moved to the CPU before it becomes an array")

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **options})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, new):
        torch.Tensor.data.__set__(self, new)
        self.on_cpu = new.on_cpu


def _require_cudas_rules(operation, name, args, tensors):
    devices = {tensor.device for tensor in tensors if isinstance(tensor, DeviceTensor)}
    plain = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    if operation in _INDEXING:
        indices, written = [index for index in args[1] if index is not None], args[2:3]
        is_mixed = any(index.device not in (args[0].device, torch.device("cpu")) for index in indices) or any(
            value.ndim and value.device != args[0].device for value in written
        )
    else:
        takes_scalars = torch.Tag.pointwise in operation.tags or name.rstrip("_") in _TAKE_SCALARS
        writes_to_cpu = operation._schema.is_mutable and any(args[0] is tensor for tensor in plain)
        is_mixed = len(devices) > 1 or (
            devices and any(tensor.ndim or not takes_scalars or writes_to_cpu for tensor in plain)
        )
    if is_mixed:
        raise RuntimeError(f"{operation} got tensors on {sorted({str(tensor.device) for tensor in tensors})}")
    if name in _PRODUCTS and not tensors[-1].is_floating_point():
        raise RuntimeError(f"{operation} is not implemented for {tensors[-1].dtype}")


def _count(operation, name, args, kwargs, tensors, target):
    is_there = [isinstance(tensor, DeviceTensor) for tensor in tensors]
    indices = [index for index in args[1] if index is not None] if operation in _INDEXING else []
    if name in _READS or target.type != "gpu" or any(index.dtype == torch.bool for index in indices):
        COUNTS["reads"] += any(is_there)
    elif not all(isinstance(index, DeviceTensor) for index in indices):
        COUNTS["blocking uploads"] += 1
    elif name in ("copy_", "_to_copy") and not is_there[-1] and tensors[-1].ndim:
        COUNTS["blocking uploads"] += not (kwargs.get("non_blocking") or args[2:] == (True,))
    if not (operation.is_view or name.startswith(("empty", "new_empty")) or name == "_unsafe_view"):
        COUNTS["launches"] += 1


def _on_cpu(value):
    if isinstance(value, DeviceTensor):
        return value.on_cpu
    return torch.device("cpu") if isinstance(value, torch.device) else value


# An operation's arguments nest only in lists, and pytree's generality would double the tests' time.
def _leaves(values):
    return [
        leaf for value in values for leaf in (_leaves(value) if isinstance(value, list | tuple) else (value,))
    ]


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, part) for part in value])
    return function(value)


@cache
def _facts(operation):
    is_composite = operation.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    return operation._schema.name.partition("::")[2], is_composite, operation._schema.is_mutable


def _run(operation, *args, **kwargs):
    (name, is_composite, is_mutable), leaves = _facts(operation), _leaves((*args, *kwargs.values()))
    if is_composite and (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if name == "_copy_from":
        return _run(aten.copy_.default, args[1], args[0])
    if name == "histc" and not args[0].is_floating_point():
        # CUDA has this for integers, and the CPU does not.
        return _run(operation, args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if name not in ("copy_", "_to_copy"):
        _require_cudas_rules(operation, name, args, tensors)
    places = (tensor.device for tensor in tensors if isinstance(tensor, DeviceTensor) or name == "copy_")
    target = kwargs.get("device") or next(places)
    target = torch.device("gpu", target.index or 0) if target.type == "gpu" else target
    if target.type == "gpu" and any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{operation} on {target} was given a CPU generator")
    _count(operation, name, args, kwargs, tensors, target)
    with torch._C._DisableAutocast(), torch.no_grad():
        result = operation(*_mapped(_on_cpu, args), **{key: _mapped(_on_cpu, v) for key, v in kwargs.items()})
    written = {id(_on_cpu(tensor)): tensor for tensor in tensors if is_mutable}

    def on_target(part):
        if id(part) in written:
            tensor = written[id(part)]
            if (tensor.shape, tensor.stride()) != (part.shape, part.stride()):
                tensor.data = DeviceTensor(part, tensor.device)
            return tensor
        if not isinstance(part, torch.Tensor) or target.type != "gpu":
            return part
        return DeviceTensor(part, target)

    return _mapped(on_target, result)


def _made_on_the_cpu_first(make, data, *args, device=None, **options):
    if isinstance(data, list | tuple):
        data = [part.item() if isinstance(part, DeviceTensor) else part for part in data]
    made = make(data, *args, device=data.device if isinstance(data, torch.Tensor) else "cpu", **options)
    default = torch.empty(()).device
    return made.to(device or (made.device if default.type == "cpu" else default))


for _name in ("tensor", "as_tensor"):
    setattr(torch, _name, partial(_made_on_the_cpu_first, getattr(torch, _name)))
_LIBRARY = torch.library.Library("aten", "IMPL")
for _name, _overload in (entry.split(".") for entry in _FACTORIES.split()):
    _operation = getattr(getattr(aten, _name), _overload)
    _LIBRARY.impl(_operation, partial(_run, _operation), "PrivateUse1")


def move(module, device):
    """As `module.to(device)`, which cannot change a parameter's class. Tied weights stay tied."""
    moved = {}
    for part in module.modules():
        for name, parameter in part._parameters.items():
            if parameter is not None:
                copy = torch.nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
                part._parameters[name] = moved.setdefault(parameter, copy)
        part._buffers.update(
            {name: buffer.to(device) for name, buffer in part._buffers.items() if buffer is not None}
        )
    return module
