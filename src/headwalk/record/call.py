"""One attention call, as every host reports it.

`AttentionCall` is the whole record: the recipe for the pattern, the values that it mixes, the states that went in and
came out, and the weights between them. Statistics, edits and captures read nothing else of the model. Each tensor's
annotation names its axes, and `axes.py` cuts, joins and saves the record by those names.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.nn.functional import pad

from headwalk.errors import NotApplicableError
from headwalk.record.attention import Attention
from headwalk.record.axes import Unsaved
from headwalk.record.tables import TokenIndex, upload
from headwalk.record.tokens import Tokens
from headwalk.transport.frames import Frame
from headwalk.transport.ov import Factors, OVWeights

# Some heads' rows, on the CPU, and the values that they read.
RowValues = tuple[Bool[Tensor, "batch row_head query"], Float[Tensor, "batch row_group key d_head"]]


@dataclass(frozen=True, eq=False)
class Routes:
    """Learned cross-head routes, in parts that are linear in the number of tokens.

    Omega_ij = tanh(products_ij @ by_product + by_query_i + by_key_j), with its diagonal zeroed.
    """

    by_product: Float[Tensor, "head pair"]
    by_query: Float[Tensor, "batch query pair"]
    by_key: Float[Tensor, "batch key pair"]
    strength: float


@dataclass(frozen=True, eq=False)
class EdgeRoutes:
    """Omega on a sparse layer, with its diagonal zeroed."""

    omega: Float[Tensor, "edge receiver source"]
    strength: float


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """The record of one sublayer in one forward call: its attention, values, states and weights.

    A `Draft` makes it, each edit returns a changed copy, and the observers read the last.
    The keys are slots of `tokens`, in order: all of them, unless the cache has dropped some.
    """

    attention: Attention
    tokens: Tokens
    v: Float[Tensor, "batch group key d_head"]
    # What W_V read: for the new tokens or, in cross-attention, for the keys.
    x: Float[Tensor, "batch pos d_in"] | None = None
    # Where it is not x, as under latent attention: the state of the model's width that the values were made from.
    state: Float[Tensor, "batch pos d_model"] | None = None
    # v = value_scale * (x W_V + b_V), for the newest keys: x's tokens and, in a capture, those cached before them.
    # It keeps the model's own groups when an edit gives each head its own v.
    value_scale: Float[Tensor, "batch scaled_key scale_group"] | None = None
    # output = (gate * z) W_O + b_O. Its last size is 1 where it is one number for each head.
    gate: Float[Tensor, "batch query head #d_head"] | None = None
    residual: Float[Tensor, "batch query d_model"] | None = None
    # Whether an edit changed it, so that it is no longer the sum of what the earlier layers wrote.
    residual_is_edited: bool = False
    # What joins the sublayer to the residual stream, or why that is unknown; and what its pre-norm read.
    frame: Frame | str = Frame()  # noqa: RUF009
    stream: Float[Tensor, "batch new d_model"] | None = None
    # The output projection's own result; None where dropout has made it differ from the pattern's.
    output: Float[Tensor, "batch query d_out"] | None = None
    # The heads' own results, kept only for observers that want them, and never under dropout.
    z: Float[Tensor, "batch query head d_head"] | None = None
    # Until z is known: rows that read other values than `v`. A later entry overrules an earlier one.
    row_values: Unsaved[tuple[RowValues, ...]] = ()
    weights: OVWeights | None = None
    # Why output = sum of A x W_V W_O does not hold, where it does not.
    no_transport: str | None = None
    # The attention dropout in force. The record describes attention before it.
    dropout: float = 0.0
    routes: Routes | EdgeRoutes | None = None
    # Reads W_Q W_K^T, or raises `NotApplicableError`.
    read_qk: Callable[[], Factors] | None = None
    # The state that the attention module was given.
    query_state: Unsaved[Float[Tensor, "batch query d_model"] | None] = None
    # In cross-attention, the tokens that the keys come from.
    source_tokens: Tokens | None = None
    # On a sparse layer: what each edge adds to its sender's v, and a way to get its routing descriptor.
    edge_values: Float[Tensor, "edge head d_head"] | None = None
    describe_edges: Callable[[], Tensor] | None = None
    # False where the scores are only the log of the host's pattern, and so are off by a constant in each row.
    has_true_scores: bool = True
    # Set where `attention` and `output` hold only some of the new tokens' rows.
    rows: TokenIndex | None = None
    # Where tokens were evicted: the slots of the oldest keys, on the CPU. The other keys are the newest slots.
    held_slots: Int[Tensor, "held"] | None = None
    # Why it is unknown which tokens the cached keys are, where it is.
    unknown_keys: str | None = None
    # In a stack of layers (`stacks.py`), these take the place of `weights` and `frame`.
    layer_weights: Unsaved[tuple[OVWeights, ...]] = ()
    layer_frames: Unsaved[tuple[Frame | str, ...]] = ()

    def of_queries(self, table: Tensor) -> Tensor:
        """The rows of `attention`, from a `[batch, new token, ...]` table."""
        return table if self.rows is None else self.rows.of(table)

    @property
    def key_tokens(self) -> Tokens:
        return self.source_tokens or self.tokens

    @property
    def key_range(self) -> range:
        """Numbers for the keys, which later decoding steps go on with. They are their slots, but for `held_slots`."""
        return range(self.key_tokens.slots - self.v.shape[2], self.key_tokens.slots)

    @property
    def key_layout(self) -> Hashable:
        """Equal for the layers of a forward call whose keys are the same slots."""
        return self.key_tokens, self.v.shape[2], self.held_slots, self.unknown_keys

    @property
    def key_slots(self) -> Int[Tensor, "key"]:
        if self.unknown_keys is not None:
            raise NotApplicableError(self.unknown_keys)
        slots = torch.arange(self.key_range.start, self.key_range.stop, device="cpu")
        if self.held_slots is not None:
            slots[: len(self.held_slots)] = self.held_slots
        return slots

    @property
    def has_newest_keys(self) -> bool:
        """Whether the keys are known to be the last slots, with no gap."""
        return self.held_slots is None and self.unknown_keys is None

    def of_keys(self, table: Tensor) -> Tensor:
        """The keys' entries in a `[batch, slot, ...]` table."""
        if self.has_newest_keys:
            return table[:, self.key_range.start :]
        return table[:, upload(self.key_slots, table.device)]

    def by_slot(self, per_key: Shaped[Tensor, "*lead key"]) -> Shaped[Tensor, "*lead slot"]:
        """With zeros for the slots that the cache has dropped."""
        if self.has_newest_keys:
            return pad(per_key, (self.key_range.start, 0)) if self.key_range.start else per_key
        whole = per_key.new_zeros(*per_key.shape[:-1], self.key_tokens.slots)
        return whole.index_copy(-1, upload(self.key_slots, per_key.device), per_key)

    @property
    def query_positions(self) -> Int[Tensor, "batch query"]:
        return self.of_queries(self.tokens.positions[:, self.tokens.past :])

    @property
    def key_positions(self) -> Int[Tensor, "batch key"]:
        return self.of_keys(self.key_tokens.positions)

    @property
    def has_vector_gate(self) -> bool:
        """If so, each query has OV maps of its own, and the closed forms do not hold."""
        return self.gate is not None and self.gate.shape[3] > 1

    @property
    def compared_state(self) -> Tensor | None:
        """What the energies compare the messages with."""
        return self.x if self.state is None else self.state

    def require_one_token_set(self) -> None:
        if self.source_tokens is not None:
            raise NotApplicableError("it is cross-attention, whose queries and keys are different tokens")

    def transport_weights(self, with_routes: bool = False) -> OVWeights:
        """The weights, for what rests on the transport identity. The caller applies `gate` and `value_scale`."""
        if self.no_transport is not None or self.weights is None:
            raise NotApplicableError(self.no_transport or "its value and output weights were not read")
        if self.routes is not None and not with_routes:
            raise NotApplicableError(
                "learned routing gives every edge its own OV maps, so only Connection.transport and "
                "Connection.output can describe them"
            )
        return self.weights

    def each_weights(self) -> tuple[OVWeights, ...]:
        """`transport_weights` for each layer, whether this is one or a stack. They all have the same sizes."""
        return self.layer_weights or (self.transport_weights(),)

    def unscaled_weights(self) -> OVWeights:
        """The same, for a caller that applies neither."""
        weights = self.transport_weights()
        if self.gate is not None or self.value_scale is not None:
            raise NotApplicableError(
                "a gate or a norm scales its heads differently at each token, so they have no fixed OV maps; "
                "Connection.transport gives each edge's own"
            )
        return weights

    def fixed_weights(self) -> OVWeights:
        """The weights, where each head's OV map is the same on every edge but for a number."""
        return self.unscaled_weights() if self.has_vector_gate else self.transport_weights()

    def without_transport(self, reason: str) -> "AttentionCall":
        return replace(self, no_transport=self.no_transport or reason)
