"""The base class of statistics, users' own included."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.captures import Connection
from headwalk.engine.sweep import Sweep
from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import AttentionCall
from headwalk.select.selection import Selection
from headwalk.stats.keys import KEYS, Keys
from headwalk.stats.measurement import Fact, Measurement
from headwalk.stats.sums import Sums
from headwalk.transport.precision import fp64

_ROWS = "\0rows"


NO_FIRST_NODE = "A graph has no first node, so there are no first-token keys."
# Filled in as each built-in statistic is defined.
BY_COMMAND_NAME: dict[str, type["Statistic"]] = {}


class Statistic:
    """Subclass this and write `update`. headwalk averages what it returns over inputs.

    Args:
        prefix: Put before each key, so that two settings of one statistic can share a run.
        queries: The rows to average over: positions among the real tokens, a slice, a `[batch, pos]` mask or a
            selector. An input with none of them is left out.
    """

    # Names for the dimensions after the batch, by key. A lone one of length H defaults to "head".
    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Set this if every value is a mean over `connection.query_mask`; cached decoding needs it.
    averages_rows: ClassVar[bool] = False

    prefix: str = ""
    queries: Selection | None = None
    _needs_weights: ClassVar[bool] = True
    _needs_residual: ClassVar[bool] = False
    # A built-in statistic's name in `--stats`, the heading of its plots, and its results.
    _command: ClassVar[str]
    _question: ClassVar[str] = ""
    _keys: ClassVar[Keys]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("headwalk."):
            keys = vars(cls).get("_keys", {})
            KEYS.update({name: key._replace(question=cls._question) for name, key in keys.items()})
            BY_COMMAND_NAME.update({cls._command: cls} if "_command" in vars(cls) else {})

    @checked
    def __init__(self, *, prefix: str = "", queries: Positions | None = None) -> None:
        self.prefix = prefix
        self.queries = None if queries is None else Selection.parse(queries, "queries")

    def update(self, connection: Connection) -> Mapping[str, Tensor]:
        """Named tensors for one layer and one batch, each with the batch as its first dimension."""
        raise InputError(f"{type(self).__name__} must define update(self, connection).")

    def _settings(self) -> dict[str, Any]:
        return {}

    def __repr__(self) -> str:
        options = {**self._settings(), "prefix": self.prefix or None, "queries": self.queries}
        shown = (f"{k}={v!r}" for k, v in options.items() if v is not None or k in self._settings())
        return f"{type(self).__name__}({', '.join(shown)})"

    def _as_data(self) -> dict[str, Any]:
        """Its entry in a report's `protocol["statistic_options"]`. A selector is given as it prints."""
        options = {**self._settings(), "prefix": self.prefix, "queries": self.queries}
        kind = {"name": type(self).__name__, "is_built_in": type(self).__module__.startswith("headwalk.")}
        return kind | {name: _as_json(value) for name, value in options.items()}

    def _scope(self) -> dict[str, str]:
        """The options, as printed, that make its keys describe other edges than all of them."""
        return {} if self.queries is None else {"queries": repr(self.queries)}

    @property
    def _is_streamed(self) -> bool:
        return False

    def _coordinates(self) -> dict[str, list[Any]]:
        return {}

    def _selections(self) -> list[Selection]:
        return [] if self.queries is None else [self.queries]

    def _maxima(self) -> list[str]:
        return [name for name, key in self._keys.items() if key.is_maximum] if self._is_streamed else []

    def _labels(self, sums: Sums) -> tuple[int, ...] | None:
        """For a statistic whose last dimension runs over positions: those that these inputs have."""
        return None

    def _by_key(self, sums: Sums) -> dict[str, Tensor]:
        """For the keys that are a maximum over key tokens: each token's own value, `[batch, ..., slot]`."""
        return {}

    def _without_transport(self, sums: Sums, reason: str, layer: int, facts: set[Fact]) -> Sums:
        """What stands of its sums once the layer has proved to have no transport, if they do not rest on that."""
        return sums

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        """Warnings about the finished run, given how many inputs had each length."""
        return []

    def _left_out(self, facts: Collection[Fact]) -> dict[str, str]:
        """Keys that these inputs do not have, with the reason."""
        return {}

    @property
    def _rests_on_transport(self) -> bool:
        """Whether its sums are void if the layer's checks then show that it has no transport."""
        return self._is_streamed and self._needs_weights

    def _skips_rows(self, call: AttentionCall) -> bool:
        """Whether it can be given a call that holds only some rows, each with a weight."""
        return self._is_streamed

    def _max_rows(self, call: AttentionCall, asked: int | None) -> int | None:
        return asked

    def _start(self, at: Measurement) -> Callable[[], Sums]:
        """Ask the sweep for what is needed. The result is called once the sweep has run."""
        name = type(self).__name__
        if at.call.tokens.past and not self.averages_rows:
            raise UnsupportedModelError(
                f"Cached decoding shows {name} a few rows at a time. If each of its values is a mean over "
                "connection.query_mask, set `averages_rows = True` on the class; otherwise run the finished "
                "text in one forward call."
            )
        connection = Connection(at.call, at.layer, at.module, at.rows)
        values = self.update(connection)
        if self.queries is not None and not connection._rows_were_read:
            raise InputError(f"{name} was given queries=, but its update never reads connection.query_mask.")
        if not isinstance(values, Mapping) or not values:
            raise InputError(f"{name}.update must return a dict of tensors, not {type(values).__name__}.")
        sums = {_ROWS: at.row_count}
        for key, value in values.items():
            is_per_input = isinstance(value, Tensor) and value.shape[:1] == at.rows.shape[:1]
            if not isinstance(key, str) or not is_per_input:
                found = f"of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise InputError(
                    f"{name}.update must return one value per input: {key!r} should be a tensor whose first "
                    f"dimension is {len(at.rows)}, not {found}."
                )
            rows = _along_batch(at.row_count, value)
            sums[key] = torch.where(rows > 0, fp64(value.detach()).to(rows.device) * rows, 0)
        return lambda: sums

    def _finish(self, sums: Sums) -> dict[str, Tensor]:
        """Per-input values from the totals. NaN leaves an input out of that value's mean."""
        return {key: value / _along_batch(sums[_ROWS], value) for key, value in sums.items() if key != _ROWS}


