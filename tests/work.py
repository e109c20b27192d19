"""Counts the work that a block of code gives torch, so that growth can be tested without a clock."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Work(TorchDispatchMode):
    """The number of operations, and the bytes of all their results and of the largest. A view has none.

    `products` counts the multiplications in linear layers.
    """

    def __init__(self):
        super().__init__()
        self.operations = self.bytes = self.largest = self.products = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations += 1
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.products += result.numel() * len(args[-1])
        if not operation.is_view:
            sizes = [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            self.bytes += sum(sizes)
            self.largest = max([self.largest, *sizes])
        return result
