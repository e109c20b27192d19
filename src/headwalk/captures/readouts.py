"""Direct effects on the logits, for one captured call.

What a layer adds to the residual stream reaches the logits through the final norm and the unembedding. With each norm
held at the scale that it had in this call, that way is linear. So it can carry one vector forwards to the logits, or
one direction in the logits backwards to every head. `direct_path.py` finds the way, once for each capture.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, SupportsIndex
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.captures import Connection
from headwalk.captures.direct_path import DirectPath, Entry, direct_path
from headwalk.captures.origin import Origin, unchanged_host
from headwalk.captures.writes import position_of, row_of, row_parts, row_results
from headwalk.data.answers import Answers
from headwalk.errors import InputError, NotApplicableError, warn
from headwalk.record import Tokens
from headwalk.record.inputs import RunInputs
from headwalk.record.token_text import decoded
from headwalk.select.selection import Selection
from headwalk.transport.precision import at_least_fp32, no_autocast

_LOGITS_AT_ONCE = 2**13
_PATHS: WeakKeyDictionary[Origin, DirectPath] = WeakKeyDictionary()


@contextmanager
def _reworded(before: str, after: str = "") -> Iterator[None]:
    try:
        yield
    except NotApplicableError as reason:
        raise NotApplicableError(f"{before}{reason}{after}") from None


def refused_as(name: str) -> AbstractContextManager[None]:
    return _reworded(f"{name} does not apply: ", ".")


class Readout:
    """A call's layers and its final stream, with the model's way from one to the other."""

    def __init__(
        self,
        layers: Mapping[int, Connection],
        final: Float[Tensor, "batch query d"] | None,
        warns: bool = True,
    ) -> None:
        last = list(layers.values())[-1]
        origin = last._origin
        host = unchanged_host(origin, "unembedding", "logits")
        assert origin is not None
        if origin not in _PATHS:
            _PATHS[origin] = direct_path(host)
        if final is None:
            raise NotApplicableError("this call stopped before the model's final norm")
        self._layers = layers
        self._final = final
        self._origin = origin
        self._tokens = last._call.tokens
        self.path = _PATHS[origin]
        if self.path.soft_cap is not None and warns:
            warn(
                f"This model soft-caps its logits at {self.path.soft_cap:g}. Direct effects are on the logits before "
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
        entry = self.path.entries.get(layer, f"layer {layer} does not run on token ids alone")
        if isinstance(entry, str):
            raise NotApplicableError(entry)
        return entry

    def _output(self, layer: int) -> Float[Tensor, "batch query d"]:
        output = self._layers[layer]._call.output if layer in self._layers else None
        if output is None:
            raise InputError(
                f"The norm after layer {layer} needs that layer's output. Capture it, in eval mode."
            )
        return output

    def normed(self, vectors: Tensor, layer: int | None, row: int, query: int | slice) -> Tensor:
        """What the unembedding gets of vectors that `layer` wrote. With no layer, they are in the stream already."""
        if layer is not None:
            norm, factor = self._entry(layer)
            if norm is not None:
                vectors = norm.held(vectors, self._output(layer)[row, query])
            vectors = factor * vectors
        return self.path.factor * self.path.final_norm.held(vectors, self._final[row, query])

    def logits(
        self, vector: Tensor, position: SupportsIndex | None, row: int | None, layer: int | str | None
    ) -> Tensor:
        """Without a position or a row, they are those at which the vector was written."""
        path = self.path
        if vector.shape[-1:] != path.W_U.shape[:1] or not vector.is_floating_point():
            raise InputError(
                f"vector must end in {len(path.W_U)} floats, not {vector.dtype} {list(vector.shape)}."
            )
        if layer is None and any(entry != Entry(None, 1.0) for entry in path.entries.values()):
            raise InputError(
                "This model passes an attention layer's output through a norm or a multiplier before adding it to the "
                "stream. Pass layer=, the one that wrote the vector, or layer='stream' if it is in the stream already."
            )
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
        W_U = self.path.W_U
        parsed = Answers.parse(answers, name)
        parsed.require_count(self._tokens.size)
        ids = parsed.as_ids(lambda: self._origin.tokenizer).of_inputs(range(self._tokens.size), W_U.shape[1])
        return at_least_fp32(W_U[:, ids.to(W_U.device)].T)

    @torch.no_grad()
    def attribution(self, right: Any, wrong: Any, position: Any, by_key: bool) -> xr.DataArray:
        size = self._tokens.size
        tokens = self._tokens.on_their_own(RunInputs(lambda: self._origin.tokenizer, size))
        queries = self._queries(position, tokens)
        at = torch.arange(size, device="cpu"), queries
        direction = self._columns(right, "right")
        if wrong is not None:
            direction = direction - self._columns(wrong, "wrong")
        in_stream = self.path.factor * self.path.final_norm.held_back(direction, self._final[at])

        heads = max(layer.n_heads for layer in self._layers.values())
        labels: dict[str, Any] = {"input": range(size), "layer": list(self._layers), "head": range(heads)}
        lengths = tokens.real.sum(-1).tolist()
        if by_key:
            labels["key"] = range(max(lengths))
        values = np.full([len(along) for along in labels.values()], np.nan)
        for index, (number, layer) in enumerate(self._layers.items()):
            call = layer._call
            norm, factor = self._entry(number)
            in_output = factor * (
                in_stream if norm is None else norm.held_back(in_stream, self._output(number)[at])
            )
            for row, query in enumerate(queries.tolist()):
                with no_autocast(call.v.device), _reworded(f"in layer {number}, "):
                    z, W_O = row_results(call, row, query)
                    in_z = W_O @ in_output[row].to(W_O)
                    found = values[row, index, : len(z)]
                    if by_key:
                        parts = (row_parts(call, row, query) @ in_z[..., None])[..., 0].cpu().numpy()
                        positions = call.key_positions[row].numpy()
                        found[:, : lengths[row]] = 0
                        found[:, positions[positions >= 0]] = parts[:, positions >= 0]
                    else:
                        found[:] = (z * in_z).sum(-1).cpu().numpy()
        return xr.DataArray(values, labels, list(labels), "logit_attribution")
