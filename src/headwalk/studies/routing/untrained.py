"""Refuses to train a model while its routes, which are meant to learn, cannot."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from headwalk.errors import InputError
from headwalk.hosts.base import weights_checksum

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


_PILES: weakref.WeakKeyDictionary[nn.Module, _Pile] = weakref.WeakKeyDictionary()


def _learning(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def require_known_to_trainer(routing: nn.Module, trainer: Any) -> None:
    if _learning(routing) and routing not in trainer.model.modules():
        raise InputError(
            "Trainer trains only the model's own parameters, so this CrossHeadRouting would never learn. Set "
            f"model.routing = routing before making the Trainer. {_IF_MEANT}"
        )


def require_not_frozen(routing: nn.Module, model: nn.Module) -> None:
    if not _learning(routing) and routing in model.modules() and _learning(model):
        raise InputError(
            "This CrossHeadRouting was frozen along with the model, as get_peft_model does, so it would never learn. "
            f"Call routing.requires_grad_(True) before making the optimiser or the Trainer. {_IF_MEANT}"
        )


def require_stepped(routing: nn.Module, model: nn.Module) -> None:
    """An optimiser that lacks the routes changes the model while their gradient piles up."""
    gradient = next((parameter.grad for parameter in _learning(routing) if parameter.grad is not None), None)
    if gradient is None:
        return
    version = sum(parameter._version for parameter in _learning(model) if not parameter.is_inference())
    pile = _PILES.get(routing)
    if pile is None or pile.gradient() is not gradient:
        _PILES[routing] = _Pile(weakref.ref(gradient), version)
        return
    if version == pile.model_version:
        return
    pile.model_version, pile.steps = version, pile.steps + 1
    if pile.steps == 1:
        pile.checksum = weights_checksum(routing)
    elif pile.steps == 1 + _PATIENCE and pile.checksum == weights_checksum(routing):
        del _PILES[routing]
        raise InputError(
            f"The model has taken {_PATIENCE} optimiser steps that left this CrossHeadRouting as it was, while its "
            f"gradient piled up. Give routing.parameters() to the optimiser. {_IF_MEANT}"
        )
