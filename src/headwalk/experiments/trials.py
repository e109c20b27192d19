"""The loop that experiments share: batches in, per-input values and a protocol out."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk._version import __version__
from headwalk.engine.keys import key_scores
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.hosts import Host
from headwalk.hosts.clients import ForwardStopped, Observer
from headwalk.hosts.forward import Forward
from headwalk.hosts.site import Site
from headwalk.inputs.batches import Batch, Batcher
from headwalk.inputs.running import inference, run_batch, with_progress
from headwalk.interventions import Edit
from headwalk.record import AttentionCall, Tokens
from headwalk.report.protocol import describe_lengths
from headwalk.report.result import R
from headwalk.runs.block import Block
from headwalk.runs.finishing import keeping_finished_work
from headwalk.runs.intervening import Intervention

Values = dict[str, Tensor]
Runner = Callable[[Any, Any], Any]


def facts_of(call: AttentionCall, edits: tuple[str, ...]) -> dict[str, Any]:
    return {"dtype": str(call.v.dtype).removeprefix("torch."), "edits": ["; ".join(edits)] if edits else []}


class Listener(Observer):
    def __init__(
        self,
        sites: list[Site],
        listen: Callable[[int, AttentionCall, tuple[str, ...]], None],
        stops: bool,
        needs_weights: bool = True,
    ) -> None:
        super().__init__(sites)
        self.needs_weights = needs_weights
        self._listen, self.stops_after = listen, sites[-1].stack if stops else None

    def observe(self, forward: Forward, site: Site, call: AttentionCall, edits: tuple[str, ...]) -> None:
        self._listen(site.layer, call, edits)

    def complete(self, forward: Forward) -> None:
        pass


class KeyScores(Observer):
    """Each key's score in each head, for one forward call."""

    needs_weights = False
    forward: Forward
    tokens: Tokens

    def __init__(self, sites: list[Site]) -> None:
        super().__init__(sites)
        self.by_layer: dict[int, Float[Tensor, "batch head slot"]] = {}
        self.causal = True
        self.facts: dict[str, Any] = {}

    def observe(self, forward: Forward, site: Site, call: AttentionCall, edits: tuple[str, ...]) -> None:
        if call.tokens.past or site.layer in self.by_layer:
            raise UnsupportedModelError(
                "An experiment needs forward= to call the model once, with no filled cache."
            )
        self.forward, self.tokens = forward, call.tokens
        self.by_layer[site.layer] = key_scores(call.attention).cpu()
        self.causal &= call.attention.visibility.after == 0
        self.facts = facts_of(call, edits)

    def complete(self, forward: Forward) -> None:
        pass

    def of(self, chosen: Bool[Tensor, "batch slot"]) -> list[Float[Tensor, "batch head"]]:
        """By layer, the highest score among the chosen tokens."""
        return [(scores * chosen[:, None]).amax(-1) for scores in self.by_layer.values()]


class Trials:
    def __init__(self, host: Host, batcher: Batcher, forward: Runner | None) -> None:
        self.host, self._batcher, self._forward = host, batcher, forward
        self._facts: dict[str, Any] = {}
        self._finished: list[tuple[Tensor, Tensor, Values]] = []
        self._lengths = torch.zeros(0, device="cpu")

    def run(self, batch: Batch, edits: Iterable[Edit] = (), observer: Observer | None = None) -> Any:
        editing = Intervention(self.host, list(edits), quiet=True) if edits else nullcontext()
        with (
            editing,
            nullcontext() if observer is None else Block(self.host, observer),
            suppress(ForwardStopped),
        ):
            return run_batch(self.host, batch, self._forward)
        return None

    def scores(
        self, batch: Batch, edits: Iterable[Edit] = (), to_the_end: bool = False
    ) -> tuple[KeyScores, Any]:
        """Every layer's key scores and, `to_the_end`, the model's output."""
        if len({site.stack for site in self.host.sites}) > 1:
            raise UnsupportedModelError(
                "This experiment follows one token through every layer, but the model has several sets of tokens. "
                "Pass one of its parts, such as model.encoder, or use hw.intervene."
            )
        observer = KeyScores(self.host.sites)
        if not to_the_end and self._forward is None:
            observer.stops_after = self.host.sites[-1].stack
        output = self.run(batch, edits, observer)
        if len(observer.by_layer) < len(self.host.sites):
            raise InputError("forward= must run every layer of the model.")
        if not edits:
            self.note_clean_run(observer.tokens, observer.facts)
        return observer, output

    def note_clean_run(self, tokens: Tokens, facts: dict[str, Any]) -> None:
        self._facts.update(facts)
        self._lengths = tokens.real.sum(-1)

    def over_batches(
        self,
        measure: Callable[[Batch], Values],
        build: Callable[[Values, np.ndarray], xr.Dataset],
        kind: type[R],
        progress: bool,
    ) -> R:
        def work() -> None:
            following = 0
            with inference(self.host):
                for batch in with_progress(self._batcher, progress):
                    values, numbers, size = measure(batch), batch.numbers, len(self._lengths)
                    if numbers is None or len(numbers) != size or numbers[0] < following:
                        numbers = torch.arange(following, following + size, device="cpu")
                    following = int(numbers[-1]) + 1
                    self._finished.append((numbers, self._lengths, values))

        return keeping_finished_work(
            work, lambda interrupted: kind(self._dataset(build, interrupted)) if self._finished else None
        )

    def _dataset(self, build: Callable[[Values, np.ndarray], xr.Dataset], interrupted: bool) -> xr.Dataset:
        numbers, lengths, values = zip(*self._finished, strict=True)
        data = build(
            {key: torch.cat([part[key] for part in values]) for key in values[0]}, torch.cat(numbers).numpy()
        )
        notes = [*self._batcher.notes(), *data.attrs.get("notes", [])]
        for note in notes:
            warn(note)
        return data.assign_attrs(
            model=self.host.name,
            host=self.host.library,
            convention=self.host.convention(),
            **self._batcher.protocol(),
            inputs=sum(map(len, lengths)),
            lengths=describe_lengths(Counter(torch.cat(lengths).tolist())),
            **self._facts,
            skipped=data.attrs.get("skipped", {}),
            notes=notes,
            interrupted=interrupted,
            headwalk=__version__,
        )
