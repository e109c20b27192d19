"""Runs statistics on records that no model made, as the meter would."""

import torch

import headwalk as hw
from headwalk.api.layer_sums import Options, measure_layers
from headwalk.engine.sweep import Backend, Sweep
from headwalk.record.facts import values_of
from headwalk.stats.measurement import AcrossLayers, Measurement


def streamed(calls, backend, stats=None):
    """The last call's per-input values, with each call as the layer after the one before; and what ran."""
    options = Options(stats or [hw.Sinks(), hw.Walk(), hw.Transport(), hw.Energy()], Backend(backend))
    forward = AcrossLayers(torch.arange(len(calls[0].tokens.counted)))
    for number, call in enumerate(calls):
        sweep = Sweep(call.attention, options.backend)
        layer = Measurement(call, sweep, number, "", call.tokens.counted, forward, number - 1, has_next=True)
        (result,), _ = measure_layers(options, [layer])
        if result.skipped:
            raise hw.NotApplicableError(*result.skipped.values())
    values = {
        stat.prefix + key: value
        for index, stat in enumerate(options.stats)
        for key, value in stat._finish(result.sums[index], may_sample=False)[0].items()
    }
    return values, set(values_of("backend", forward.facts))
