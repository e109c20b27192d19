"""A Trainer's checkpoints of a PEFT model hold only its adapters. This puts the routes beside them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from headwalk.errors import FileError
from headwalk.hosts.transformers.trainer import Training
from headwalk.studies.routing.files import read_routing

_FILE = "routes.safetensors"


class _RoutesInCheckpoints:
    """A callback for one run of a `Trainer`."""

    def __init__(self, routing: Any, state: Any) -> None:
        # Each call of `train` has a state of its own.
        self._routing, self.state = routing, state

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


def keep_in_checkpoints(routing: Any, training: Training) -> None:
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
