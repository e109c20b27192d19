"""Makes sure that routes which are meant to learn do so, and are kept.

Routes start at zero, where they change nothing. So a run in which no optimiser steps them looks healthy, and trains
only the model. The routing looks for that itself, once in each forward call, and hooks into no optimiser. It also puts
the routes into a Trainer's checkpoints of a PEFT model, which would otherwise hold only the adapters.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headwalk.errors import FileError, InputError
from headwalk.hosts.fingerprints import weights_checksum
from headwalk.hosts.transformers.wrappers import Training, running_trainer
from headwalk.studies.routing.files import read_routing

_FILE = "routes.safetensors"
_IF_MEANT = "To keep the routes as they are, call routing.requires_grad_(False)."
# A second optimiser may be about to take the first few steps.
_PATIENCE = 3


@dataclass
class _Pile:
    """A gradient that has not been cleared, and how often the model's weights have changed since it was first seen."""

    gradient: weakref.ref[Tensor]
    model_version: int
    steps: int = 0
    # Of the routes, taken only once there is a doubt, since it waits for the device.
    checksum: int | None = None


def _learning(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@dataclass
class TrainingChecks:
    """One routing's own."""

    is_meant_to_learn: bool = True
    _pile: _Pile | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        # A copy of the routing has other gradients.
        return TrainingChecks, (self.is_meant_to_learn,)

    def before_call(self, routing: nn.Module, model: nn.Module) -> None:
        """Before the gates are read, since a resumed run gets its routes back here."""
        if not self.is_meant_to_learn:
            return
        training = running_trainer(model)
        if training is not None:
            if _learning(routing) and routing not in training.trainer.model.modules():
                raise InputError(
                    "Trainer trains only the model's own parameters, so this CrossHeadRouting would never learn. Set "
                    f"model.routing = routing before making the Trainer. {_IF_MEANT}"
                )
            _keep_in_checkpoints(routing, training)
        if not torch.is_grad_enabled():
            return
        if not _learning(routing) and routing in model.modules() and _learning(model):
            raise InputError(
                "This CrossHeadRouting was frozen along with the model, as get_peft_model does, so it would never "
                f"learn. Call routing.requires_grad_(True) before making the optimiser or the Trainer. {_IF_MEANT}"
            )
        self._require_stepped(routing, model)

    def _require_stepped(self, routing: nn.Module, model: nn.Module) -> None:
        """An optimiser that lacks the routes changes the model while their gradient piles up."""
        gradient = next((each.grad for each in _learning(routing) if each.grad is not None), None)
        if gradient is None:
            return
        version = sum(parameter._version for parameter in _learning(model) if not parameter.is_inference())
        pile = self._pile
        if pile is None or pile.gradient() is not gradient:
            self._pile = _Pile(weakref.ref(gradient), version)
            return
        if version == pile.model_version:
            return
        pile.model_version = version
        pile.steps += 1
        if pile.steps == 1:
            pile.checksum = weights_checksum(routing)
        elif pile.steps == 1 + _PATIENCE and pile.checksum == weights_checksum(routing):
            self._pile = None
            raise InputError(
                f"The model has taken {_PATIENCE} optimiser steps that left this CrossHeadRouting as it was, while its "
                f"gradient piled up. Give routing.parameters() to the optimiser. {_IF_MEANT}"
            )


class _RoutesInCheckpoints:
    """A callback for one run of a `Trainer`."""

    def __init__(self, routing: Any, state: Any) -> None:
        self._routing = routing
        # Each call of `train` has a state of its own.
        self.state = state

    def __getattr__(self, name: str) -> Callable[..., None]:
        # The Trainer calls a method for each of its events.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state is self.state and args.should_save:
            self._routing.save(Path(args.output_dir) / f"checkpoint-{state.global_step}" / _FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state is self.state and args.load_best_model_at_end and state.best_model_checkpoint is not None:
            _load(self._routing, Path(state.best_model_checkpoint))


def _load(routing: Any, folder: Path) -> None:
    if (folder / _FILE).is_file():
        routing.load_state_dict(read_routing(folder / _FILE)[0])
    elif not any(parameter.any() for parameter in routing.parameters()):
        raise FileError(
            f"{folder.name} holds only the adapters, so the routes would start again from zero. Load them with "
            "hw.CrossHeadRouting.load before resuming."
        )


def _keep_in_checkpoints(routing: Any, training: Training) -> None:
    """Acts at a run's first forward call. A resumed run then gets its routes back."""
    trainer = training.trainer
    callbacks = (
        each for each in trainer.callback_handler.callbacks if isinstance(each, _RoutesInCheckpoints)
    )
    if not training.saves_only_adapters or any(callback.state is trainer.state for callback in callbacks):
        return
    if training.resumed_from is not None:
        _load(routing, training.resumed_from)
    trainer.remove_callback(_RoutesInCheckpoints)
    trainer.add_callback(_RoutesInCheckpoints(routing, trainer.state))
