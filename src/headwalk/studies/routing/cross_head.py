"""Top-A (Ali et al., arXiv 2610.01494): learned routes between the heads of a pretrained layer.

`CrossHeadRouting` is both a module and an edit. As a module it holds one linear gate for each layer. As an edit it adds
to z what each head carries of the others' values, and notes the routes in the record, where statistics read them.
"""

import math
import weakref
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from headwalk._typing import Indices, checked
from headwalk.api.intervene import intervene
from headwalk.api.profile import profile
from headwalk.edits.base import Edit
from headwalk.edits.plan import Place, Plan
from headwalk.engine.attending import real_values
from headwalk.engine.messages import real_queries
from headwalk.engine.routing import routed_change
from headwalk.errors import InputError, NotApplicableError
from headwalk.files import PathLike
from headwalk.hosts import Host, find_host
from headwalk.hosts.fingerprints import signature, weights_checksum
from headwalk.record import AttentionCall
from headwalk.record.autograd import transforms
from headwalk.record.call import EdgeRoutes, Routes
from headwalk.results import Report
from headwalk.studies.routing.asymmetry import RouteMoments
from headwalk.studies.routing.files import Origin, read_routing, write_routing
from headwalk.studies.routing.training import TrainingChecks
from headwalk.tap.draft import Amend, HeadOutputs
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast


class _ModelLink:
    """A weak reference that a pickle drops, and that a deep copy points at the model's copy if there is one."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._reference = None if model is None else weakref.ref(model)

    def get(self) -> nn.Module | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[type, tuple]:
        return _ModelLink, ()

    def __deepcopy__(self, copies: dict[int, Any]) -> "_ModelLink":
        return _ModelLink(copies.get(id(self.get()), self.get()))


class CrossHeadRouting(nn.Module, Edit):
    """Lets each head also carry the other heads' values, by an amount that depends on the edge.

    For receiver head r, z^r_i = sum_j A^r_ij (v^r_j + strength * sum_s Omega_ij[r, s] v^s_j), with
    Omega_ij = tanh(W xi_ij + b) and a zero diagonal. xi joins the H scaled products q_i.k_j, x_i and v_j;
    on a sparse layer it is the receiver's query with the sender's edge-adjusted key.
    W and b start at zero, where the model is unchanged. They are this module's only parameters, and
    `gates[str(layer)]` holds them. Pass the module to `intervene`.

    A module that runs several times in a call has one gate, which all its runs share, however many there are.
    With `layers=`, only those layers are routed, and each has a gate of its own.
    """

    @checked
    def __init__(self, model: Any, *, layers: Indices | None = None, strength: float = 1.0) -> None:
        super().__init__()
        if not math.isfinite(strength):
            raise InputError(f"strength must be finite, not {strength}.")
        host = find_host(model)
        # Whether a module's later runs use the gate of its first.
        self._shares_gates = layers is None
        self._checks = TrainingChecks()
        sublayers = [each for each in host.select(layers) if not (self._shares_gates and each.run)]
        self.strength = float(strength)
        self._set(layers=tuple(sublayer.layer for sublayer in sublayers))
        self.gates = nn.ModuleDict()
        self._origin = Origin.of(host, sublayers)
        # The model that it was made for, and the one that it last edited.
        self._model = _ModelLink(host.module)
        self._edited = _ModelLink()
        for sublayer in sublayers:
            heads, features = self._origin.sizes[sublayer.layer]
            if not features:
                raise InputError(
                    f"Layer {sublayer.layer} has no routing descriptor. Give its EdgeAttention one, or leave it out."
                )
            if heads < 2:
                raise InputError(
                    f"Layer {sublayer.layer} has one head, so there is nothing to route between."
                )
            like = next(sublayer.block.parameters())
            dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
            device = host.device if like.is_meta else like.device
            gate = nn.utils.skip_init(nn.Linear, features, heads**2, device=device, dtype=dtype)
            nn.init.zeros_(gate.weight)
            nn.init.zeros_(gate.bias)
            self.gates[str(sublayer.layer)] = gate

    def __repr__(self) -> str:
        return self._description()

    def requires_grad_(self, requires_grad: bool = True) -> "CrossHeadRouting":
        """Freezing the routes in this way is taken as meant. Freezing the whole model never calls this."""
        self._checks.is_meant_to_learn = requires_grad
        return super().requires_grad_(requires_grad)

    def _description(self) -> str:
        weights = f"<weights {weights_checksum(self):08x}>"
        return f"CrossHeadRouting(layers={list(self._origin.sizes)}, strength={self.strength}, {weights})"

    def _current_origin(self) -> Origin:
        """The base model may have been trained since this module was made."""
        model = self._model.get()
        return self._origin if model is None else replace(self._origin, signature=signature(model))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_origin": self._current_origin()}

    def _own_points(self) -> tuple[str, ...]:
        return ("z",)

    def _fitted(self, host: Host, plan: Plan) -> "CrossHeadRouting":
        self._current_origin().require_match(host, same_weights=True)
        self._edited = _ModelLink(host.module)
        plan.takes_all_layers = self._shares_gates
        return self

    def _gate(self, place: Place) -> nn.Linear:
        sublayer = next(each for each in place.plan.sublayers if each.layer == place.layer)
        owner = sublayer.first_run if self._shares_gates else sublayer
        return cast(nn.Linear, self.gates[str(owner.layer)])

    def _routes(self, place: Place, call: AttentionCall) -> Routes | EdgeRoutes:
        attention = call.attention
        heads = attention.shape[1]
        gate = self._gate(place)
        if call.describe_edges is not None:
            descriptor = call.describe_edges().to(attention.dtype)
            logits = descriptor @ gate.weight.to(descriptor).T + gate.bias.to(descriptor)
            omega = torch.tanh(logits).view(-1, heads, heads)
            return EdgeRoutes(omega * (1 - torch.eye(heads, device="cpu").to(omega)), self.strength)
        if attention.q is None or call.query_state is None:
            raise NotApplicableError(
                f"CrossHeadRouting does not apply to layer {place.layer}: its q, k and x could not be read."
            )
        x = real_queries(call, call.query_state).to(attention.dtype)
        v = per_head(real_values(attention, call.v), heads, dim=1).transpose(1, 2).flatten(2).to(x)
        widths = [heads, x.shape[2], v.shape[2]]
        if gate.weight.shape != (heads**2, sum(widths)):
            raise InputError(
                f"These routing weights do not fit layer {place.layer}: they were made for another model."
            )
        by_product, by_query, by_key = gate.weight.to(x).T.split(widths)
        return Routes(by_product, x @ by_query + gate.bias.to(x), v @ by_key, self.strength)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        def amend(later: AttentionCall) -> AttentionCall:
            if later.routes is not None or later.v is not call.v:
                later = later.without_transport("learned routing and another edit both change its z")
            return replace(later, routes=routes)

        place.note(True)
        model = self._edited.get()
        if model is not None and place.layer == place.plan.sublayers[0].layer and not transforms():
            self._checks.before_call(self, model)
        with no_autocast(z.device):
            routes = self._routes(place, call)
            return z + routed_change(call, routes, call.dropout).to(z.dtype), amend

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned safetensors that name the descriptor and the model."""
        write_routing(path, self.state_dict(), self._current_origin(), self.strength, self._shares_gates)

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
