"""A host's hooks fill in a `Draft` while a layer runs. Every host goes through the same steps.

The draft opens the record, applies the edits to it at each point, and collects the evidence of what the model
computed. Once the output is known, it goes to the queue. It checks nothing itself, but for what an edit is about to
replace.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.attending import recomputed_z, with_row_values
from headwalk.engine.rewrites import edited_samples, require_repeatable
from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.record import Attention, AttentionCall, Tokens
from headwalk.record.autograd import in_backward, outside_checkpoints, relaid, require_no_transform
from headwalk.record.stacks import share_of_budget
from headwalk.tap.attaching import opened
from headwalk.tap.checks import finite_z_verdict
from headwalk.tap.entry import Entry, Evidence, ZCheck, copies, surroundings_key
from headwalk.tap.held_keys import KeyOrder, visibility_over, with_scores_in_order
from headwalk.tap.marks import Cached
from headwalk.tap.verdicts import Verdict, raising
from headwalk.tap.verifying import as_the_host_ran, values_verdict, z_verdict
from headwalk.transport.ov import OVWeights

if TYPE_CHECKING:
    from headwalk.tap.queue import Queue

S = TypeVar("S", bound=Tensor | None)

State = Float[Tensor, "batch query d"]
HeadOutputs = Float[Tensor, "batch query head d_head"]
# Changes a record so that it describes what an edit did to z.
Amend = Callable[[AttentionCall], AttentionCall]
# Points that only built-in edits have: "q" and "k" come before "scores", "attended" just before "z", and "output"
# after W_O.
_NEED_Q_AND_K = ("q", "k", "attended")
# Edits at these points replace what the checks need, and may change the record's weights.
AFTER_THE_PATTERN = ("values", "attended", "z")


class ValueOrigin(NamedTuple):
    """Where a call's values came from. The last two are as in the record."""

    x: Float[Tensor, "batch pos d_in"]
    # It may raise `NotApplicableError`.
    read_weights: Callable[[], OVWeights]
    value_scale: Float[Tensor, "batch pos group"] | None = None
    state: Float[Tensor, "batch pos d_model"] | None = None


class LayerEdit(NamedTuple):
    """One edit at one layer of one forward call. An `Editor` makes it, and a `Draft` calls it at `points`."""

    points: Collection[str]
    needs_weights: bool
    state: Callable[[str, State, Tokens], State]
    record: Callable[[str, AttentionCall], AttentionCall]
    z: Callable[[HeadOutputs, AttentionCall], tuple[HeadOutputs, Amend]]


