"""The truncated SVD of each head's OV map, as a projection of its values."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.transport.ov import OVWeights, per_head
from headwalk.transport.precision import fp64


@torch.inference_mode(False)
@torch.no_grad()
def singular_bases(
    weights: OVWeights,
) -> tuple[Float[Tensor, "head d_head rank"], Float[Tensor, "head rank d_head"]]:
    """L and R such that W_V L[:, :r] R[:r] W_O is the best rank-r approximation of W_V W_O."""
    V = per_head(fp64(weights.W_V), weights.heads)
    U = fp64(weights.W_O)
    left, sigma, _ = torch.linalg.svd(U, full_matrices=False)
    inverse = torch.where(sigma > 1e-12 * sigma[:, :1], 1 / sigma, 0)
    scaled = left * sigma[:, None]
    rotation = torch.linalg.svd(V @ scaled, full_matrices=False).Vh
    device = weights.W_O.device
    dtype = torch.promote_types(weights.W_O.dtype, torch.float32)
    L = scaled @ rotation.mT
    R = rotation @ (left * inverse[:, None]).mT
    return L.to(device, dtype), R.to(device, dtype)
