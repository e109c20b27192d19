"""One forward call's part in following a cache.

As the call begins, its `CallCache` finds where it starts (`continuing.py`). Each layer then shows it its keys, and is
told which tokens they are (`caches.py`). As the call ends, it leaves what a later call needs to go on from there.

A hand-written model's cache is no argument that a host could know. It shows only when a layer has more keys than
queries, so there the start is found at the first layer.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.errors import UnsupportedModelError
from headwalk.record import AttentionCall, Tokens
from headwalk.record.autograd import transforms
from headwalk.record.tokens import all_real
from headwalk.tap.caches import LayerKeys
from headwalk.tap.continuing import Histories, Start, fresh
from headwalk.tap.decoding import Generation
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.marks import Cached
from headwalk.tap.verdicts import Verdict

_STATE_BEFORE_CACHE = (
    "An edit of a token's state ran before any layer had shown which tokens the model's own cache holds, and took this "
    "call for other positions than it has. Also open a block on an earlier layer, such as hw.watch(model, layers=[0]), "
    "and edit states only from the next layer on."
)


class CallCache:
    def __init__(
        self,
        inputs: ForwardInputs,
        histories: Histories,
        generation: Generation | None,
        opens_generation: bool,
    ) -> None:
        self._inputs = inputs
        self._histories = histories
        self._generation = generation
        self._opens_generation = opens_generation
        self._object = inputs.cache
        # Whether the model keeps this call's keys, or may.
        self.exists = inputs.cache is not None
        # How many keys came before the call's own.
        self.past = inputs.past
        # Whether a mask has been read with every cached key taken for real.
        self.has_unplaced_masks = False
        self._is_start_known = not inputs.may_hide_cache
        self._tokens: Tokens | None = None
        # Whether any change to the cache would have shown before this call began.
        self._shows_changes = False
        self.start = fresh()
        if inputs.past:
            cached = self._read()
            self.start = self._start_on(cached, inputs.new) or histories.unseen_start(inputs, cached)

    def _read(self) -> Mapping[int, Cached]:
        return {} if self._object is None else self._inputs.read_cache(self._object)

    def _start_on(self, cached: Mapping[int, Cached], new: int | None) -> Start | None:
        is_step = new == 1 and not self._opens_generation
        inputs = self._inputs if self.past == self._inputs.past else replace(self._inputs, past=self.past)
        start = self._histories.start_of(inputs, cached, is_step, self._generation)
        self._shows_changes = start is not None and start.contents.shows_changes
        return start

    def saw(self, cache: Any) -> None:
        """A model makes its own cache when given none; only its layers' arguments show it."""
        if cache is not None and not self.exists:
            self.exists = True
            self._object = cache

    def finds_hidden(self, layer: int, cached: Cached, new: int) -> bool:
        """For a hand-written model: whether a layer's keys are the call's own, after any of an earlier call's."""
        earlier = cached.v.shape[2] - new
        if not self._is_start_known:
            guessed, self.past = self.past, earlier
            start = self._start_on({layer: cached.only(slice(earlier))}, new) if earlier else fresh()
            if start is None:
                self.past = guessed
                return False
            self._is_start_known = True
            if self._tokens is None:
                self.start = start
            elif self._tokens.past != (0 if start.tokens is None else start.tokens.slots):
                raise UnsupportedModelError(_STATE_BEFORE_CACHE)
        return not earlier or (self.start.tokens is not None and layer in self.start.contents.layers)

    def guess_start(self, batch: int, new: int) -> None:
        """An edit of a state needs the tokens before any layer has shown such a cache. That layer checks the guess."""
        if self._is_start_known or new != 1 or not self._inputs.names_a_cache:
            return
        for history in self._histories.latest(self._generation)[:1]:
            if history.tokens is not None and history.tokens.size == batch and history.tokens.slots > 1:
                self.start = Start(history, history.contents, history.tokens, opens_inputs=False)
                self.past = history.tokens.slots

    def extend(self, tokens: Tokens) -> None:
        """A layer is about to run on these."""
        history, contents = self.start.history, self.start.contents
        if not tokens.past and not self._inputs.may_hide_cache:
            self._histories.forget_latest()
        if self._generation is not None:
            self._generation.histories[history] = None
        self._tokens = history.tokens = tokens
        history.contents = contents
        contents.extend(tokens)

    def _slides(self, tokens: Tokens, keys: int, layer: int | None = None) -> bool:
        """Whether a sliding window accounts for the keys that a layer lacks."""
        window = self._inputs.cache_window
        return (
            window is not None
            and keys >= min(tokens.slots, window)
            and layer not in self._inputs.whole_layers
        )

    def key_real(self, tokens: Tokens, keys: int) -> Bool[Tensor, "batch key"]:
        """For reading a layer's mask. Cached keys that have yet to be placed all count as real."""
        is_whole = keys == tokens.slots or self._slides(tokens, keys)
        if not tokens.past or (is_whole and self.start.contents.is_in_order):
            return tokens.real[:, tokens.slots - keys :]
        self.has_unplaced_masks = True
        return torch.cat([all_real(tokens.size, keys - tokens.new), tokens.real[:, tokens.past :]], 1)

    def follow(self, layer: int, cached: Cached, tokens: Tokens) -> LayerKeys | None:
        """Which tokens a layer's keys are. None where there is no cache to follow."""
        if not (self.exists or tokens.past) or tokens.graph is not None or transforms():
            return None
        slides = self._slides(tokens, cached.v.shape[2], layer)
        return self.start.contents.follow(layer, cached, tokens, slides, self._read)

    def verdicts(self, layer: int, call: AttentionCall, is_measured: bool = True) -> list[Verdict]:
        if (
            not call.tokens.past
            or call.source_tokens is not None
            or (self._shows_changes and not is_measured)
        ):
            return []
        return self.start.contents.verdicts(layer, call, is_measured)

    def leave(self) -> None:
        """The call has run to its end, and a later one may go on from it."""
        if self.exists and self._tokens is not None:
            self.start.contents.note_tensors(self._read())
            self._histories.hold(self.start.history, self._object, self._generation)
        self._object = None
