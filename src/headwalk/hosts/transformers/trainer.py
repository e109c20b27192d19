"""Finds the transformers `Trainer` that is running a model."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from headwalk.tap.introspection import is_a


class Training(NamedTuple):
    trainer: Any
    resumed_from: Path | None

    @property
    def saves_only_adapters(self) -> bool:
        return is_a(self.trainer.model, "peft", "PeftModel")


def running_trainer(model: nn.Module) -> Training | None:
    """A Trainer leaves no mark on its model, so this looks among the callers for its `train`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "train" and is_a(frame.f_locals.get("self"), "transformers", "Trainer"):
            trainer, checkpoint = frame.f_locals["self"], frame.f_locals.get("resume_from_checkpoint")
            if model in trainer.model.modules():
                return Training(trainer, Path(checkpoint) if checkpoint else None)
        frame = frame.f_back
    return None