def _as_json(option: Any) -> Any:
    if isinstance(option, dict):
        return {name: _as_json(value) for name, value in option.items()}
    return repr(option) if isinstance(option, Selection) else option


def _along_batch(per_input: Tensor, like: Tensor) -> Tensor:
    return per_input.view(-1, *[1] * (like.ndim - 1))


class StreamedStatistic(Statistic):
    """A built-in statistic, fed from the one pass over the tiles that all of them share.

    For each layer of each call, the `Meter` calls `_plan`, which asks the sweep for reductions. It runs the sweep, and
    calls what `_plan` returned, which gives each input's sums. Those add up over decoding steps. Once the inputs have
    ended, `_values` turns the sums into `_keys`.
    """

    averages_rows = True

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        raise NotImplementedError

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        raise NotImplementedError

    def update(self, connection: Connection) -> Mapping[str, Tensor]:
        call, rows = connection._call, connection.query_mask.cpu()
        place, numbers = (connection.layer, connection.module), torch.arange(len(rows), device="cpu")
        at = Measurement(call, Sweep(call.attention), *place, rows, numbers)
        collect = self._plan(at.narrowed(self.queries))
        at.sweep.run()
        return self._values(collect())

    @property
    def _is_streamed(self) -> bool:
        return type(self).update is StreamedStatistic.update

    def _start(self, at: Measurement) -> Callable[[], Sums]:
        if self._is_streamed:
            return self._plan(at)
        if at.call.tokens.past:
            raise UnsupportedModelError(
                f"{type(self).__name__} overrides update, so it cannot follow cached decoding."
            )
        return super()._start(at)

    def _finish(self, sums: Sums) -> dict[str, Tensor]:
        return self._values(sums) if self._is_streamed else super()._finish(sums)


class OverEdges(StreamedStatistic):
    """A built-in statistic that sums over edges, and so can leave out those to some keys."""

    keys: Selection | None = None

    @checked
    def __init__(
        self, *, keys: Positions | None = None, prefix: str = "", queries: Positions | None = None
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.keys = None if keys is None else Selection.parse(keys, "keys")

    def _settings(self) -> dict[str, Any]:
        return {} if self.keys is None else {"keys": self.keys}

    def _scope(self) -> dict[str, str]:
        return super()._scope() | ({} if self.keys is None else {"keys": repr(self.keys)})

    def _selections(self) -> list[Selection]:
        return super()._selections() + ([] if self.keys is None else [self.keys])
