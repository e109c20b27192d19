"""Runs statistics on records that no model made, as the meter would."""

import torch

import headwalk as hw
from headwalk.engine.backends import Backend
from headwalk.engine.sweep import Sweep
from headwalk.stats.measurement import Measurement


def streamed(calls, backend, stats=None):
    """The last call's per-input values, with each call as the layer after the one before; and what ran."""
    stats, shared, ran = stats or [hw.Sinks(), hw.Walk(), hw.Transport(), hw.Energy()], {}, set()
    for layer, call in enumerate(calls):
        sweep, rows = Sweep(call.attention, Backend(backend)), call.tokens.counted
        step = Measurement(
            call, sweep, layer, "", rows, torch.arange(len(rows)), layer - 1, True, for_forward=shared
        )
        collectors = [stat._start(step.narrowed(stat.queries)) for stat in stats]
        ran |= sweep.run()
        values = {
            s.prefix + key: v
            for s, collect in zip(stats, collectors, strict=True)
            for key, v in s._finish(collect()).items()
        }
    return values, ran
