"""Large matrix products, by whichever of torch's libraries is faster.

On x86, `@` goes to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is in the same build and uses it on
all of them, for up to twice the speed there. torch reaches it through convolutions, and one with a 1 x 1 kernel is a
matrix product. oneDNN keeps code for each shape that it has seen, so it gets only large products of round sizes.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

from headwalk.transport.precision import has_exact_convolutions

# A size is round if it is a multiple of this.
ROUND_SIZE = 32
# Below these, laying the operands out for oneDNN costs more than it saves.
_FEWEST_ROWS = 64
_FEWEST_COLUMNS = 256
_FEWEST_MULTIPLICATIONS = 2**24
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def are_untracked(*tensors: Tensor) -> bool:
    """Whether only their values matter: no gradient, transform or subclass follows what is done with them."""
    if torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        return False
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not needs_gradient and all(type(tensor) is Tensor for tensor in tensors)


def _suits_onednn(left: Float[Tensor, "n i d"], right: Float[Tensor, "n j d"]) -> bool:
    rows, columns = left.shape[1], right.shape[1]
    if rows < _FEWEST_ROWS or columns < _FEWEST_COLUMNS or left.numel() * columns < _FEWEST_MULTIPLICATIONS:
        return False
    is_round = rows % ROUND_SIZE == columns % ROUND_SIZE == 0
    is_on = _HAS_ONEDNN and torch.backends.mkldnn.enabled and has_exact_convolutions("cpu")
    is_plain = left.is_cpu and left.dtype == right.dtype == torch.float32 and are_untracked(left, right)
    return bool(is_round and is_on and is_plain)


def _convolved(image: Tensor, kernels: Float[Tensor, "out d"], groups: int) -> Tensor:
    return torch.mkldnn_convolution(image, kernels[:, :, None, None], None, (0, 0), (1, 1), (1, 1), groups)


def laid_out(right: Float[Tensor, "batch n j d"]) -> Float[Tensor, "batch n j d"]:
    """The same values, in the order in memory from which `inner_products` reads them fastest."""
    if right.shape[1] == 1:
        return right.contiguous()
    return right if right.stride(2) == 1 else right.mT.contiguous().mT


def inner_products(left: Float[Tensor, "n i d"], right: Float[Tensor, "n j d"]) -> Float[Tensor, "n i j"]:
    """left @ right.mT, as a new tensor."""
    if _suits_onednn(left, right):
        count, rows, size = left.shape
        if right.stride(1) == 1:
            image = right.mT.reshape(1, count * size, 1, -1).contiguous()
            return _convolved(image, left.flatten(0, 1).contiguous(), count).view(count, rows, -1)
        if count == 1:
            image = left.contiguous().view(1, 1, rows, size).permute(0, 3, 1, 2)
            return _convolved(image, right[0].contiguous(), 1)[:, :, 0].mT
    return torch.bmm(left, right.mT)
