"""From one layer's record to each statistic's sums.

`measure_layer` lets every statistic plan, runs their one sweep, and collects the sums. It keeps nothing and does not
wait for the device. What happens to the sums afterwards is the `Meter`'s business.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

from headwalk.api.examples import BestTokens
from headwalk.engine.sweep import Backend
from headwalk.errors import NotApplicableError
from headwalk.record import Tokens
from headwalk.stats import Statistic
from headwalk.stats.measurement import LayerCall, Measurement
from headwalk.stats.sums import Sums, add_sums


@dataclass(frozen=True, eq=False)
class Options:
    """What is to be measured and kept. These are the arguments of `watch`."""

    stats: list[Statistic]
    backend: Backend
    per_input: bool = False
    max_rows: int | None = None
    examples: int | None = None


@dataclass(frozen=True, eq=False)
class LayerSums:
    """What one layer has given for some inputs. A statistic goes by its place in `Options.stats`."""

    heads: int
    sums: dict[int, Sums] = field(default_factory=dict)
    # Why a statistic does not apply.
    skipped: dict[int, str] = field(default_factory=dict)
    # Only for examples: the queries' tokens and the keys', and by key the best tokens so far.
    tokens: tuple[Tokens, Tokens] | None = None
    best: dict[str, BestTokens] = field(default_factory=dict)

    def then(self, later: "LayerSums") -> "LayerSums":
        """With those of later decoding steps."""
        sums = {index: add_sums(self.sums.get(index, {}), new) for index, new in later.sums.items()}
        best = {key: self.best[key].then(new) for key, new in later.best.items() if key in self.best}
        return replace(later, sums=sums, best=self.best | later.best | best)


def measure_layer(options: Options, layer: LayerCall, skipped: Container[tuple[int, int]] = ()) -> LayerSums:
    """`skipped` holds the layers and places of statistics that are not to be tried again."""
    call = layer.call
    tokens = (call.tokens, call.key_tokens) if options.examples else None
    result = LayerSums(call.attention.shape[1], tokens=tokens)

    planned: dict[int, tuple[Measurement, Callable[[], Sums]]] = {}
    for index, stat in enumerate(options.stats):
        if (layer.number, index) in skipped:
            continue
        at = layer.through(stat._row_choice(call, options.max_rows))
        if options.examples:
            at = replace(at, row_scores={})
        try:
            planned[index] = at, stat._start(at)
        except NotApplicableError as reason:
            if stat._has_update:
                # It comes from a method of `Connection`, and names the layer already.
                raise
            result.skipped[index] = str(reason)

    layer.run_sweep()

    for index, (at, collect) in planned.items():
        result.sums[index] = collect()
        if options.examples and at.row_scores:
            for key, scores in at.row_scores.items():
                name = options.stats[index].prefix + key
                result.best[name] = BestTokens.of_rows(at, scores, options.examples)
    return result
