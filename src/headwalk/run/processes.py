"""The processes that share a run, under torchrun or accelerate launch.

Every process forms the same batches and runs every nth. They speak only before and after a pass over the inputs.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from headwalk.errors import HeadwalkError, InputError
from headwalk.run.state import RunState

# Gives every process every other's value.
Exchange = Callable[[Any], list[Any]]
# One process may have far more left to do than another, as after a resume.
_PATIENCE = timedelta(days=7)


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise HeadwalkError(
            "Lost contact with another process, which has failed or was killed. Any checkpoints are kept, so "
            "repeat the run to resume it."
        ) from error


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    @classmethod
    def launched(cls) -> "Group":
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def owns(self, batch_number: int) -> bool:
        return batch_number % self.size == self.rank

    def wait(self) -> None:
        """Returns once every process has got this far. They must have been `connected` before."""
        if self.size > 1:
            with _in_contact():
                dist.barrier()

    @contextmanager
    def connected(self) -> Iterator[Exchange]:
        """Only CPU bytes travel, so gloo serves."""
        if self.size == 1:
            yield lambda value: [value]
            return
        if not dist.is_initialized():
            try:
                dist.init_process_group("gloo")
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"Cannot reach the other processes; start with torchrun. ({error})"
                ) from error
        with _in_contact():
            channel = dist.new_group(backend="gloo", timeout=_PATIENCE)

        def exchange(value: Any) -> list[Any]:
            values: list[Any] = [None] * self.size
            with _in_contact():
                dist.all_gather_object(values, value, group=channel)
            return values

        try:
            yield exchange
        finally:
            dist.destroy_process_group(channel)


def gathered(
    exchange: Exchange, rank: int, own: RunState, stop: BaseException | None
) -> tuple[list[RunState], BaseException | None]:
    """Every process's state, and what ended the run early, here or elsewhere. No states if they disagree."""
    # What the others are to raise. An error goes as text, since it may not survive pickling.
    reason: BaseException | None = None
    if isinstance(stop, KeyboardInterrupt):
        reason = KeyboardInterrupt()
    elif isinstance(stop, SystemExit):
        reason = SystemExit(stop.code)
    elif stop is not None:
        reason = HeadwalkError(f"Process {rank} stopped. {type(stop).__name__}: {stop}")
    try:
        contents, reasons = zip(*exchange((own.to_bytes(), reason)), strict=True)
    except HeadwalkError as lost:
        return [own], stop or lost
    stop = stop or next(filter(None, reasons), None)
    states = [RunState.from_bytes(content, "A process's result") for content in contents]
    for state in states:
        if name := state.difference(states[0].identity):
            return [], stop or InputError(
                f"The processes differ in their {name}. Each must make the same call."
            )
    if stop is None and len({state.passes[-1].digest for state in states}) > 1:
        return [], InputError(
            "The processes were given different inputs. Give each of them all the inputs, in the same order, "
            "with no DistributedSampler or shuffling; headwalk splits them."
        )
    return states, stop
