"""The base class of every statistic, built in or a user's own.

A statistic has two halves. `plan_sums` runs for each layer of each forward call. It asks the shared sweep for what it
needs, and once that has run it gives each input's sums. Those add up over decoding steps. When the inputs have ended,
`finish_sums` turns the sums into values.

The simpler `update` is the default form of the same two halves. Its values are multiplied by the number of rows that
they cover, added up, and divided again.
"""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.captures import Connection
from headwalk.engine.sweep import Sweep
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact
from headwalk.select import Selection
from headwalk.stats.keys import KEYS, Keys
from headwalk.stats.measurement import AcrossLayers, Measurement, described
from headwalk.stats.rows import RowChoice
from headwalk.stats.sums import ROWS, FinalSums, Sums, along_inputs, variances, with_shifts
from headwalk.transport.precision import fp64

NO_FIRST_NODE = "A graph has no first node, so there are no first-token keys."
# The statistics that `--stats` offers, by their class names in lower case. Filled in as each is defined.
BY_COMMAND_NAME: dict[str, type["Statistic"]] = {}
# The options that can make a statistic cover only some edges, each with the value at which it covers all.
_NARROWING = {"queries": None, "keys": None, "edges": "attention"}


class Statistic:
    """Subclass this and write `update`, or for speed `plan_sums`. headwalk averages the results over inputs.

    Args:
        prefix: Put before each key, so that two settings of one statistic can share a run.
        queries: The rows to average over: positions among the real tokens, a slice, a `[batch, pos]` mask or a
            selector. An input with none of them is left out.
    """

    # Names for the dimensions after the batch, by key. A lone one of length H defaults to "head".
    dims: Mapping[str, tuple[str, ...]] = {}
    # Set this if every value from `update` is a mean over `connection.query_mask`; cached decoding needs it.
    averages_rows: ClassVar[bool] = False

    prefix: str = ""
    queries: Selection | None = None

    # A built-in statistic describes its results here, and gives the heading of its plots.
    _keys: ClassVar[Keys] = {}
    _question: ClassVar[str] = ""
    # Whether `plan_sums` reads W_V, W_O, x or the output; and the residual stream. Each takes more hooks.
    _needs_weights: ClassVar[bool] = False
    _needs_residual: ClassVar[bool] = False
    # The arguments of a built-in statistic's `__init__`, which it keeps as attributes of the same names.
    _option_names: ClassVar[tuple[str, ...]] = ("prefix", "queries")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("headwalk."):
            own = [name for name in inspect.signature(cls).parameters if name not in Statistic._option_names]
            cls._option_names = (*own, *Statistic._option_names)
            KEYS.update({name: key._replace(question=cls._question) for name, key in cls._keys.items()})
        if cls.__module__.startswith("headwalk.stats."):
            BY_COMMAND_NAME[cls.__name__.lower()] = cls

    @checked
    def __init__(self, *, prefix: str = "", queries: Positions | None = None) -> None:
        self.prefix = prefix
        self.queries = None if queries is None else Selection.parse(queries, "queries")

    def update(self, connection: Connection) -> Mapping[str, Tensor]:
        """Named tensors for one layer and one batch, each with the batch as its first dimension."""
        if type(self).plan_sums is Statistic.plan_sums:
            raise InputError(f"{type(self).__name__} must define update(self, connection).")
        call, rows = connection._call, connection.query_mask.cpu()
        forward = AcrossLayers(torch.arange(len(rows), device="cpu"))
        layer = Measurement(call, Sweep(call.attention), connection.layer, connection.module, rows, forward)
        at = layer.through(RowChoice(self.queries, visits_all=True))
        collect = self.plan_sums(at)
        layer.run_sweep()
        return self.finish_sums(FinalSums({**collect(), ROWS: at.row_count}))

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        """Ask the one sweep over a layer's attention for what is needed, and return a function that is called after it.

        That gives named tensors from `at.total`, which headwalk adds up over decoding steps. By default they come
        from `update`.
        """
        name = type(self).__name__
        if at.call.tokens.past and type(self).plan_sums is not Statistic.plan_sums:
            raise UnsupportedModelError(f"{name} overrides update, so it cannot follow cached decoding.")
        if at.call.tokens.past and not self.averages_rows:
            raise UnsupportedModelError(
                f"Cached decoding shows {name} a few rows at a time. If each of its values is a mean over "
                "connection.query_mask, set `averages_rows = True` on the class; otherwise run the finished "
                "text in one forward call."
            )

        def collect() -> Sums:
            connection = Connection(at.call, at.layer, at.module, at.rows)
            values = self.update(connection)
            if self.queries is not None and not connection._rows_were_read:
                raise InputError(
                    f"{name} was given queries=, but its update never reads connection.query_mask."
                )
            _require_per_input(values, len(at.rows), f"{name}.update")
            sums = {}
            for key, value in values.items():
                rows = along_inputs(at.row_count, value)
                sums[key] = torch.where(rows > 0, fp64(value.detach()).to(rows.device) * rows, 0)
            return sums

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        """Each input's values, from its final sums. NaN leaves an input out. By default they are means over rows."""
        return {name: sums.mean(name) for name in sums}

    # A built-in statistic overrides those of these that it needs.

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        return RowChoice(self.queries, max_rows)

    def _takes_stack(self, call: AttentionCall) -> bool:
        """Whether `plan_sums` is right for a stack of such layers. It is if it reads no weights, nor `at.layer`."""
        return False

    def _without_transport(self, sums: Sums, reason: str, layer: int, facts: set[Fact]) -> Sums:
        """What stands of its sums once the layer's checks have shown that it has no transport."""
        if self._needs_weights:
            raise NotApplicableError(reason)
        return sums

    def _coordinates(self) -> dict[str, list[Any]]:
        """Labels for its own dimensions."""
        return {}

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        """Warnings about the finished run, given how many inputs had each length."""
        return []

    def _protocol_entries(self, facts: Collection[Fact]) -> dict[str, Any]:
        """What its findings need to know of the finished run, beyond its numbers."""
        return {}

    # What the meter and the report ask of any statistic.

    @property
    def _has_update(self) -> bool:
        """Whether it is measured by `update`, which wins if a class has both forms.

        A user's code then sees the whole `Connection`. So it needs every part of the record, checked, at every step.
        """
        return type(self).update is not Statistic.update or type(self).plan_sums is Statistic.plan_sums

    @property
    def _known_keys(self) -> Keys:
        """Its keys by their names in a report, where those are known before it runs."""
        if self._has_update:
            return {}
        return {self.prefix + name: key for name, key in self._keys.items()}

    def _row_choice(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        return RowChoice(self.queries, visits_all=True) if self._has_update else self._rows(call, max_rows)

    def _stacks(self, call: AttentionCall) -> bool:
        """A user's code is promised one layer at a time, even in a subclass of a built-in statistic."""
        return type(self).__module__.startswith("headwalk.") and self._takes_stack(call)

    def _start(self, at: Measurement) -> Callable[[], Sums]:
        """`plan_sums`, with its result checked and made ready to add up."""
        name = type(self).__name__
        collect = Statistic.plan_sums(self, at) if self._has_update else self.plan_sums(at)
        if not callable(collect):
            raise InputError(f"{name}.plan_sums must return a function, not {type(collect).__name__}.")

        def checked_sums() -> Sums:
            sums, rows = collect(), at.row_count
            # This runs at every layer, and the tests have checked the statistics that describe their keys.
            if not self._keys:
                _require_per_input(sums, rows.shape[0], f"The function from {name}.plan_sums")
            sums = {**sums, ROWS: rows}
            return sums if at.weighting.sets == 1 else with_shifts(sums)

        return checked_sums

    def _finish(self, sums: Sums, may_sample: bool) -> tuple[dict[str, Tensor], tuple[int, ...] | None]:
        """`finish_sums` with any sampling variances, and `FinalSums.positions`."""
        final = FinalSums(sums)
        if self._has_update:
            return Statistic.finish_sums(self, final), None

        values = self.finish_sums(final)
        _require_per_input(values, len(final.rows), f"{type(self).__name__}.finish_sums")
        values = {key: fp64(value) for key, value in values.items()}
        if final.shifts:
            values |= variances(values, self.finish_sums(final.replicates()))
        elif may_sample:
            values |= variances(values, {})
        return values, final.positions

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def __repr__(self) -> str:
        shown = [
            f"{name}={value!r}"
            for name, value in self._options().items()
            if name not in ("keys", "prefix", "queries") or value not in (None, "")
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _as_data(self) -> dict[str, Any]:
        """Its entry in a report's `protocol["statistic_options"]`. A selector is given as it prints."""
        kind = {"name": type(self).__name__, "is_built_in": type(self).__module__.startswith("headwalk.")}
        return json.loads(json.dumps(kind | self._options(), default=repr))

    def _scope(self) -> dict[str, str]:
        """The options, as printed, that make its keys describe other edges than all of them."""
        options = _NARROWING | self._options()
        return {name: repr(options[name]) for name, whole in _NARROWING.items() if options[name] != whole}

    def _selections(self) -> list[Selection]:
        options = self._options()
        every = [*options.values(), *options.get("spans", {}).values()]
        return [option for option in every if isinstance(option, Selection)]


def _require_per_input(values: Any, inputs: int, source: str) -> None:
    if not isinstance(values, Mapping) or not values:
        raise InputError(f"{source} must return a dict of tensors, not {type(values).__name__}.")
    for key, value in values.items():
        if not isinstance(key, str) or not isinstance(value, Tensor) or value.shape[:1] != (inputs,):
            raise InputError(
                f"{source} must return one value per input: {key!r} should be a tensor whose first "
                f"dimension is {inputs}, not {described(value)}."
            )
