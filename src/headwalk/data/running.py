"""Runs batches through a model.

While the model runs, headwalk's hooks see only tensors. So `run_batch` first leaves word of which batch this is, and
the hooks read from there its inputs' numbers and how the user had laid them out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from headwalk.data.batches import Batch
from headwalk.hosts import Host, find_host
from headwalk.hosts.refusals import require_no_stored_edits
from headwalk.hosts.transformers.loading import load_model
from headwalk.signals import Guarded
from headwalk.tap.attaching import evaluating
from headwalk.tap.current_batch import CURRENT_BATCH, CurrentBatch


def open_host(model: Any, needs_head: bool = False, every_tower: bool = False) -> Host:
    host = find_host(load_model(model, needs_head=needs_head) if isinstance(model, str | Path) else model)
    if not every_tower:
        host.keep_one_tower()
    return host


def run_batch(host: Host, batch: Batch, forward: Callable[[Any, Any], Any] | None) -> Any:
    if forward is None:
        require_no_stored_edits(host.model)
    payload = batch.on(host.device)
    current = CurrentBatch(payload, batch.layout, batch.numbers, batch.run_inputs, batch.appended)
    with CURRENT_BATCH.set_to(current):
        return host.run(payload) if forward is None else forward(host.model, payload)


def inference(host: Host) -> Guarded:
    @contextmanager
    def modes() -> Iterator[None]:
        with torch.no_grad(), evaluating(host.module):
            yield

    return Guarded(modes)
