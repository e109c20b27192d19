"""`watch`: statistics for whatever the user's own code runs.

A `Probe` is the `with` block. It puts a `Meter` on the model, and makes a report of that meter's totals when asked.
`profile`, `length_sweep`, `attach` and `TrainingMonitor` all measure through a probe too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, SupportsIndex

from headwalk._typing import Indices, checked
from headwalk.api.layer_sums import Options
from headwalk.api.meter import Meter
from headwalk.api.report import DECODER_HINT, report_of, warnings_about
from headwalk.data.batches import Batch
from headwalk.data.running import run_batch
from headwalk.engine.sweep import Backend
from headwalk.errors import InputError, noting
from headwalk.hosts import Host, find_host
from headwalk.hosts.attachment import Attachment
from headwalk.results import Report
from headwalk.run.accumulator import Totals
from headwalk.run.identity import StatisticSettings, model_fingerprint
from headwalk.run.omissions import never_ran, stray_calls
from headwalk.select import nothing_matched
from headwalk.stats import Statistic
from headwalk.stats.energy import Energy
from headwalk.stats.sinks import Sinks
from headwalk.stats.transport import Transport
from headwalk.stats.walk import Walk
from headwalk.tap import Client, ForwardStopped

Stats = Statistic | Iterable[Any] | None
_MOST_EXAMPLES = 100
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

    def __init__(
        self,
        host: Host,
        stats: Stats,
        layers: Indices | None,
        per_input: bool = False,
        backend: str = "auto",
        max_rows: SupportsIndex | None = None,
        examples: SupportsIndex | None = None,
        suggests_max_rows: bool = True,
        meter: type[Meter] = Meter,
    ) -> None:
        if examples is not None and not 1 <= examples.__index__() <= _MOST_EXAMPLES:
            raise InputError(
                f"examples is a number from 1 to {_MOST_EXAMPLES}, not {examples}. per_input=True keeps every input."
            )
        sublayers = host.select(layers)
        self._stats = _statistics(stats)
        size = None if examples is None else examples.__index__()
        self._options = Options(
            self._stats, Backend(backend, len(sublayers)), per_input, row_limit(max_rows), size
        )
        self._meter = meter(sublayers, self._options, stats is None or isinstance(stats, Defaults))
        self._meter.suggests_max_rows &= suggests_max_rows
        self._chosen_layers = [sublayer.layer for sublayer in sublayers]
        self._convention = host.convention()
        self._settings = StatisticSettings(self._stats)
        self._fingerprint: dict[str, str] = {}
        super().__init__(host, self._meter)

    def _take_fingerprint(self) -> None:
        """Of the model as it is when it is first measured."""
        self._fingerprint = self._fingerprint or model_fingerprint(self._host)

    def _client_for_attach(self) -> Client:
        """The meter, for a caller that is about to put it on the model."""
        self._take_fingerprint()
        return self._meter

    def __enter__(self) -> "Probe":
        self._take_fingerprint()
        return super().__enter__()

    def _keep_note(self, note: str) -> None:
        if note not in self._meter.notes:
            self._meter.notes.append(note)

    @contextmanager
    def _context(self) -> Iterator[None]:
        with noting(self._keep_note), super()._context():
            yield

    @property
    def _has_run(self) -> bool:
        return bool(self._meter.totals().tallies or self._meter.unfinished_layers)

    def _close(self) -> None:
        """No decoding step will follow, so let go of what was kept for one."""
        self._meter.batches.close()

    def report(self) -> Report:
        """The statistics so far, inside the block or after it."""
        meter = self._meter
        totals = meter.totals()
        if totals.is_empty:
            raise never_ran(meter.unfinished_layers, self._host, meter)
        notes = []
        if meter.unfinished_calls:
            notes.append(
                f"Forward calls that ended before all chosen layers ran are left out: {meter.unfinished_calls}."
            )
        return self._report(totals, {}, notes)

    def _report(self, totals: Totals, protocol: dict[str, Any], notes: list[str]) -> Report:
        meter = self._meter
        modules = {sublayer.layer: sublayer.name for sublayer in meter.sublayers.values()}
        if meter.strays:
            notes.append(stray_calls(meter))
        # A selector that matched nothing is an error, which these would only hide.
        if not nothing_matched(totals.facts):
            for note in warnings_about(totals, self._stats, self._host, modules) + notes:
                meter.note(note)
        kept = list(meter.notes)
        if meter.missed_other_thread:
            kept.append("Calls of the model in other threads were not measured.")
        own = {
            "convention": self._convention,
            "settings": self._settings.current(),
            "fingerprint": self._fingerprint,
        }
        return report_of(
            replace(totals, notes=tuple(kept)), self._options, self._host, modules, own | protocol
        )

    # For a `Loop`, which keeps the totals itself.

    def _identity(self) -> dict[str, Any]:
        """What makes a run of this probe differ from another. Checkpoints hold it, so the names are fixed."""
        return {
            "layers": self._chosen_layers,
            "statistics": [repr(stat) for stat in self._stats],
            "statistics' settings": self._settings.current(),
            "per-input setting": self._options.per_input,
            "max_rows": self._options.max_rows,
            "examples": self._options.examples,
        }

    def _follow(self, totals: Totals) -> None:
        """The next batch comes after these totals, which may be from a checkpoint."""
        self._meter.follow(totals)

    def _measure(self, batch: Batch, forward: Callable[[Any, Any], Any] | None) -> Totals:
        """Run one batch inside the block. Without `forward`, the model stops after the last chosen layer."""
        meter = self._meter
        if forward is None and not self._host.is_under_fsdp:
            meter.stops_after = list(meter.sublayers.values())[-1].stack
        meter.next_numbers = batch.numbers
        unfinished = meter.unfinished_calls
        with suppress(ForwardStopped):
            run_batch(self._host, batch, forward)
        if meter.unfinished_calls > unfinished:
            raise InputError(f"forward= ended before layers {meter.unfinished_layers} ran. Pass layers=.")
        return meter.totals(take=True)

    def _report_of(self, totals: Totals, protocol: dict[str, Any], notes: Iterable[str] = ()) -> Report:
        """Of a run's totals, with what the run knows of its inputs: entries for the protocol, and warnings."""
        meter = self._meter
        for note in notes:
            meter.note(note)
        if totals.is_empty and meter.unfinished_layers:
            raise never_ran(meter.unfinished_layers, self._host, meter)
        if totals.is_empty:
            raise InputError(
                f"No chosen layer ran. {DECODER_HINT if self._host.has_decoder else _FORWARD_HINT}"
            )
        # Other processes may have met layers that this one has not.
        meter.follow(totals)
        # A resumed run may have had nothing left to measure.
        self._take_fingerprint()
        return self._report(totals, protocol, [])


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

    An input is one row of one call, or one document of a packed row. Cached decoding continues it.

    Args:
        model: A transformers model or pipeline, an nnsight or TransformerLens model, or any torch module.
        stats: Defaults to `Sinks`, `Walk`, `Transport` and `Energy`. A default that does not apply to a
            layer is skipped with a warning; one named here raises.
        layers: The model's own layer numbers. `None` is all.
        per_input: Keep each input's values as well as their means.
        backend: `"auto"` compiles the statistics where the work repays it, and on CUDA uses each Triton kernel
            that has agreed with PyTorch. `"torch"` does neither, `"compiled"` compiles at once, and `"triton"` uses
            the kernels unchecked. The report records which ran.
        max_rows: Estimate the built-in statistics from this many query rows of each longer input, in time linear
            in its length. `report.sampling_error(key)` gives the error. `None` is exact.
        examples: Keep this many of the highest-scoring inputs and tokens for each head and key, with their text, for
            `report.top_inputs` and `report.top_tokens`.
    """
    return Probe(find_host(model), stats, layers, per_input, backend, max_rows, examples)
