"""`watch`: statistics for whatever the user's own code runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, SupportsIndex

from headwalk._typing import Indices, checked
from headwalk.api.attachment import Attachment, never_ran
from headwalk.api.meter import Meter
from headwalk.engine.backends import Backend
from headwalk.errors import InputError, noting
from headwalk.hosts import Host, find_host
from headwalk.hosts.unmeasured import NO_SOFTMAX
from headwalk.results import Report
from headwalk.run.accumulator import Totals
from headwalk.run.identity import StatisticSettings, model_fingerprint
from headwalk.run.omissions import omission_notes, stray_calls
from headwalk.run.protocol import node_type_notes, run_protocol
from headwalk.select.selection import found_late, nothing_matched
from headwalk.stats import Statistic
from headwalk.stats.energy import Energy
from headwalk.stats.measurement import SAMPLED_EDGES, SAMPLED_ROWS, values_of
from headwalk.stats.sinks import Sinks
from headwalk.stats.transport import Transport
from headwalk.stats.walk import Walk

Stats = Statistic | Iterable[Any] | None
_MOST_EXAMPLES = 100
DECODER_HINT = "The decoder needs batches that hold labels or decoder_input_ids."
_FORWARD_HINT = (
    "forward= must call the model itself. To run only a part, pass that part, such as model.encoder."
)


DEFAULT_STATISTICS = (Sinks, Walk, Transport, Energy)


class Defaults(tuple[Statistic, ...]):
    """The default statistics, with any settings. One that does not apply to a layer is skipped, not refused."""


def _statistics(stats: Stats) -> list[Statistic]:
    if stats is None:
        return [kind() for kind in DEFAULT_STATISTICS]
    chosen = [stats] if isinstance(stats, Statistic) else list(stats)
    if not chosen:
        raise InputError("stats is empty. Pass None for the defaults.")
    for stat in chosen:
        if not isinstance(stat, Statistic):
            raise InputError(f"stats takes instances such as hw.Sinks(), not {stat!r}.")
    return chosen


def reusable(stats: Stats) -> Stats:
    """For a caller that makes several probes, which an iterator would not last for."""
    return stats if stats is None or isinstance(stats, Statistic | Defaults) else list(stats)


def row_limit(max_rows: SupportsIndex | None) -> int | None:
    if max_rows is not None and max_rows.__index__() < 2:
        raise InputError(
            f"max_rows is at least 2, the fewest rows that can show their own error, or None for all; not {max_rows}."
        )
    return None if max_rows is None else max_rows.__index__()


class Probe(Attachment):
    """What `watch` returns. It may be entered again to add more batches."""

    _meter_type: ClassVar[type[Meter]] = Meter

    def __init__(
        self,
        host: Host,
        stats: Stats,
        layers: Indices | None,
        per_input: bool,
        backend: str,
        max_rows: SupportsIndex | None = None,
        examples: SupportsIndex | None = None,
    ) -> None:
        if examples is not None and not 1 <= examples.__index__() <= _MOST_EXAMPLES:
            raise InputError(
                f"examples is a number from 1 to {_MOST_EXAMPLES}, not {examples}. per_input=True keeps every input."
            )
        self._meter = self._meter_type(
            host.select(layers),
            _statistics(stats),
            stats is None or isinstance(stats, Defaults),
            per_input,
            Backend(backend),
            row_limit(max_rows),
            None if examples is None else examples.__index__(),
        )
        self._chosen_layers = [sublayer.layer for sublayer in self._meter.sublayers.values()]
        self._convention = host.convention()
        self._settings = StatisticSettings(self._meter.stats)
        self._fingerprint: dict[str, str] = {}
        super().__init__(host, self._meter)

    def _fingerprinted(self) -> "Probe":
        self._fingerprint = self._fingerprint or model_fingerprint(self._host)
        return self

    def __enter__(self) -> "Probe":
        self._fingerprinted()
        return super().__enter__()

    def _keep_note(self, note: str) -> None:
        if note not in self._meter.notes:
            self._meter.notes.append(note)

    @contextmanager
    def _attached(self) -> Iterator[None]:
        with noting(self._keep_note), super()._attached():
            yield

    def report(self) -> Report:
        """The statistics so far, inside the block or after it."""
        return self._report(self._meter.current_totals(), {})

    def _identity(self) -> dict[str, Any]:
        """What makes a run of this probe differ from another. Checkpoints hold it, so the names are fixed."""
        meter = self._meter
        return {
            "layers": self._chosen_layers,
            "statistics": [repr(stat) for stat in meter.stats],
            "statistics' settings": self._settings.current(),
            "per-input setting": meter.per_input,
            "max_rows": meter.max_rows,
            "examples": meter.examples,
        }

    def _report_of(self, totals: Totals, known: dict[str, Any]) -> Report:
        """Of a run's totals, which may come from other processes or from a checkpoint."""
        self._meter.follow(totals)
        return self._report(totals, known)

    def _report(self, totals: Totals, known: dict[str, Any]) -> Report:
        meter = self._meter
        if not totals.lengths and not totals.tallies:
            if known and not meter.unfinished_layers:
                raise InputError(
                    f"No chosen layer ran. {DECODER_HINT if self._host.has_decoder else _FORWARD_HINT}"
                )
            raise never_ran(meter.unfinished_layers, self._host, meter)

        notes = [note for stat in meter.stats for note in stat._notes(totals.lengths, totals.facts)]
        if meter.unfinished_calls and not known:
            notes.append(
                f"Forward calls that ended before all chosen layers ran are left out: {meter.unfinished_calls}."
            )
        ran = meter.layers_run(totals)
        idle = {s.layer: s.name for s in meter.sublayers.values() if s.layer not in ran}
        unmeasured = self._host.unmeasured | {
            name: f"it {reason}" for name, reason in meter.passed_over.items()
        }
        omissions = omission_notes(unmeasured)
        # A hybrid model's other blocks are no surprise, so they are noted without a warning.
        quiet = [omissions.pop(NO_SOFTMAX)] if NO_SOFTMAX in omissions else []
        quiet += node_type_notes(totals.facts)
        notes += omissions.values()
        if idle := {layer: name for layer, name in idle.items() if name not in unmeasured}:
            hint = DECODER_HINT * self._host.has_decoder
            notes.append(f"Layers {list(idle)} never ran, so they are NaN. {hint}".strip())
        if meter.strays:
            notes.append(stray_calls(meter))
        if meter.missed_other_thread:
            quiet.append("Calls of the model in other threads were not measured.")
        lookups = {(fact.kind, fact.value) for fact in totals.facts}
        unmatched, notes = nothing_matched(lookups), notes + found_late(lookups)
        for note in () if unmatched else notes:
            meter.note(note)
        coordinates = {dim: labels for stat in meter.stats for dim, labels in stat._coordinates().items()}
        data = totals.dataset(
            {sublayer.layer: sublayer.name for sublayer in meter.sublayers.values()}, coordinates
        )
        counts = (array.values for name, array in data.variables.items() if str(name).endswith("_count"))
        is_narrowed = any(stat.queries is not None for stat in meter.stats)
        if is_narrowed and not unmatched and not any(array.any() for array in counts):
            raise InputError(
                "queries= selected no row of any input: its positions are out of range, or nothing was generated."
            )
        protocol = {
            **run_protocol(self._host, totals.lengths, totals.facts),
            "convention": self._convention,
            "backend": ", ".join(values_of("backend", totals.facts)) or "torch",
            "bos": "as given",
            "chat_template": None,
            "max_length": None,
            "statistics": [repr(stat) for stat in meter.stats],
            "statistic_options": [stat._as_data() for stat in meter.stats],
            "settings": self._settings.current(),
            "fingerprint": self._fingerprint,
            "thresholds": {f"{s.prefix}sink_rate": s.threshold for s in meter.stats if isinstance(s, Sinks)},
            "edges": "sampled" if SAMPLED_EDGES in totals.facts else "exact",
            "rows": "sampled" if SAMPLED_ROWS in totals.facts else "exact",
            "max_rows": meter.max_rows,
            "skipped": meter.skip_reasons(meter.skipped)
            | {key: why for s in meter.stats for key, why in s._left_out(totals.facts).items()},
            "unmeasured": unmeasured | dict.fromkeys(idle.values(), "it never ran"),
            "notes": [*meter.notes, *quiet, *[unmatched] * bool(unmatched)],
            "interrupted": False,
        }
        narrowed = [stat for stat in meter.stats if stat._is_streamed and stat._scope()]
        if narrowed:
            protocol["scopes"] = {stat.prefix + key: stat._scope() for stat in narrowed for key in stat._keys}
        if maxima := [stat.prefix + key for stat in meter.stats for key in stat._maxima()]:
            protocol["maxima"] = maxima
        data.attrs = {**protocol, **known}
        report = Report(data)
        report._examples = totals.examples
        report._input_digests = totals.input_digests
        if unmatched and not known.get("interrupted"):
            error = InputError(unmatched)
            error.partial_report = report
            raise error
        return report


