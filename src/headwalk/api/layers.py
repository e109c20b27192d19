"""`Layers`: one captured forward call, and what can be read from all of its layers together.

It maps each layer's number to its `Connection`, and holds the few facts that belong to the call as a whole. Choosing,
moving and saving go layer by layer. The direct effects on the logits are worked out in `captures/readouts.py`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Indices, Positions, checked, one_of
from headwalk.captures import Connection
from headwalk.captures.edge_parts import edge_parts
from headwalk.captures.files import WholeCall, read_capture, write_capture
from headwalk.captures.indexing import batch_rows
from headwalk.captures.pictures import with_patch_names
from headwalk.captures.readouts import Readout, refused_as
from headwalk.captures.scores import explained_score
from headwalk.captures.top_tokens import key_writes
from headwalk.errors import InputError, MissingKeyError
from headwalk.files import PathLike
from headwalk.hosts import find_host
from headwalk.record import Tokens, whole_numbers
from headwalk.results.views.explorer import EdgeEffectsResult, Explorer


class Layers(Mapping[int, Connection]):
    """One forward call's connections, by the model's own layer number. `layers[2:5]` selects some."""

    def __init__(self, connections: dict[int, Connection], whole: WholeCall) -> None:
        self._connections = connections
        self._whole = whole

    def __getitem__(self, layer: Any) -> Any:
        if isinstance(layer, slice | list):
            return self.select(layers=layer)
        number = layer.__index__()
        try:
            return self._connections[number + self._whole.count if number < 0 else number]
        except KeyError:
            raise MissingKeyError(f"Layer {number} was not captured; these were: {list(self)}.") from None

    def __iter__(self) -> Iterator[int]:
        return iter(self._connections)

    def __len__(self) -> int:
        return len(self._connections)

    def _cover_one_whole_input(self) -> bool:
        calls = [connection._call for connection in self.values()]
        if any(call.source_tokens or call.tokens.past for call in calls):
            return False
        return all(_are_same_tokens(call.tokens, calls[0].tokens) for call in calls)

    @checked
    def select(
        self, *, layers: Indices | slice | None = None, batch: Indices | slice | None = None
    ) -> "Layers":
        """Some layers, and some rows of the batch in the order given. A slice of layers takes those that it has."""
        if layers is None:
            numbers = list(self)
        elif isinstance(layers, slice):
            numbers = [number for number in range(self._whole.count)[layers] if number in self._connections]
        else:
            numbers = [self[number].layer for number in whole_numbers(layers, "layers")]
        if not numbers:
            raise InputError(f"{layers} holds none of the captured layers, which are {list(self)}.")
        kept = {number: self[number] for number in sorted(numbers)}
        has_gaps = any(min(kept) < number < max(kept) for number in self if number not in kept)
        whole = replace(self._whole, is_unbroken=self._whole.is_unbroken and not has_gaps)
        if batch is None:
            return Layers(kept, whole)
        rows = batch_rows(batch, self[numbers[0]]._call.tokens.size)
        kept = {number: connection.select(batch=rows) for number, connection in kept.items()}
        final = None if whole.final is None else whole.final[rows]
        pictures = [
            p._replace(row=new) for new, old in enumerate(rows) for p in whole.pictures if p.row == old
        ]
        return Layers(kept, replace(whole, final=final, pictures=tuple(pictures)))

    @checked
    def to(self, device: torch.device | str) -> "Layers":
        """The same on another device."""
        moved = {number: connection.to(device) for number, connection in self.items()}
        whole = self._whole
        final = None if whole.final is None else whole.final.to(device)
        pictures = tuple(picture._replace(pixels=picture.pixels.to(device)) for picture in whole.pictures)
        return Layers(moved, replace(whole, final=final, pictures=pictures))

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned safetensors, for `hw.load_capture`. They hold the layers' weights and any images too."""
        layers = {number: (layer.module, layer._plain_call()) for number, layer in self.items()}
        write_capture(path, layers, self[max(self)]._origin, self._whole)

    @checked
    def unembed(
        self,
        vector: Tensor,
        *,
        position: SupportsIndex | None = None,
        batch: SupportsIndex | None = None,
        layer: SupportsIndex | str | None = None,
        top: int | None = None,
    ) -> Any:
        """A vector's direct effect on each logit, through the final norm held at the scale that it had for one token.

        That is the token which a vector from `write` was written to. Any other vector needs `position`, which counts
        real tokens, and `batch` if there are several inputs. With `top`, a table of so many highest tokens. `layer` is
        needed only where a norm or a multiplier follows attention: the layer that wrote the vector, or `"stream"` for
        none.
        """
        if isinstance(layer, str) and layer != "stream":
            raise InputError(
                f"layer is the number of the layer that wrote the vector, or 'stream'; not {layer!r}."
            )
        row = None if batch is None else batch_rows(batch, self[max(self)]._call.tokens.size)[0]
        with refused_as("unembed"):
            readout = Readout(self, self._whole.final)
            writer = layer if isinstance(layer, str | None) else self[layer].layer
            logits = readout.logits(vector, position, row, writer)
        return logits if top is None else readout.top_tokens(logits, top)

    @checked
    def logit_attribution(
        self, right: Any, wrong: Any = None, *, position: Positions = -1, by_key: bool = False
    ) -> xr.DataArray:
        """Each head's direct effect on the logit of `right`, less that of `wrong`, by `input`, `layer` and `head`.

        Answers are as for `logit_diff`. `position` picks one real token in each input. `by_key` adds a dimension `key`
        of positions, which is NaN past an input's end.
        """
        with refused_as("logit_attribution"):
            return Readout(self, self._whole.final).attribution(right, wrong, position, by_key)

    @checked
    def explain_score(
        self,
        layer: SupportsIndex,
        head: SupportsIndex,
        query: SupportsIndex,
        key: SupportsIndex,
        *,
        batch: SupportsIndex = 0,
        features: Any = None,
        against: SupportsIndex | str | None = None,
    ) -> xr.DataArray:
        """One score before any soft cap, split among pairs of senders, by `query_part` and `key_part`.

        Every norm is held at its real scale. `query` and `key` are the batch's own indices. `features` is a sparse
        autoencoder on the stream, whose active features and error are then the parts. A softmax ignores what all keys
        share, so to see why this key won, subtract the parts of another: `against` is its index, or `"mean"` for the
        mean of those that the query sees.
        """
        with refused_as("explain_score"):
            return explained_score(self, self[layer].layer, head, query, key, batch, features, against)

    @checked
    def rollout(self, *, on: str = "attention", residual: float = 0.5) -> Float[Tensor, "batch query key"]:
        """How much of each token's state after the last captured layer traces back to each before the first.

        After Abnar and Zuidema (2020). Each layer's walk, or with `on="contributions"` its contributions, is
        normalised by row and mixed with `residual` of the identity. It ignores the MLPs, so it is a heuristic.
        """
        one_of(on, "on", "attention", "contributions")
        if not 0 <= residual <= 1:
            raise InputError(f"residual is a share between 0 and 1, not {residual}.")
        if not (self._whole.is_unbroken and self._cover_one_whole_input()):
            raise InputError(
                "A rollout needs consecutive self-attention layers, on a whole input. Choose layers=."
            )
        first = self[min(self)]._call
        kept = torch.diag_embed(first.tokens.real.to(first.attention.device, first.attention.dtype))
        rolled = kept
        for connection in self.values():
            step = (connection.walk() if on == "attention" else connection.contributions()).to(kept)
            total = step.sum(-1, keepdim=True)
            rolled = (residual * kept + (1 - residual) * torch.where(total > 0, step / total, kept)) @ rolled
        return rolled

    @checked
    def explore(
        self,
        *,
        batch: SupportsIndex = 0,
        tokens: Iterable[str] | None = None,
        title: str = "headwalk explorer",
        effects: EdgeEffectsResult | None = None,
        writes: bool | None = None,
        parts: bool | None = None,
    ) -> Explorer:
        """An interactive view of one input of up to 2,048 tokens. `tokens` replaces the tokenizer's labels.

        `effects` is an `edge_effects` result that includes this input, whose edges are then drawn. `writes` says
        whether to work out the tokens that each edge raises, and `parts` the senders that raise and lower its score;
        by default it does both, unless that would take minutes.
        """
        connections = list(self.values())
        if not self._cover_one_whole_input():
            raise InputError(
                "The explorer needs self-attention layers over one whole input. Choose them with layers=."
            )
        row, labels = connections[0]._one_input(batch, tokens)
        pictures = tuple(
            picture for picture in self._whole.pictures if picture.row == row and min(self) in picture.layers
        )
        return Explorer(
            connections,
            row,
            with_patch_names(labels, pictures) if tokens is None else labels,
            title,
            edits=self._whole.edits,
            pictures=pictures,
            effects=effects,
            writes=key_writes(self, self._whole.final, row, writes),
            parts=edge_parts(self, row, parts),
        )

    def __repr__(self) -> str:
        return f"Layers({list(self)})"


def _are_same_tokens(one: Tokens, other: Tokens) -> bool:
    if one.ids is None or other.ids is None:
        return one.ids is other.ids and torch.equal(one.real, other.real)
    return torch.equal(one.ids, other.ids) and torch.equal(one.real, other.real)


@checked
def load_capture(path: PathLike, model: Any = None) -> Any:
    """Open what a run's or a `Connection`'s `save` wrote, on the CPU, as `Layers` or a `Connection`.

    Args:
        model: The model that it was captured from. Only logits, tokens' names, `explain_score` and a rotary
            layer's `qk` need it.
    """
    layers, origin, whole = read_capture(path)
    if model is not None and origin is not None:
        host = find_host(model)
        origin.require_same_model(host, str(path))
        origin = replace(origin, host=host)
    connections = {
        layer: Connection(call, layer, module, _origin=origin) for layer, (module, call) in layers.items()
    }
    if whole is None:
        return next(iter(connections.values()))
    return Layers(connections, whole)