@dataclass(eq=False)
class Draft(Entry):
    """The entry of one sublayer in one forward call, while it is being written.

    The `Tap` makes one as the layer's block is entered. The host's hooks then call, in order: `edit_state` for the
    residual and for x, `start` with the attention, `edit` for scores, pattern and values, `verify` and `attended`
    with z, and `edit_output` and `finish` with the output. A host's subclass has fields for what its hooks tell each
    other.
    """

    edits: list[LayerEdit] = field(default_factory=list)
    residual_is_edited: bool = False
    # None where no observer wants this layer.
    queue: "Queue | None" = field(default=None, init=False)
    # Whether it is of a decoding step that will be checked and measured with others.
    is_step: bool = False
    is_optional: bool = False
    # False for a run that began inside its block, where the stream has gone by.
    entered_block: bool = True
    # Its queries, where they are not all of the forward call's tokens.
    node_set: Tokens | None = None
    residual: Tensor | None = None
    attention_input: Tensor | None = None
    unedited_input: Tensor | None = None
    # Set where the record's keys are in another order than the cache's, so that the host cannot take its tensors.
    key_order: KeyOrder | None = None
    # Whether it has a `call`.
    is_started: bool = False
    # What `attended` gave back.
    z: Any = None
    # Set from `attended` until `edit_output`, if an edit acts there.
    awaits_output_edit: bool = False
    # Set once it has gone to the queue. The host's later hooks then leave it alone.
    is_finished: bool = False

    def __post_init__(self) -> None:
        if self.needs.gradients and not torch.is_grad_enabled():
            self.needs = self.needs._replace(gradients=False)
        if not self.edits:
            return
        self.evidence.is_edited = True
        if any(edit.needs_weights for edit in self.edits):
            self.needs = self.needs._replace(weights=True, takes_late_checks=False, streams=False)
        if self.edits_at(*_NEED_Q_AND_K):
            self.needs = self.needs._replace(streams=False)

    def become_step(self) -> None:
        """Its checks wait with it, unless an edit replaces what they need."""
        self.is_step = True
        self.evidence.is_edited = bool(self.edits and self.edits_at(*AFTER_THE_PATTERN))

    @property
    def _checks_wait(self) -> bool:
        return self.is_step and not self.evidence.is_edited

    @property
    def takes_part(self) -> bool:
        """Whether the model must go on with the record's own tensors, to get its edits or give it gradients."""
        return bool(self.edits) or self.needs.gradients

    @property
    def awaits_output(self) -> bool:
        return self.z is not None and self.queue is not None

    def edits_at(self, *points: str) -> list[LayerEdit]:
        return [edit for point in points for edit in self.edits if point in edit.points]

    def relaid(self, source: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        """A copy of one of the model's tensors in the record's layout."""
        return relaid(source, lay_out) if self.needs.gradients else lay_out(source)

    def edit_state(self, point: Literal["residual", "x"], state: S, tokens: Tokens | None = None) -> S:
        """`tokens` are given for another set than the queries."""
        edited: Any = state
        for edit in self.edits_at(point):
            if edited is None or edited.ndim != 3:
                raise UnsupportedModelError(
                    f"Layer {self.layer} is not given one state for each token as its first argument, so a "
                    f"token's {'attention input' if point == 'x' else point} cannot be edited."
                )
            own_tokens = tokens or self.node_set or self.forward.tokens(*edited.shape[:2])
            edited = edit.state(point, edited, own_tokens)
        if point == "residual" and edited is not state:
            self.residual_is_edited = True
        if point == "x" and tokens is None and edited is not None and edited.ndim == 3:
            self.attention_input = edited
            self.unedited_input = state
        return edited

    def start(
        self,
        attention: Attention,
        v: Float[Tensor, "batch group key d_head"],
        find_origin: Callable[[], ValueOrigin],
        dropout: float = 0.0,
        k: Float[Tensor, "batch _group _key _d_key"] | None = None,
        **fields: Any,
    ) -> AttentionCall:
        """Open the record, with any further `fields`. `find_origin` may raise `NotApplicableError`.

        `k` is for a host that has the keys, though the attention does without them.
        """
        tokens = self.node_set or self.forward.tokens(*attention.visibility.query_real.shape)
        is_cross = fields.get("source_tokens") is not None
        if is_cross and tokens.packing is not None and tokens.graph is None:
            raise UnsupportedModelError(
                f"Layer {self.layer} is cross-attention from packed rows, so each document's keys are unknown. "
                "Use a padded batch."
            )
        if self.queue is not None and self.queue.awaits_block_end:
            self.queue.drain()
        # Under a device map, a hook sees a layer's arguments before they are moved to its device.
        state = beside(v, self.attention_input)
        fields.update(x=None if is_cross else state, query_state=state, residual=beside(v, self.residual))
        fields.update(residual_is_edited=self.residual_is_edited and self.residual is not None)
        if self.needs.weights:
            fields.update(self._value_fields(v, find_origin))
        self.call = AttentionCall(attention, tokens, v, dropout=dropout, **fields)
        self.is_started = True
        if not is_cross:
            self._place_keys(attention.k if k is None else k)
        if not self._checks_wait:
            self.forward.verdicts += self.forward.cache.verdicts(
                self.layer, self.call, is_measured=self.queue is not None
            )
        if self.needs.weights:
            self.surroundings = opened(surroundings_key(self.module))
            self.stream = None if self.surroundings is None else self.surroundings.stream(self)
        if self.edits and self.needs.weights:
            if self.evidence.weights is not None:
                self.forward.verdicts.append(values_verdict(self))
            if not self.needs.takes_late_checks:
                self.call = self.forward.confirmed(self.key, self.call)
        return self.call

    def _place_keys(self, k: Tensor | None) -> None:
        """Make each of the record's keys one token, if the cache has lost or moved some."""
        call, forward = self.call, self.forward
        attention, tokens, v = call.attention, call.tokens, call.v
        keys = forward.cache.follow(self.layer, Cached(k, v), tokens)
        if keys is None or not (keys.held or keys.unknown or forward.cache.has_unplaced_masks):
            return
        if keys.unknown is not None:
            self.call = replace(call, unknown_keys=keys.unknown)
            return
        if keys.held is not None and keys.held.places is not None:
            order = self.key_order = KeyOrder(keys.held, v.shape[2], v.device)
            spread = partial(order.spread, dim=2)
            v = self.relaid(v, spread)
            attention = with_scores_in_order(attention, order)
            attention = replace(
                attention, k=None if attention.k is None else self.relaid(attention.k, spread)
            )
        call = replace(call, v=v, held_slots=None if keys.held is None else keys.held.slots)
        heads = attention.source.shape[1]
        visibility = visibility_over(attention.visibility, call.of_keys(tokens.real), self.key_order, heads)
        self.call = replace(call, attention=replace(attention, visibility=visibility))

    def in_cache_order(self, table: Float[Tensor, "batch head query key"]) -> Tensor:
        return table if self.key_order is None else self.key_order.gathered(table)

    def in_record_order(self, pattern: Float[Tensor, "batch head query key"]) -> Tensor:
        return pattern if self.key_order is None else self.key_order.spread(pattern)

    def _value_fields(self, v: Tensor, find_origin: Callable[[], ValueOrigin]) -> dict[str, Any]:
        require_no_transform("An edit that reads the weights")
        evidence = self.evidence
        try:
            with outside_checkpoints():
                origin = find_origin()
                if self._checks_wait:
                    evidence.read_weights = origin.read_weights
                else:
                    evidence.take_weights(origin.read_weights(), self.module, self.forward)
        except NotApplicableError as reason:
            return {"no_transport": str(reason)}
        tensors = {"x": origin.x, "value_scale": origin.value_scale, "state": origin.state}
        return {name: beside(v, tensor) for name, tensor in tensors.items()} | {"weights": evidence.weights}

    def edit(self, *points: str) -> AttentionCall:
        """Apply the edits at these points of the record; by default, at all of them."""
        if not self.edits:
            return self.call
        for point in points or ("q", "k", "scores", "pattern", "values"):
            for edit in self.edits_at(point):
                before = self.call
                self.call = edit.record(point, before)
                if point == "values" and before.row_values and self.call.v is not before.v:
                    old = [
                        (rows, edit.record(point, replace(before, v=v)).v) for rows, v in before.row_values
                    ]
                    self.call = replace(self.call, row_values=(*old, *self.call.row_values[len(old) :]))
        return self.call

    def refuse_transport(self, reason: str) -> None:
        self.call = self.call.without_transport(reason)

    def refuse_if(self, failed: Bool[Tensor, "..."], message: str) -> None:
        self.forward.verdicts.append(Verdict(failed, raising(message)))

    def verify(
        self, check: ZCheck, z: Tensor, pattern: Tensor | None = None, computed: AttentionCall | None = None
    ) -> None:
        """Have the host's z, and any pattern, checked against the record, or against the one that it `computed`."""
        # generate drains its steps before it returns, but a loop is handed each step's edited logits.
        may_wait = self._checks_wait and self.forward.generation is not None
        is_the_records = not self.edits or (may_wait and computed is self.call)
        if is_the_records and not self.call.dropout:
            # `attended` is about to get this same z.
            self.evidence.z_check = check
            self.evidence.pattern = pattern
            return
        ran = computed or self.call
        if (
            self.needs.takes_late_checks
            and pattern is None
            and share_of_budget(ran) < 1
            and not in_backward()
        ):
            self.forward.edited_entries.append(self._for_later(check, ran, z))
            return
        with outside_checkpoints():
            self.forward.verdicts.append(z_verdict(self, check, ran, z, pattern))
            if self.queue is not None and pattern is not None:
                self.call = replace(self.call, attention=as_the_host_ran(self, check, z, pattern))

    def _for_later(self, check: ZCheck, ran: AttentionCall, z: Tensor) -> Entry:
        """With copies of what an edit or a hook may write over."""
        attention = ran.attention
        k, v, z = copies(attention.k, ran.v, z)
        bare = AttentionCall(replace(attention, k=k), ran.tokens, v)
        return self.with_record(self.forward, bare, Evidence(z, check), None)

    def attended(self, z: HeadOutputs) -> HeadOutputs:
        """Take the heads' outputs, and give back what the output projection should get."""
        if self.edits:
            z = _laid_out_as(z, self._edited_z(z))
            self.awaits_output_edit = bool(self.edits_at("output"))
        if self.needs.z and not self.call.dropout:
            self.call = replace(self.call, z=z)
        if self.queue is not None and (not self.evidence.is_edited or self.evidence.weights is not None):
            self.evidence.z = (z.detach() if z.requires_grad else z).clone()
        self.z = z
        return z

    def edit_after_the_fact(self, z: HeadOutputs) -> tuple[HeadOutputs, Attention | None]:
        """`edit` and `attended`, for a host that has computed z already. Also gives the attention, if z is new."""
        plain = self.call
        wanted = self.edit()
        if wanted is plain:
            return self.attended(z), None
        return self.attended(
            recomputed_z(wanted.attention, wanted.v, plain.dropout).to(z.dtype)
        ), wanted.attention

    def _edited_z(self, z: HeadOutputs) -> HeadOutputs:
        given = self.call
        z = with_row_values(z, given)
        if self.queue is not None:
            if self.evidence.is_edited:
                self.forward.verdicts.append(finite_z_verdict(z, given.attention.visibility, self.layer))
            if given.attention.rewrites:
                require_repeatable(given.attention, edited_samples(given.attention))
        for edit in self.edits_at("attended", "z"):
            z, amend = edit.z(z, given)
            self.call = amend(self.call)
        if given.row_values:
            self.call = replace(self.call, row_values=())
        return z

    def edit_output(self, output: Tensor) -> Tensor:
        """Take the output projection's result, and give back what the block should go on with."""
        if not self.awaits_output_edit:
            return output
        shape = self.call.attention.visibility.query_real.shape
        is_by_token = output.shape[:-1] == shape or (output.ndim == 2 and len(output) == shape.numel())
        if not is_by_token:
            return output
        self.awaits_output_edit = False
        # The output will not be z W_O + b_O, so there is nothing to check it against.
        self.evidence.weights = self.evidence.read_weights = None
        self.refuse_transport("an edit such as Steer adds to its output, which no OV map describes")
        edited = rows = output.reshape(*shape, -1)
        for edit in self.edits_at("output"):
            edited = edit.state("output", edited, self.call.tokens)
        return output if edited is rows else _laid_out_as(output, edited.reshape(output.shape))

    def finish(
        self,
        output: Tensor | None,
        gate: Float[Tensor, "batch query head _"] | None = None,
        gain: Float[Tensor, "head d_head"] | None = None,
    ) -> None:
        """Queue the entry, with the output projection's result. That read z times any `gate` and any `gain`."""
        if self.queue is None or self.z is None:
            return
        evidence = self.evidence
        if output is not None and output.shape[:-1] == self.call.attention.visibility.query_real.shape:
            evidence.output = output
        if gate is not None:
            evidence.gate = beside(self.call.v, gate)
            evidence.gain = gain
        self.is_finished = True
        self.z = None
        is_readable = evidence.output is not None and evidence.weights is not None and not self.is_step
        if is_readable and self.surroundings is not None and self.surroundings.begins_survey(self):
            self.queue.add_until_block_end(self)
            return
        entry = self.with_record(self.forward, self.call, evidence, self.stream)
        # The draft lives until its block ends, and must not keep q, k and v for so long.
        del self.call, self.evidence
        self.stream = None
        self.queue.add(entry)

    def follow_on_from(self, earlier: "Draft") -> None:
        """The module attends again without having been entered again."""
        self.residual = earlier.residual
        self.attention_input = earlier.attention_input
        self.unedited_input = earlier.unedited_input

    def leave(self) -> None:
        if self.edits and self.z is None and not self.is_finished and not self.is_optional:
            raise UnsupportedModelError(
                f"Layer {self.layer} ran without calling its attention function, so it could not be edited. "
                "It was skipped, or it took a fused path that headwalk cannot see."
            )
        if self.awaits_output_edit:
            raise UnsupportedModelError(
                f"Layer {self.layer}'s output cannot be edited: no one linear layer was seen to turn its z into a "
                "vector for each token. Give the edit heads=, so that it acts on z; or give an adapter its output=."
            )
        self.finish(None)


def _laid_out_as(given: Tensor, edited: Tensor) -> Tensor:
    """The model may go on to take a view that only its own layout allows."""
    return edited if edited.stride() == given.stride() else torch.empty_like(given).copy_(edited)


def beside(other: Tensor, tensor: Tensor | None) -> Tensor | None:
    """On the other's device."""
    return None if tensor is None else tensor.to(other.device)
