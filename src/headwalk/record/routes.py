"""Learned cross-head routes for one call, in parts that are linear in the number of tokens."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Routes:
    """Omega_ij = tanh(products_ij @ by_product + by_query_i + by_key_j), with its diagonal zeroed."""

    by_product: Float[Tensor, "head pair"]
    by_query: Float[Tensor, "batch query pair"]
    by_key: Float[Tensor, "batch key pair"]
    strength: float


@dataclass(frozen=True, eq=False)
class EdgeRoutes:
    """Omega on a sparse layer, with its diagonal zeroed."""

    omega: Float[Tensor, "edge receiver source"]
    strength: float
