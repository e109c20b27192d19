"""A `Forward` is what the layers of one forward call share.

Every layer needs to know which tokens are real, what their positions are, where any packed documents begin, and which
keys each may see. The first layer to ask settles that, on the CPU, and the others reuse it. The call's verdicts also
gather here, until they are read.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import AttentionCall, Packing, Tokens, Visibility
from headwalk.record.autograd import version_of
from headwalk.record.inputs import RunInputs
from headwalk.record.tokens import all_real
from headwalk.tap import masks
from headwalk.tap.caches import Root
from headwalk.tap.call_cache import CallCache
from headwalk.tap.continuing import Histories, next_tokens
from headwalk.tap.current_batch import CURRENT_BATCH
from headwalk.tap.decoding import Generation, History
from headwalk.tap.forward_inputs import ForwardInputs, unmasked_padding
from headwalk.tap.packed_rows import (
    NOT_KEPT_APART,
    UNEXPLAINED_CUTS,
    WINDOWS,
    are_windows,
    without_lone_tokens,
)
from headwalk.tap.random_projections import Projected
from headwalk.tap.verdicts import Verdict, raising, read_together

if TYPE_CHECKING:
    from headwalk.tap.entry import Entry

# A larger mask is quicker to read where it is, at the cost of one wait in the first layer that uses it.
_SMALL_MASK = 2**20
_SHIFTED = (
    "The batch is padded on the left with no position_ids, so the model sees each text at later positions than its "
    "own. Pad on the right, or pass position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0)."
)


def _fitting(table: Tensor | None, *shape: int) -> Shaped[Tensor, "batch slot"] | None:
    return None if table is None or table.shape != shape else table.cpu().clone()


class Forward:
    """The `Tap` makes it from the host's `ForwardInputs`. Each sublayer asks for its `tokens`, and then reads its mask
    with `visibility`, or `across` for cross-attention.
    """

    def __init__(
        self,
        stack: nn.Module,
        inputs: ForwardInputs,
        histories: Histories,
        generation: Generation | None,
        note: Callable[[str], None],
        tokenizer: Callable[[], Any],
    ) -> None:
        self.stack = stack
        self._tokenizer = tokenizer
        # The copies that `_read_ahead` has made, by the mask's id and version.
        self._copies: dict[tuple[int, int | None], tuple[Any, Tensor]] = {}
        self.inputs = inputs = self._with_copies(inputs)
        # Gives a warning to every client of this call.
        self.note = note
        # The first pairwise mask that a block or layer was seen to get, until the tokens are known.
        self.layer_mask: Any = None
        self.generation = generation
        # The edits in force, which their editors add as the call begins.
        self.edits: list[object] = []
        # They also say whether one changes k, v or z, and whether a record may be measured after its layer has run.
        self.edits_vectors = False
        self.may_wait = True
        # Whether this is the call in which `generate` reads its prompt.
        self._opens_generation = generation is not None and stack not in generation.stacks_begun
        if generation is not None:
            generation.stacks_begun.add(stack)
        self.cache = CallCache(inputs, histories, generation, self._opens_generation)
        # The state that entered each block or projection, for hosts that cannot read it later.
        self.states: dict[nn.Module, Tensor | None] = {}
        # For layers that share an earlier one's values: what its linear layers took and gave.
        self.lent: dict[nn.Module, dict[int, tuple[Tensor, Tensor]]] = {}
        # Changes to the caller's own objects, undone when the layer's block ends.
        self.undo = ExitStack()
        # The same, when the call ends.
        self.until_end = ExitStack()
        self.verdicts: list[Verdict] = []
        # Short edited layers whose z is yet to be checked, so that all can be checked as one stack.
        self.edited_entries: list[Entry] = []
        # Why a layer has no transport, where only a verdict showed that.
        self.no_transport: dict[Hashable, str] = {}
        # By name, the optional layers that ran but are not attention over these tokens, and why.
        self.passed_over: dict[str, str] = {}
        # The layer that ran before each, where layers that run again make that differ from `Sublayer.previous`.
        self.previous: dict[int, int | None] = {}
        self.projected: Projected = {} if generation is None else generation.projected
        # None until a layer has asked for them.
        self.known_tokens: Tokens | None = None
        # The new slots that the masks leave in, some of which may still prove to be padding.
        self._unmasked: Tensor | None = None
        self._masks: dict[Hashable, tuple[Any, Visibility, Tensor | None]] = {}
        self._crossings: dict[Hashable, tuple[Any, Tokens, Visibility, Tensor | None]] = {}
        if inputs.ambiguity is not None:
            self._refuse(inputs.ambiguity)

    @property
    def is_trial(self) -> bool:
        """Whether the call is no input of the user's, so that it is edited but not observed."""
        return self.generation is not None and self.generation.is_trial

    @property
    def history(self) -> History:
        return self.cache.start.history

    @property
    def lifetime(self) -> Root | Generation:
        """Lives from the prompt to the end of its generation. Use it as a weak key for what must last as long."""
        if self.generation is None or self.generation.cached:
            return self.cache.start.contents.root
        return self.generation

    def _refuse(self, message: str) -> None:
        """As a failed check, which a training run's monitor can outlive."""
        self.verdicts.append(Verdict(torch.tensor(True, device="cpu"), raising(message, InputError)))

    def read_verdicts(self) -> None:
        """This waits for the device, and raises if a check has failed."""
        verdicts, self.verdicts = self.verdicts, []
        for verdict, failed in zip(verdicts, read_together([own.failed for own in verdicts]), strict=True):
            if failed.any():
                if verdict.if_failed is not None:
                    verdict.if_failed()
                if verdict.no_transport is not None:
                    self.no_transport.setdefault(*verdict.no_transport)
        for verdict in verdicts:
            if verdict.if_passed is not None:
                verdict.if_passed()

    def confirmed(self, key: Hashable, call: AttentionCall) -> AttentionCall:
        """A layer's record once the verdicts so far have been read, for a client that cannot wait for the rest."""
        self.read_verdicts()
        return call.without_transport(self.no_transport[key]) if key in self.no_transport else call

    def _read_ahead(self, table: Any) -> Any:
        """Copy token ids, positions or a small mask to the CPU between layers, so that none need wait for them."""
        if not isinstance(table, Tensor) or table.is_cpu or (table.ndim >= 4 and table.numel() > _SMALL_MASK):
            return table
        key = id(table), version_of(table)
        if key not in self._copies:
            self._copies[key] = table, table.detach().cpu()
        return self._copies[key][1]

    def _on_cpu(self, mask: Any) -> Any:
        """The copy that was read ahead, if there is one."""
        known = self._copies.get((id(mask), version_of(mask)))
        return mask if known is None else known[1]

    def _with_copies(self, inputs: ForwardInputs) -> ForwardInputs:
        def copies(owner: object, *names: str) -> dict[str, Any]:
            return {name: self._read_ahead(getattr(owner, name)) for name in names}

        changes = copies(inputs, "ids", "outer_ids", "mask")
        # Only a prompt can hold documents, or bring an encoder's tokens.
        if not inputs.past:
            marks = copies(inputs.boundaries, "positions", "bounds", "mask", "numbers")
            changes |= copies(inputs, "source_ids") | {"boundaries": replace(inputs.boundaries, **marks)}
        return replace(inputs, **changes)

    def learn_padding(self, real: Bool[Tensor, "batch new"]) -> None:
        """For hosts in which only a layer's own arguments say what is padding."""
        if self.known_tokens is None and self.inputs.graph is None:
            self.inputs = replace(self.inputs, mask=real)
        self._widen(len(real), real.shape[1], lambda: real)
        tokens = self.tokens(*real.shape)
        known = tokens.real[:, tokens.past :], self._unmasked
        if not any(table is not None and torch.equal(table, real) for table in known):
            raise UnsupportedModelError(
                "An attention layer's key_padding_mask or other mask does not match the batch's graphs, its "
                "attention_mask or an earlier layer's. "
                "Without the right mask, real tokens attend to padding."
            )

    def _widen(self, batch: int, new: int, shown: Callable[[], Bool[Tensor, "batch new"] | None]) -> None:
        """A model may add a node of its own to each graph, or pad them further."""
        widened, mask = self.inputs.widened, self.inputs.mask
        if self.known_tokens is None and widened is not None and len(mask) == batch and mask.shape[1] < new:
            self.inputs = widened(new, shown())
            if added := int(self.inputs.mask[0].sum() - mask[0].sum()):
                self.note(
                    f"The model adds {added} of its own nodes to each graph. Lengths and positions count them."
                )

    @property
    def packing(self) -> Packing | None:
        return None if self.known_tokens is None else self.known_tokens.packing

    def saw_masks(self, *candidates: Any) -> None:
        """An edit to the residual stream needs the documents before any attention function has shown its mask."""
        if self.known_tokens is None:
            self.layer_mask = next(filter(masks.is_pairwise, candidates), self.layer_mask)
        if not self._copies:
            return
        for mask in candidates:
            if isinstance(mask, Tensor) and not mask.is_cpu and mask.ndim == 4 and mask.shape[1] == 1:
                self._read_ahead(mask)

    def check_cuts(self, visibility: Visibility) -> None:
        """For hosts in which a mask made inside the model might mean documents, or might mean windows."""
        is_explained = self.inputs.graph is not None or self.inputs.boundaries.positions is not None
        if is_explained or self.cache.past or visibility.packing is not None or visibility.irregular is None:
            return
        real = visibility.key_real
        if (opens := without_lone_tokens(masks.cuts(visibility.irregular, real), real)).any():
            if are_windows(opens, real):
                self.note(WINDOWS)
            else:
                self._refuse(UNEXPLAINED_CUTS)

    def tokens(self, batch: int, new: int, layer_mask: Any = None) -> Tokens:
        if (misfit := self.misfit(batch, new)) is not None:
            raise UnsupportedModelError(f"A layer {misfit}.")
        if self.known_tokens is None:
            layer_mask = self._on_cpu(self.layer_mask if layer_mask is None else layer_mask)
            self.layer_mask = None
            is_shown = masks.is_pairwise(layer_mask)
            self._widen(
                batch, new, lambda: masks.attended_slots(layer_mask, batch, 0, new) if is_shown else None
            )
            self.cache.guess_start(batch, new)
            if self.cache.past != self.inputs.past:
                self.inputs = replace(self.inputs, past=self.cache.past)
            self.known_tokens = self._extend_history(batch, new, layer_mask)
        return self.known_tokens

    def misfit(self, batch: int, new: int) -> str | None:
        """Why a layer with these queries does not run on the call's tokens."""
        if (rows := self.inputs.rows) not in (None, batch):
            return (
                f"attends within {batch} separate rows where the model was given {rows} inputs. Windows, frames "
                "and crops that are run as rows of their own are not supported"
            )
        known = self.known_tokens
        if known is None or (known.size, known.new) == (batch, new):
            return None
        if self.inputs.graph is not None:
            return (
                f"attends over {batch} x {new} nodes where the graphs or an earlier layer had {known.size} x "
                f"{known.new}. Watch or edit the layers of each kind apart, with layers=. "
                "An experiment that follows one node through every layer cannot run on this model"
            )
        return (
            f"attends over {batch} x {new} tokens where an earlier one had {known.size} x {known.new}. "
            "Windowed, pooled and pruned token sets are not supported"
        )

    def _extend_history(self, batch: int, new: int, layer_mask: Any) -> Tokens:
        inputs, start = self.inputs, self.cache.start
        ids, outer_ids = (_fitting(table, batch, new) for table in (inputs.ids, inputs.outer_ids))
        real = self._unmasked = inputs.real_slots(batch, new, ids, layer_mask)
        if start.tokens is None:
            tokens = self._first_tokens(real, ids, outer_ids, layer_mask)
        else:
            tokens = next_tokens(start, real, ids, outer_ids, inputs, self.generation, self._opens_generation)
            if start.opens_inputs:
                tokens = replace(tokens, **self._places(batch, "rows in this call"))
        if inputs.counts_from_left_edge and (tokens.real.any(1) & ~tokens.real[:, 0]).any():
            self._refuse(_SHIFTED)
        self.cache.extend(tokens)
        return tokens

    def _places(self, inputs: int, unit: str) -> dict[str, Any]:
        if self.generation is not None:
            unit += " (counting any beams and returned sequences)"
        return CURRENT_BATCH.value.places(inputs, RunInputs(self._tokenizer, inputs, unit))

    def _real_in_cache(self, batch: int, new: int) -> Bool[Tensor, "batch past"]:
        """Of a cache that no block has seen. For a static one, `generate` passes on only a pairwise mask."""
        inputs, generation = self.inputs, self.generation
        if generation is not None and self._opens_generation and not inputs.has_other_side:
            mask = generation.prompt_mask
            if mask is not None:
                inputs = replace(inputs, mask=mask.repeat_interleave(batch // len(mask), 0))
            elif not generation.was_given_mask and (
                isinstance(inputs.mask, dict) or masks.is_pairwise(inputs.mask)
            ):
                inputs = replace(inputs, mask=None)
        return inputs.real_before(batch, self.cache.start.unseen, new)

    def _with_cached_ids(self, ids: Tensor | None, slots: int) -> Tensor | None:
        """`generate` is given the tokens of a cache too, so it knows those of one that no block has seen."""
        given = self.generation.prompt_ids if self.generation is not None and self._opens_generation else None
        if ids is None or given is None or given.shape[1] != slots or len(ids) % len(given):
            return None
        whole = given.cpu().repeat_interleave(len(ids) // len(given), 0)
        return whole if torch.equal(whole[:, -ids.shape[1] :], ids) else None

    def _require_padding_marked(self, ids: Tensor | None, real: Bool[Tensor, "batch new"]) -> None:
        name, generation = self.inputs.missing_mask, self.generation
        if generation is not None and (generation.was_given_mask or not self._opens_generation):
            return
        if name is None or ids is None or CURRENT_BATCH.value.field("attention_mask") is not None:
            return
        if self.inputs.has_unmasked_padding(ids, real, self._tokenizer):
            self._refuse(unmasked_padding(name))

    def _first_tokens(
        self, real: Bool[Tensor, "batch new"], ids: Tensor | None, outer_ids: Tensor | None, layer_mask: Any
    ) -> Tokens:
        """Of a prompt, or of a call whose cache no block has seen."""
        inputs = self.inputs
        current = CURRENT_BATCH.value
        batch, new = real.shape
        if inputs.past:
            real = torch.cat([self._real_in_cache(batch, new), real], 1)
            ids, outer_ids = (self._with_cached_ids(own, real.shape[1]) for own in (ids, outer_ids))
        elif (is_masked := masks.is_pairwise(layer_mask)) or inputs.boundaries.reach_the_kernel:
            pairwise = layer_mask if is_masked else None
            known = inputs.stand_in_ids(batch, new) if ids is None else ids
            real = inputs.boundaries.without_filler(real, known, tuple(inputs.pad_tokens.pad_ids), pairwise)
        self._require_padding_marked(outer_ids if ids is None else ids, real)
        current.require_understood(None if inputs.ids is None else inputs.ids.cpu(), real)
        if not inputs.is_companion and (added := current.added_tokens(inputs.ids, real)):
            self.note(
                f"The model adds {added} tokens of its own to each input, such as a soft prompt or an image. "
                "Lengths and positions count them."
            )
        prompt = real.shape[1]
        if isinstance(self.lifetime, Generation):
            prompt = self.lifetime.prompt_lengths.setdefault(self.stack, prompt)
        packing = None if inputs.graph is None else inputs.graph.packing
        if not inputs.past and inputs.graph is None:
            packing, has_others = inputs.boundaries.kept_apart(real, layer_mask)
            if has_others:
                self._refuse(NOT_KEPT_APART)
        rotation = inputs.boundaries.model_positions(real) if inputs.is_rotary and not inputs.past else None
        count = batch if packing is None else len(packing)
        is_packed = packing is not None and inputs.graph is None
        unit = "documents in the packed batch" if is_packed else "rows in this call"
        may_go_on = inputs.asks_for_cache or inputs.cache is not None or self.generation is not None
        appended = current.appended_in(inputs, real)
        return Tokens(
            real,
            new,
            prompt,
            ids,
            ended=_fitting(inputs.after_the_end, batch, new),
            open_ended=may_go_on or appended is not None,
            graph=inputs.graph,
            images=inputs.images,
            given=current.layout_of(real) if inputs.graph is None else inputs.graph.as_padded,
            packing=packing,
            rotation=rotation,
            outer_ids=outer_ids,
            prompt_is_known=not inputs.past or new > 1 or self.generation is not None,
            appended=appended,
            has_other_side=inputs.has_other_side,
            **self._places(count, unit),
        )

    def visibility(
        self, mask: Any, tokens: Tokens, keys: int, causal: bool, window: int | None = None
    ) -> tuple[Visibility, Float[Tensor, "..."] | None]:
        """Read a layer's mask. `causal` and `window` speak only where it is not pairwise."""
        # Layers share a few masks.
        reach = None if window is None or window >= keys else window - 1
        key = (id(mask), version_of(mask), keys, None if masks.is_pairwise(mask) else (causal, reach))
        if key not in self._masks:
            real = tokens.real[:, tokens.past :], self.cache.key_real(tokens, keys)
            if masks.is_pairwise(mask):
                self._masks[key] = mask, *masks.read_pairwise(mask, *real, tokens.packing, self._on_cpu(mask))
            else:
                band = Visibility(*real, reach, 0 if causal else reach, packing=tokens.packing)
                self._masks[key] = mask, band, None
        return self._masks[key][1:]

    def across(
        self, mask: Any, tokens: Tokens, keys: int
    ) -> tuple[Tokens, Visibility, Float[Tensor, "..."] | None]:
        """For cross-attention: the keys' own tokens, and then as `visibility`."""
        key = (id(mask), version_of(mask), keys)
        if key in self._crossings:
            return self._crossings[key][1:]
        query_real = tokens.real[:, tokens.past :]
        if masks.is_pairwise(mask):
            copied = self._on_cpu(mask)
            real = masks.attended_keys(copied, query_real, keys)
            visibility, bias = masks.read_pairwise(mask, query_real, real, copy=copied)
            if visibility.after == 0 and tokens.new == 1:
                visibility = replace(visibility, before=None, after=None)
        else:
            real = all_real(len(query_real), keys) if mask is None else mask.cpu() != 0
            visibility = Visibility(query_real, real)
            bias = None
        self._crossings[key] = mask, self.source_tokens(real, tokens), visibility, bias
        return self._crossings[key][1:]

    def source_tokens(self, real: Bool[Tensor, "batch key"], queries: Tokens) -> Tokens:
        """Those that cross-attention reads. They stay the same while the queries are decoded."""
        if (source := queries.lasting.get("source")) is None or not torch.equal(source.real, real):
            source = queries.lasting["source"] = Tokens(
                real,
                real.shape[1],
                real.shape[1],
                given=CURRENT_BATCH.value.layout_of(real),
                numbers=queries.numbers,
                run_inputs=queries.run_inputs,
                outer_ids=_fitting(self.inputs.source_ids, *real.shape),
                has_other_side=queries.has_other_side,
            )
        return source
