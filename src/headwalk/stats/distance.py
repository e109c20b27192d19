"""How far away each head reads: in tokens, in an image's patches, or in a graph's hops.

Only the attention that has a distance, and goes to the chosen keys, is counted. Each result is a mean or a share of
that, so leaving keys out does not make a head look nearer. A first-token sink is as far away as a key can be, whatever
the head reads. So on text the same pass also gives the distance without that token, which the findings go by.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from headwalk._typing import Positions, checked
from headwalk.engine.distances import (
    Hops,
    Ruler,
    across_image,
    along_edges,
    along_text,
    among_nodes,
)
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall, Tokens
from headwalk.record.facts import Fact, layers_by_value
from headwalk.record.key_sets import KeySet, ZonedKeys, keys_in_tile, keys_on
from headwalk.select import Selection
from headwalk.stats.base import Statistic
from headwalk.stats.head_sums import HeadSums, chance_total
from headwalk.stats.keys import NOT_NEGATIVE, SHARE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums

# Each bin's shortest distance. Every input has them all, so any two add up. A report drops the empty last ones.
_BINS = [0, *(2**power for power in range(25))]
_UNIT = "distance unit"
_OF_THE_MASK = "It depends on the inputs' sizes and the mask, and not on the weights."


class Distance(Statistic):
    """Keys, per head: `mean_distance`, `attention_by_distance`, `counted_attention` and `distance_chance`.

    Text adds `distance_without_first` and `chance_without_first`. The dimension `distance` has bins that double, each
    labelled by its shortest distance: 0, 1, 2, 4 and so on. On an image a distance is a straight line, in patches.
    On a graph it is in hops. A CLS or register token has none, nor has an added node or a pair with no path.

    Args:
        keys: Count only the attention on these, such as `slice(1, None)` to leave out the first token. The results are
            means and shares of what is counted.
    """

    _question = "How far away does each head read?"
    _keys: ClassVar[Keys] = {
        "mean_distance": Key("head", "Σ_ij A^h_ij d_ij / Σ_ij A^h_ij", "Mean distance",
            "How far away a head's attention goes, in tokens, patches or hops.",
            "It grows with the input's size, and a sink makes it large whatever the head reads.", NOT_NEGATIVE),
        "distance_chance": Key("head", "`mean_distance` under uniform attention", "Chance level for the distance",
            "The mean distance that the mask alone gives.", _OF_THE_MASK, NOT_NEGATIVE),
        "attention_by_distance": Key("head, distance", "The share of Σ_ij A^h_ij whose d_ij is in the bin",
            "Attention by distance", "The share of a head's attention in each bin, from its label up to the next.",
            "Each bin is twice as wide as the one before, so even uniform attention rises along them.", SHARE),
        "counted_attention": Key("head", "mean_i Σ_j A^h_ij", "Attention that is counted",
            "How much of a row's attention the distances describe.",
            "Where it is small, the distances say little about what the head does.", UP_TO_ONE),
        "distance_without_first": Key("head", "On text: `mean_distance` over j > 0",
            "Mean distance without the first token", "How far away a head reads, apart from a first-token sink.",
            "A sink at any other token still counts.", NOT_NEGATIVE),
        "chance_without_first": Key("head", "The same under uniform attention", "Chance level without the first token",
            "The distance that the mask alone gives, apart from the first token.", _OF_THE_MASK, NOT_NEGATIVE),
    }  # fmt: skip
    dims = {"attention_by_distance": ("head", "distance")}  # noqa: RUF012

    @checked
    def __init__(
        self, *, keys: Positions | None = None, prefix: str = "", queries: Positions | None = None
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.keys = None if keys is None else Selection.parse_keys(keys, "keys")

    def _coordinates(self) -> dict[str, list[Any]]:
        return {"distance": _BINS}

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        call = at.call
        unit = _unit(call)
        attention = call.attention
        layout = call.key_layout, call.rows, attention.edges, attention.visibility.after, attention.dtype
        name = "distance", self.keys, layout
        ruler, chosen = at.once(name, lambda: (_ruler(at), self._chosen_keys(at)))
        at.note(*(Fact(_UNIT, unit, own.layer) for own in at.each_layer))
        terms, parts = partial(_terms, ruler, chosen), ruler.moments + ruler.bins
        sums = at.sweep.add(HeadSums(attention, terms, parts))
        chance = chance_total(at, name, terms, parts)

        def collect() -> Sums:
            if at.row_scores is not None:
                at.show_tokens(
                    _means(sums.by_row[:, :, : ruler.moments], "mean_distance", "distance_without_first")
                )
            moments, by_bin = at.total(sums.by_row).split([ruler.moments, ruler.bins], 2)
            return {
                "moments": moments,
                "chance": chance()[..., : ruler.moments],
                "bins": pad(by_bin, (0, len(_BINS) - ruler.bins)),
            }

        return collect

    def _chosen_keys(self, at: Measurement) -> KeySet | None:
        return None if self.keys is None else keys_on(at.key_set(self.keys), at.call.v.device)

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        values = {
            **_means(sums["moments"], "mean_distance", "distance_without_first"),
            **_means(sums["chance"], "distance_chance", "chance_without_first"),
            "attention_by_distance": sums["bins"] / sums["bins"].sum(-1, keepdim=True),
            "counted_attention": sums.mean("moments")[..., 1],
        }
        return {key: values[key] for key in Distance._keys if key in values}

    def _protocol_entries(self, facts: Collection[Fact]) -> dict[str, Any]:
        return {"distance_units": layers_by_value(_UNIT, facts)}


def _unit(call: AttentionCall) -> str:
    tokens = call.tokens
    if tokens.whole is not None or tokens.by_type:
        raise NotApplicableError("its graph has several sets of nodes, and hops are counted only within one")
    call.require_one_token_set()
    if tokens.graph is not None or call.attention.edges is not None:
        if tokens.graph is None or tokens.graph.edges is None:
            raise NotApplicableError(
                "the graph's edges are unknown, so it has no hops. Give the model edge_index"
            )
        return "hops"
    if tokens.patches is not None:
        return "patches"
    if tokens.images is not None and tokens.images.is_vision_model:
        raise NotApplicableError(f"the places of its image's patches are unknown: {tokens.why_no_image}")
    return "tokens"


def _ruler(at: Measurement) -> Ruler:
    call, tokens = at.call, at.call.tokens
    if tokens.patches is not None:
        return across_image(call, tokens.patches)
    if tokens.graph is None:
        return along_text(call)
    hops = at.once(("hops", tokens), lambda: _hops(tokens))
    if call.attention.edges is not None:
        return along_edges(hops, call.attention.edges)
    return among_nodes(hops, call.attention.visibility.own, tokens.slots, call.v.device)


def _hops(tokens: Tokens) -> Hops:
    assert tokens.graph is not None and tokens.graph.edges is not None
    return Hops(tokens.graph.edges, tokens.given_nodes)


def _terms(ruler: Ruler, chosen: KeySet | None, tile: Tile) -> Float[Tensor, "b head r part"]:
    pattern = tile.pattern
    if isinstance(chosen, ZonedKeys):
        pattern = pattern * keys_in_tile(chosen, tile.batch, tile.rows, tile.keys, pattern.device)
    elif chosen is not None:
        pattern = pattern * tile.of_keys(chosen)[:, None, None].to(pattern.dtype)
    return ruler.read(tile, pattern)


def _means(moments: Float[Tensor, "batch head moment *rest"], *names: str) -> dict[str, Tensor]:
    """A distance from each pair of moments that there is."""
    return dict(zip(names, (moments[:, :, ::2] / moments[:, :, 1::2]).unbind(2), strict=False))
