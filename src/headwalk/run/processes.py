"""The processes that share a run, under torchrun or accelerate launch.

Every process forms the same batches and runs every nth. They speak only before and after a pass over the inputs.

The `Peers` that hold a sharded model between them cannot take turns, since each of its calls needs them all. Every one
of them runs every batch, and comes to the same totals. The first alone keeps the checkpoint.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from headwalk.data.batches import Batch
from headwalk.errors import HeadwalkError, InputError
from headwalk.hosts import Host
from headwalk.run.state import RunState

T = TypeVar("T")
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


def _leave_group() -> None:
    """One of gloo's threads aborts the process if it is still at work as Python exits."""
    if dist.is_initialized():
        dist.destroy_process_group()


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
            atexit.register(_leave_group)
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


def _for_the_others(stop: BaseException, rank: int) -> BaseException:
    """What they are to raise. An error goes as text, since it may not survive pickling."""
    if isinstance(stop, KeyboardInterrupt):
        return KeyboardInterrupt()
    if isinstance(stop, SystemExit):
        return SystemExit(stop.code)
    return HeadwalkError(f"Process {rank} stopped. {type(stop).__name__}: {stop}")


@dataclass(frozen=True)
class Peers:
    """The processes that make each call of a model together. A whole model's process is alone, with no `group`."""

    group: Any = None

    @classmethod
    def of(cls, hosts: Iterable[Host], distributed: bool) -> "Peers":
        groups = {host.sharding.group for host in hosts if host.sharding is not None}
        if not groups:
            return cls()
        return cls(dist.group.WORLD if distributed or len(groups) > 1 else groups.pop())

    @property
    def is_first(self) -> bool:
        return self.group is None or self.group.rank() == 0

    def _from_all(self, work: Callable[[], T]) -> list[T]:
        """Each one's result of `work`. If it fails in one, all raise."""
        if self.group is None:
            return [work()]
        result, stop, reason = None, None, None
        try:
            result = work()
        except BaseException as error:
            stop, reason = error, _for_the_others(error, dist.get_rank())
        outcomes: list[Any] = [None] * self.group.size()
        with _in_contact():
            dist.all_gather_object(outcomes, (result, reason), group=self.group)
        results, reasons = zip(*outcomes, strict=True)
        if (stop := stop or next(filter(None, reasons), None)) is not None:
            raise stop
        return list(results)

    def from_first(self, work: Callable[[], T]) -> T:
        """Only the first does the work, and all get its result."""
        return self._from_all(work if self.is_first else lambda: None)[0]  # type: ignore[return-value]

    def in_step(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each batch, once all are known to have that same one."""
        remaining = iter(batches)
        if self.group is None:
            yield from remaining
            return
        batch = None

        def take_next() -> str | None:
            nonlocal batch
            batch = next(remaining, None)
            return None if batch is None else batch.digest()

        while len(set(self._from_all(take_next))) == 1:
            if batch is None:
                return
            yield batch
        raise InputError(
            "The processes that hold this sharded model were given different inputs. Give each of them all the "
            "inputs, in the same order, with no DistributedSampler or shuffling."
        )


def gathered(
    exchange: Exchange, rank: int, own: RunState, stop: BaseException | None
) -> tuple[list[RunState], BaseException | None]:
    """Every process's state, and what ended the run early, here or elsewhere. No states if they disagree."""
    reason = None if stop is None else _for_the_others(stop, rank)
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
