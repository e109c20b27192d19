"""Top-A (Ali et al., arXiv 2610.01494): learned routes between the heads of a pretrained layer."""

import math
import weakref
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from headwalk._typing import Indices, checked
from headwalk.edits.base import Edit
from headwalk.edits.plan import Place, Plan
from headwalk.engine.dense import real_values
from headwalk.engine.energy import real_queries
from headwalk.engine.routing import routed_change
from headwalk.errors import InputError, NotApplicableError
from headwalk.files import PathLike
from headwalk.hosts import Host, find_host
from headwalk.hosts.base import signature, weights_checksum
from headwalk.hosts.transformers.trainer import running_trainer
from headwalk.record import AttentionCall
from headwalk.record.routes import EdgeRoutes, Routes
from headwalk.record.transforms import transforms
from headwalk.studies.routing.files import Origin, write_routing
from headwalk.studies.routing.trainer_checkpoints import keep_in_checkpoints
from headwalk.studies.routing.untrained import require_known_to_trainer, require_not_frozen, require_stepped
from headwalk.tap.builder import Amend, HeadOutputs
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


class Routing(nn.Module, Edit):
    """The parameters and the edit behind `CrossHeadRouting`, which adds `load` and `routes`."""

    @checked
    def __init__(self, model: Any, *, layers: Indices | None = None, strength: float = 1.0) -> None:
        super().__init__()
        if not math.isfinite(strength):
            raise InputError(f"strength must be finite, not {strength}.")
        host = find_host(model)
        # Whether a module's later runs use the gate of its first.
        self._shares_gates = layers is None
        self._is_meant_to_learn = True
        sublayers = [each for each in host.select(layers) if not (self._shares_gates and each.run)]
        self.strength = float(strength)
        self._set(layers=tuple(sublayer.layer for sublayer in sublayers))
        self.gates = nn.ModuleDict()
        self._origin = Origin.of(host, sublayers)
        # The model that it was made for, and the one that it last edited.
        self._model, self._edited = _ModelLink(host.module), _ModelLink()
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

    def requires_grad_(self, requires_grad: bool = True) -> "Routing":
        """Freezing the routes in this way is taken as meant. Freezing the whole model never calls this."""
        self._is_meant_to_learn = requires_grad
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

    @property
    def _takes_all_layers(self) -> bool:
        return self._shares_gates

    def _fitted(self, host: Host, plan: Plan) -> "Routing":
        self._current_origin().require_match(host, same_weights=True)
        self._edited = _ModelLink(host.module)
        return self

    def _gate(self, place: Place) -> nn.Linear:
        sublayer = next(each for each in place.plan.sublayers if each.layer == place.layer)
        return cast(
            nn.Linear, self.gates[str((sublayer.first_run if self._shares_gates else sublayer).layer)]
        )

    def _routes(self, place: Place, call: AttentionCall) -> Routes | EdgeRoutes:
        attention, layer, gate = call.attention, place.layer, self._gate(place)
        if call.describe_edges is not None:
            descriptor, heads = call.describe_edges().to(attention.dtype), attention.shape[1]
            omega = torch.tanh(descriptor @ gate.weight.to(descriptor).T + gate.bias.to(descriptor)).view(
                -1, heads, heads
            )
            return EdgeRoutes(omega * (1 - torch.eye(heads, device="cpu").to(omega)), self.strength)
        if attention.q is None or call.query_state is None:
            raise NotApplicableError(
                f"CrossHeadRouting does not apply to layer {layer}: its q, k and x could not be read."
            )
        heads = attention.shape[1]
        x = real_queries(call, call.query_state).to(attention.dtype)
        v = per_head(real_values(attention, call.v), heads, dim=1).transpose(1, 2).flatten(2).to(x)
        widths = [heads, x.shape[2], v.shape[2]]
        if gate.weight.shape != (heads**2, sum(widths)):
            raise InputError(
                f"These routing weights do not fit layer {layer}: they were made for another model."
            )
        by_product, by_query, by_key = gate.weight.to(x).T.split(widths)
        return Routes(by_product, x @ by_query + gate.bias.to(x), v @ by_key, self.strength)

    def _check_training(self) -> None:
        """Once in each forward call, before the gates are read."""
        model = self._edited.get()
        if model is None or not self._is_meant_to_learn:
            return
        training = running_trainer(model)
        if training is not None:
            require_known_to_trainer(self, training.trainer)
            keep_in_checkpoints(self, training)
        if torch.is_grad_enabled():
            require_not_frozen(self, model)
            require_stepped(self, model)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        def amend(later: AttentionCall) -> AttentionCall:
            if later.routes is not None or later.v is not call.v:
                later = later.without_transport("learned routing and another edit both change its z")
            return replace(later, routes=routes)

        place.note(True)
        if place.layer == place.plan.sublayers[0].layer and not transforms():
            self._check_training()
        with no_autocast(z.device):
            routes = self._routes(place, call)
            return z + routed_change(call, routes, call.dropout).to(z.dtype), amend

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned safetensors that name the descriptor and the model."""
        write_routing(path, self.state_dict(), self._current_origin(), self.strength, self._shares_gates)
