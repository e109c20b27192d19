"""Starts a run at a later block, by giving the earlier ones their outputs from the unedited run.

The model's own forward still makes its embeddings and masks and goes through its blocks, so this needs to know nothing
of how the model is written.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from headwalk.tap.stand_ins import StandIn


def first_tensor(output: Any) -> Tensor:
    """A block or an attention layer gives its state first, alone or in a tuple."""
    return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))


def _with_own_state(output: Any) -> Any:
    """With a copy of the state, which the model may go on to change in place."""
    state = first_tensor(output)
    return tree_map_only(Tensor, lambda leaf: leaf.clone() if leaf is state else leaf, output)


def constant(output: Any) -> StandIn:
    return lambda call, /, *args, **kwargs: output


class Replay:
    """Run the model under `recording` first.

    Attributes:
        outputs: By block, in the order in which they finished.
        is_usable: False if a block ran twice, or if the outputs took more than the limit.
    """

    def __init__(self, blocks: Iterable[nn.Module], most_bytes: float) -> None:
        self.outputs: dict[nn.Module, Any] = {}
        self.is_usable = True
        self._blocks = list(blocks)
        self._bytes_left = most_bytes
        # How many blocks had finished when each began.
        self._begun_after: dict[nn.Module, int] = {}

    def recording(self) -> dict[nn.Module, StandIn]:
        return {block: partial(self._record, block) for block in self._blocks}

    def _record(self, block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_usable &= block not in self._begun_after
        self._begun_after[block] = len(self.outputs)
        output = call(*args, **kwargs)
        self._bytes_left -= first_tensor(output).nbytes
        self.is_usable &= self._bytes_left >= 0
        if self.is_usable:
            self.outputs[block] = _with_own_state(output)
        return output

    def finished_before(self, blocks: Iterable[nn.Module]) -> list[nn.Module]:
        """Those that had finished before any of these began. One that did not run has none before it."""
        return list(self.outputs)[: min(self._begun_after.get(block, 0) for block in blocks)]

    def skipping_to(self, blocks: Iterable[nn.Module]) -> dict[nn.Module, StandIn]:
        return {block: partial(self._replay, block) for block in self.finished_before(blocks)}

    def _replay(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _with_own_state(self.outputs[block])
