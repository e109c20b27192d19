"""Direct effects on the logits, for one captured call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, SupportsIndex

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.captures import Connection
from headwalk.captures.direct_path import DirectPath, Entry, direct_path
from headwalk.captures.write_origin import position_of, row_of
from headwalk.captures.writes import row_parts, row_results
from headwalk.data.answers import Answers
from headwalk.errors import InputError, NotApplicableError, warn
from headwalk.record import Tokens
from headwalk.record.run_inputs import Roster
from headwalk.record.token_text import decoded
from headwalk.select.selection import Selection
from headwalk.transport.precision import at_least_fp32, no_autocast

_LOGITS_AT_ONCE = 2**13


@contextmanager
def refused_as(name: str) -> Iterator[None]:
    try:
        yield
    except NotApplicableError as reason:
        raise NotApplicableError(f"{name} does not apply: {reason}.") from None


class Readout:
    """A call's layers and its final stream, with the model's way from one to the other."""

    def __init__(
        self,
        layers: Mapping[int, Connection],
        final: Float[Tensor, "batch query d"] | None,
        warns: bool = True,
    ) -> None:
        last = list(layers.values())[-1]
        if (origin := last._origin) is None or (host := origin.host) is None:
            raise InputError(
                "A loaded capture has no unembedding. Pass the model: hw.load_capture(path, model)."
            )
        if not origin.has_weights_of(host):
            raise InputError(
                "The model's weights have changed since this capture, so its logits have too. Capture again."
            )
        if DirectPath not in origin.memo:
            origin.memo[DirectPath] = direct_path(host)
        if final is None:
            raise NotApplicableError("this call stopped before the model's final norm")
        self._layers, self._final, self._origin, self._tokens = layers, final, origin, last._call.tokens
        self._path: DirectPath = origin.memo[DirectPath]
        self.unembedding, self.is_soft_capped = self._path.W_U, self._path.soft_cap is not None
        if self.is_soft_capped and warns:
            warn(
                f"This model soft-caps its logits at {self._path.soft_cap:g}. Direct effects are on the logits before "
                "the cap, so they overstate the change in a large one."
            )

    def _queries(self, position: Any, tokens: Tokens) -> Int[Tensor, "batch"]:
        if isinstance(position, int) and position < 0:
            # From the end of this call, which in a decoding step is not the end of the prompt.
            chosen = tokens.real & (tokens.positions == tokens.real.sum(-1, keepdim=True) + position)
        else:
            chosen = Selection.parse(position, "position").choose(tokens).slots
        chosen = chosen[:, tokens.past :]
        for number, count in zip(tokens.input_numbers, chosen.sum(-1).tolist(), strict=True):
            if count != 1:
                raise InputError(
                    f"position must pick one token of this call in each input, but it picks {count} in input {number}. "
                    "It counts real tokens; hw.each gives every input its own."
                )
        return chosen.byte().argmax(-1)

    def _entry(self, layer: int) -> Entry:
        if isinstance(entry := self._path.entries[layer], str):
            raise NotApplicableError(entry)
        return entry

    def _output(self, layer: int) -> Float[Tensor, "batch query d"]:
        if layer not in self._layers or (output := self._layers[layer]._call.output) is None:
            raise InputError(
                f"The norm after layer {layer} needs that layer's output. Capture it, in eval mode."
            )
        return output

    def _require_plain_entries(self) -> None:
        entries = [entry for entry in self._path.entries.values() if not isinstance(entry, str)]
        if len(entries) < len(self._path.entries) or any(entry != (None, 1.0) for entry in entries):
            raise InputError(
                "This model passes an attention layer's output through a norm or a multiplier before adding it to the "
                "stream. Pass layer=, the one that wrote the vector, or layer='stream' if it is in the stream already."
            )

    def normed(self, vectors: Tensor, layer: int | None, row: int, query: int | slice) -> Tensor:
        """What the unembedding gets of vectors that `layer` wrote. With no layer, they are in the stream already."""
        if layer is not None:
            norm, factor = self._entry(layer)
            vectors = factor * (
                vectors if norm is None else norm.held(vectors, self._output(layer)[row, query])
            )
        return self._path.factor * self._path.final_norm.held(vectors, self._final[row, query])

    def logits(
        self, vector: Tensor, position: SupportsIndex | None, row: int | None, layer: int | str | None
    ) -> Tensor:
        """Without a position or a row, they are those at which the vector was written."""
        path = self._path
        if vector.shape[-1:] != path.W_U.shape[:1] or not vector.is_floating_point():
            raise InputError(
                f"vector must end in {len(path.W_U)} floats, not {vector.dtype} {list(vector.shape)}."
            )
        if layer is None:
            self._require_plain_entries()
        row = row_of(vector, self._tokens) if row is None else row
        position = position_of(vector, self._tokens, row) if position is None else position.__index__()
        query = int(self._queries(position, self._tokens.rows[row])[0])
        vector = at_least_fp32(vector).to(path.W_U.device)
        with no_autocast(vector.device):
            normed = self.normed(vector, None if isinstance(layer, str) else layer, row, query)
            return torch.cat([normed @ part.to(normed) for part in path.W_U.split(_LOGITS_AT_ONCE, 1)], -1)

    def top_tokens(self, logits: Tensor, count: int) -> pd.DataFrame:
        if logits.ndim != 1 or count < 1:
            raise InputError("top= names the tokens of one vector, and is at least 1.")
        values, ids = (part.tolist() for part in logits.detach().topk(min(count, len(logits))))
        tokenizer = self._origin.tokenizer
        names = [str(token) if tokenizer is None else decoded(tokenizer, [token]) for token in ids]
        return pd.DataFrame({"token": names, "id": ids, "logit": values})

    def _columns(self, answers: Any, name: str) -> Float[Tensor, "batch d"]:
        parsed, W_U = Answers.parse(answers, name), self._path.W_U
        parsed.require_count(self._tokens.size)
        ids = parsed.as_ids(lambda: self._origin.tokenizer).of_inputs(range(self._tokens.size), W_U.shape[1])
        return at_least_fp32(W_U[:, ids.to(W_U.device)].T)

    @torch.no_grad()
    def attribution(self, right: Any, wrong: Any, position: Any, by_key: bool) -> xr.DataArray:
        path, size = self._path, self._tokens.size
        roster = Roster(lambda: self._origin.tokenizer, size)
        tokens = self._tokens.on_their_own(roster)
        at = torch.arange(size, device="cpu"), self._queries(position, tokens)
        direction = self._columns(right, "right") - (0 if wrong is None else self._columns(wrong, "wrong"))
        direction = path.factor * path.final_norm.held_back(direction, self._final[at])
        heads, keys = max(layer.n_heads for layer in self._layers.values()), int(tokens.real.sum(-1).max())
        shape = (size, len(self._layers), heads, keys) if by_key else (size, len(self._layers), heads)
        values = np.full(shape, np.nan)
        for index, (number, layer) in enumerate(self._layers.items()):
            (norm, factor), call = self._entry(number), layer._call
            own = factor * (
                direction if norm is None else norm.held_back(direction, self._output(number)[at])
            )
            for row, query in enumerate(at[1].tolist()):
                with no_autocast(call.v.device), _in_layer(number):
                    z, W_O = row_results(call, row, query)
                    read, found = W_O @ own[row].to(W_O), values[row, index, : len(z)]
                    if by_key:
                        parts = (row_parts(call, row, query) @ read[..., None])[..., 0].cpu().numpy()
                        positions = call.key_positions[row].numpy()
                        found[:, : int(tokens.real[row].sum())] = 0
                        found[:, positions[positions >= 0]] = parts[:, positions >= 0]
                    else:
                        found[:] = (z * read).sum(-1).cpu().numpy()
        labels: dict[str, Any] = {"input": range(size), "layer": list(self._layers), "head": range(heads)}
        labels |= {"key": range(keys)} if by_key else {}
        return xr.DataArray(values, labels, list(labels), "logit_attribution")


@contextmanager
def _in_layer(layer: int) -> Iterator[None]:
    try:
        yield
    except NotApplicableError as reason:
        raise NotApplicableError(f"in layer {layer}, {reason}") from None
