"""Large matrix products, by whichever of torch's libraries is faster.

On x86, `@` goes to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is in the same build and uses it on
all of them, for more than twice the speed there. It has no batches and no gradients, and prepares each new shape, so
it gets only large products that nothing is tracking.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

# Multiplications in one matrix's product, from which a call of its own repays.
LARGE_PRODUCT = 2**22
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def are_untracked(*tensors: Tensor) -> bool:
    """Whether only their values matter: no gradient, transform or subclass follows what is done with them."""
    if torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        return False
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not needs_gradient and all(type(tensor) is Tensor for tensor in tensors)


def inner_products(left: Float[Tensor, "n i d"], right: Float[Tensor, "n j d"]) -> Float[Tensor, "n i j"]:
    """left @ right.mT, as a new tensor."""
    is_large = left.shape[1] * right.shape[1] * right.shape[2] >= LARGE_PRODUCT
    suits = is_large and _HAS_ONEDNN and left.is_cpu and left.dtype == right.dtype == torch.float32
    if not (suits and torch.backends.mkldnn.enabled and are_untracked(left, right)):
        return torch.bmm(left, right.mT)

    def product(index: int) -> Tensor:
        # It falls back to a very slow loop for rows that have gaps between them.
        return torch.ops.mkldnn._linear_pointwise(
            left[index], right[index].contiguous(), None, "none", [], ""
        )

    if len(left) == 1:
        return product(0)[None]
    products = left.new_empty(*left.shape[:2], right.shape[1])
    for index in range(len(left)):
        products[index] = product(index)
    return products
