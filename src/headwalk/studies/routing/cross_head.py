"""`CrossHeadRouting`, with the method that profiles its routes."""

from typing import Any

from headwalk._typing import checked
from headwalk.api.intervene import intervene
from headwalk.api.profile import profile
from headwalk.files import PathLike
from headwalk.hosts import find_host
from headwalk.results import Report
from headwalk.studies.routing.asymmetry import RouteMoments
from headwalk.studies.routing.edit import Routing
from headwalk.studies.routing.files import read_routing


class CrossHeadRouting(Routing):
    """Lets each head also carry the other heads' values, by an amount that depends on the edge.

    For receiver head r, z^r_i = sum_j A^r_ij (v^r_j + strength * sum_s Omega_ij[r, s] v^s_j), with
    Omega_ij = tanh(W xi_ij + b) and a zero diagonal. xi joins the H scaled products q_i.k_j, x_i and v_j;
    on a sparse layer it is the receiver's query with the sender's edge-adjusted key.
    W and b start at zero, where the model is unchanged. They are this module's only parameters, and
    `gates[str(layer)]` holds them. Pass the module to `intervene`.

    A module that runs several times in a call has one gate, which all its runs share, however many there are.
    With `layers=`, only those layers are routed, and each has a gate of its own.
    """

    @classmethod
    @checked
    def load(cls, path: PathLike, model: Any, *, strict: bool = True) -> "CrossHeadRouting":
        """`strict=False` accepts another model of the same shape and convention, such as a fine-tune."""
        tensors, origin, strength, shares_gates = read_routing(path)
        origin.require_match(find_host(model), same_weights=strict)
        loaded = cls(model, layers=None if shares_gates else list(origin.sizes), strength=strength)
        loaded.load_state_dict(tensors)
        return loaded

    def routes(self, model: Any, inputs: Any, *, edge_types: int | None = None, **options: Any) -> Report:
        """Three keys, by layer, receiver and source. `options` are `profile`'s.

        `mean_route` and `edge_specific` are the mean and variance of Omega over a token's edges, weighted by the
        receiver's attention and averaged over tokens. `effective_route` is the mean over edges of
        D (I + strength Omega), where the diagonal matrix D holds the heads' attention to the edge.
        For single edges, use `Connection.route`.

        On sparse layers, `edge_types` is the number of values in the graphs' `edge_type`. It adds
        `mean_route_by_type` and `effective_route_by_type`, which `hw.route_asymmetry` compares.
        """
        layers = None if self._shares_gates else self.layers
        with intervene(model, self):
            return profile(model, inputs, **{"layers": layers, **options}, stats=[RouteMoments(edge_types)])