@checked
def watch(
    model: Any,
    *,
    stats: Stats = None,
    layers: Indices | None = None,
    per_input: bool = False,
    backend: str = "auto",
    max_rows: SupportsIndex | None = None,
    examples: SupportsIndex | None = None,
) -> Probe:
    """Measure every forward call made inside the `with` block, in this thread. Logits are unchanged.

    An input is one row of one call, or one document of a packed row. Cached decoding continues it up to its EOS.

    Args:
        model: A transformers model or pipeline, an nnsight or TransformerLens model, or any torch module.
        stats: Defaults to `Sinks`, `Walk`, `Transport` and `Energy`. A default that does not apply to a
            layer is skipped with a warning; one named here raises.
        layers: The model's own layer numbers. `None` is all.
        per_input: Keep each input's values as well as their means.
        backend: `"auto"` uses a fused kernel where one applies and has agreed with PyTorch. `"torch"` never
            does. `"triton"` uses the CUDA kernels unchecked. The report records which ran.
        max_rows: Estimate the built-in statistics from this many query rows of each longer input, in time linear
            in its length. `report.sampling_error(key)` gives the error. `None` is exact.
        examples: Keep this many of the highest-scoring inputs and tokens for each head and key, with their text, for
            `report.top_inputs` and `report.top_tokens`.
    """
    return Probe(find_host(model), stats, layers, per_input, backend, max_rows, examples)
