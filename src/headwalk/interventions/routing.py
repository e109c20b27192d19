"""Top-A (Ali et al., arXiv 2610.01494): learned routes between the heads of a pretrained layer."""

import math
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from headwalk._typing import Indices, checked
from headwalk.engine.dense import real_values
from headwalk.engine.energy import real_queries
from headwalk.engine.routing import routed_change
from headwalk.errors import InputError, NotApplicableError
from headwalk.geometry.ov import per_head
from headwalk.geometry.precision import no_autocast
from headwalk.hosts import Host, find_host
from headwalk.hosts.base import signature, weights_checksum
from headwalk.hosts.forward import Forward
from headwalk.interventions.base import Edit, Plan, PlannedStep
from headwalk.interventions.routing_files import Origin, read_routing, write_routing
from headwalk.record import AttentionCall
from headwalk.record.edit_step import EditStep, HeadOutputs
from headwalk.record.routes import EdgeRoutes, Routes
from headwalk.report import Report
from headwalk.report.storage import PathLike
from headwalk.stats.routes import RouteMoments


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
    """

    @checked
    def __init__(self, model: Any, *, layers: Indices | None = None, strength: float = 1.0) -> None:
        super().__init__()
        if not math.isfinite(strength):
            raise InputError(f"strength must be finite, not {strength}.")
        host = find_host(model)
        sites = host.select(layers)
        self.strength = float(strength)
        self.layers = tuple(site.layer for site in sites)
        self.gates = nn.ModuleDict()
        self._origin = Origin.of(host, sites)
        self._model = _ModelLink(host.module)
        for site in sites:
            heads, features = self._origin.sizes[site.layer]
            if not features:
                raise InputError(
                    f"Layer {site.layer} has no routing descriptor. Give its EdgeAttention one, or leave it out."
                )
            if heads < 2:
                raise InputError(f"Layer {site.layer} has one head, so there is nothing to route between.")
            like = next(site.block.parameters())
            dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
            device = host.device if like.is_meta else like.device
            gate = nn.utils.skip_init(nn.Linear, features, heads**2, device=device, dtype=dtype)
            nn.init.zeros_(gate.weight)
            nn.init.zeros_(gate.bias)
            self.gates[str(site.layer)] = gate

    def __repr__(self) -> str:
        weights = f"<weights {weights_checksum(self):08x}>"
        return f"CrossHeadRouting(layers={list(self.layers)}, strength={self.strength}, {weights})"

    def _current_origin(self) -> Origin:
        """The base model may have been trained since this module was made."""
        model = self._model.get()
        return self._origin if model is None else replace(self._origin, signature=signature(model))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_origin": self._current_origin()}

    def _plan(self, host: Host) -> Plan:
        self._current_origin().require_match(host, same_weights=True)
        return Plan(self, host.select(self.layers))

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return _RoutingStep(plan, forward, layer)

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned safetensors that name the descriptor and the model."""
        write_routing(path, self.state_dict(), self._current_origin(), self.strength)

    @classmethod
    @checked
    def load(cls, path: PathLike, model: Any, *, strict: bool = True) -> "CrossHeadRouting":
        """`strict=False` accepts another model of the same shape and convention, such as a fine-tune."""
        tensors, origin, strength = read_routing(path)
        origin.require_match(find_host(model), same_weights=strict)
        routing = cls(model, layers=list(origin.sizes), strength=strength)
        routing.load_state_dict(tensors)
        return routing

    def routes(self, model: Any, inputs: Any, *, edge_types: int | None = None, **options: Any) -> Report:
        """`mean_route` and `edge_specific`, by layer, receiver and source. `options` are `profile`'s.

        They are the mean and variance of Omega over a token's edges, weighted by the receiver's attention
        and averaged over tokens. For single edges, use `Connection.route`.

        On sparse layers, `edge_types` is the number of values in the graphs' `edge_type`. It adds
        `mean_route_by_type`, which `hw.route_asymmetry` compares.
        """
        from headwalk.runs.intervening import intervene
        from headwalk.runs.profiling import profile

        with intervene(model, self):
            return profile(
                model, inputs, **{"layers": self.layers, **options}, stats=[RouteMoments(edge_types)]
            )


class _RoutingStep(PlannedStep):
    _added: tuple[Tensor, Routes | EdgeRoutes] | None = None

    def _routes(self, call: AttentionCall) -> Routes | EdgeRoutes:
        attention, gate = call.attention, self.edit.gates[str(self.layer)]
        if call.describe_edges is not None:
            descriptor, heads = call.describe_edges().to(attention.dtype), attention.shape[1]
            omega = torch.tanh(descriptor @ gate.weight.to(descriptor).T + gate.bias.to(descriptor)).view(
                -1, heads, heads
            )
            return EdgeRoutes(omega * (1 - torch.eye(heads, device="cpu").to(omega)), self.edit.strength)
        if attention.q is None or call.query_state is None:
            raise NotApplicableError(
                f"CrossHeadRouting does not apply to layer {self.layer}: its q, k and x could not be read."
            )
        heads = attention.shape[1]
        x = real_queries(call, call.query_state).to(attention.dtype)
        v = per_head(real_values(attention, call.v), heads, dim=1).transpose(1, 2).flatten(2).to(x)
        widths = [heads, x.shape[2], v.shape[2]]
        if gate.weight.shape != (heads**2, sum(widths)):
            raise InputError(
                f"These routing weights do not fit layer {self.layer}: they were made for another model."
            )
        by_product, by_query, by_key = gate.weight.to(x).T.split(widths)
        return Routes(by_product, x @ by_query + gate.bias.to(x), v @ by_key, self.edit.strength)

    def z(self, z: HeadOutputs, call: AttentionCall) -> HeadOutputs:
        self.note(True)
        with no_autocast(z.device):
            routes = self._routes(call)
            self._added = call.v, routes
            return z + routed_change(call, routes, call.dropout).to(z.dtype)

    def recorded(self, call: AttentionCall) -> AttentionCall:
        assert self._added is not None
        (v, routes), self._added = self._added, None
        if call.routes is not None or call.v is not v:
            call = call.without_transport("learned routing and another edit both change its z")
        return replace(call, routes=routes)
