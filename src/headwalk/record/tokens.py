"""Which slots of a batch hold real tokens, and what follows from that.

A slot is a place in the padded batch, and a position is a token's place among the real tokens of its own input. One
`Tokens` serves all the layers of a forward call, and works each table out once. It is kept on the CPU, so the engine
never has to ask the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped, UInt64
from torch import Tensor
from torch.nn.functional import pad

from headwalk.errors import UnsupportedModelError
from headwalk.record.axes import Unsaved, fields_along
from headwalk.record.edge_lists import Graph
from headwalk.record.hashing import mix
from headwalk.record.inputs import GivenLayout, Images, Packing, Patches, RunInputs


def all_real(batch: int, slots: int) -> Bool[Tensor, "batch slot"]:
    return torch.ones(batch, slots, dtype=torch.bool, device="cpu")


@dataclass(frozen=True, eq=False)
class Tokens:
    """Every slot of a batch so far. A call's queries are the last `new`; cached decoding adds slots."""

    real: Bool[Tensor, "batch slot"]
    new: int
    prompt: int
    ids: Int[Tensor, "batch slot"] | None = None
    # Queries that come after their input's EOS, or its clip's end. The model runs them, but they do not count.
    ended: Bool[Tensor, "batch new"] | None = None
    # Whether the caller has said that more tokens may follow.
    open_ended: Unsaved[bool] = False
    graph: Unsaved[Graph | None] = None
    # Set where these are only one set of a call's nodes: all of its tokens, and this set's type if that is known.
    whole: "Unsaved[Tokens | None]" = None
    node_type: Unsaved[str | None] = None
    images: Unsaved[Images | None] = None
    given: Unsaved[GivenLayout | None] = None
    # Set where a row holds several inputs. Such a batch is never continued from a cache.
    packing: Unsaved[Packing | None] = None
    # The position by which a rotary model turned each q and k. Without position_ids it counts padding.
    rotation: Int[Tensor, "batch slot"] | None = None
    # Whether the new tokens are decoding steps that ran one at a time.
    by_step: Unsaved[bool] = False
    # The rest is for selectors. Each input's place in the run, where that is known.
    numbers: Unsaved[Int[Tensor, "input"] | None] = None
    # Each row's place in the batch that its prompt ran in, if rows have moved since.
    prompt_rows: Unsaved[Int[Tensor, "input"] | None] = None
    run_inputs: Unsaved[RunInputs] = field(default_factory=RunInputs)
    # The ids that another part of the model was given: an encoder, or a model that embeds images among them.
    outer_ids: Int[Tensor, "batch slot"] | None = None
    prompt_is_known: Unsaved[bool] = True
    # The slots after the prompt that the caller gave too, such as a chat's later turns.
    later_turns: tuple[range, ...] = ()
    # Further slots that count as generated: an answer that follows each input's prompt within this call, or what the
    # model wrote before a turn's own tokens.
    appended: Unsaved[Bool[Tensor, "batch slot"] | None] = None
    # Whether these are an encoder-decoder's tokens, so that a string may be on the other side.
    has_other_side: Unsaved[bool] = False
    # What selectors have worked out for these inputs. A prompt and its decoding steps share it.
    lasting: dict[Any, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def choices(self) -> dict[Any, Any]:
        """The same for these slots alone."""
        return {}

    @property
    def known_ids(self) -> Int[Tensor, "batch slot"] | None:
        return self.outer_ids if self.ids is None else self.ids

    @cached_property
    def placeholders(self) -> Bool[Tensor, "batch slot"]:
        """The slots whose ids only stand for an image's features, or for a video's or a sound's."""
        return self._holding(() if self.images is None else self.images.placeholders)

    def _holding(self, ids: tuple[int, ...]) -> Bool[Tensor, "batch slot"]:
        if self.known_ids is None or not ids:
            return torch.zeros_like(self.real)
        return torch.isin(self.known_ids, torch.tensor(ids, device="cpu")) & self.real

    @property
    def why_no_image(self) -> str | None:
        """Why the image's tokens cannot be told from the others, where they cannot."""
        images = self.images
        if self.graph is not None:
            return "these are a graph's nodes"
        if self.past and self.known_ids is None:
            return "the cache was filled outside this block, or from embeddings"
        if images is None:
            return (
                "these layers were given no pixels, and the model's config names no image_token_id. If they are a "
                "language model inside a larger one, attach to the whole. Cross-attention's keys are not covered"
            )
        if images.token_ids and self.known_ids is None:
            return "the model was given embeddings, or its token ids do not line up with these layers' tokens"
        if (grid := images.patches) is not None and grid.tokens != self.slots:
            return (
                f"the layers have {self.slots} tokens, but the image has {grid.rows} x {grid.columns} patches and "
                f"{len(grid.added)} known tokens before them, so the model adds, drops or merges some"
            )
        return images.unknown

    @property
    def patches(self) -> Patches | None:
        """A vision model's layout, if it accounts for every token."""
        return None if self.images is None or self.why_no_image else self.images.patches

    @cached_property
    def in_image(self) -> Bool[Tensor, "batch slot"]:
        if self.images is None or self.why_no_image:
            raise UnsupportedModelError(
                f"Cannot tell which tokens are an image's: {self.why_no_image}. Choose them by position instead."
            )
        if self.patches is None:
            return self._holding(self.images.token_ids)
        return self.real & (torch.arange(self.slots, device="cpu") >= len(self.patches.added))

    @cached_property
    def by_type(self) -> dict[str, "Tokens"]:
        """The nodes of each type, if these are all the nodes of heterogeneous graphs."""
        if self.graph is None:
            return {}
        return {
            name: self.node_set(self.real[:, slots], name) for name, slots in self.graph.node_types.items()
        }

    @property
    def slot_types(self) -> np.ndarray:
        """Each slot's node type, for the same tokens."""
        return np.repeat(list(self.by_type), [part.slots for part in self.by_type.values()])

    def node_set(self, real: Bool[Tensor, "batch node"], node_type: str | None = None) -> "Tokens":
        graph = Graph(None, torch.zeros(*real.shape, 0, device="cpu"))
        width = real.shape[1]
        return replace(self, real=real, new=width, prompt=width, graph=graph, whole=self, node_type=node_type)

    @property
    def slots_in_whole(self) -> slice:
        if self.whole is None:
            return slice(0, self.slots)
        if self.node_type is None or self.whole.graph is None:
            raise UnsupportedModelError(
                "A layer reads or writes a set of nodes whose type is unknown, so a node cannot be followed into "
                "it. Pass the graph as HeteroData, and give each layer its relation's own edge_index."
            )
        return self.whole.graph.node_types[self.node_type]

    def in_whole(self, table: Shaped[Tensor, "*lead slot"]) -> Shaped[Tensor, "*lead whole_slot"]:
        """With zeros for the nodes of the other types."""
        own = self.slots_in_whole
        return table if self.whole is None else pad(table, (own.start, self.whole.slots - own.stop))

    @cached_property
    def given_nodes(self) -> Bool[Tensor, "batch slot"]:
        """A graph's own nodes, without any that the model has added."""
        assert self.graph is not None
        if self.graph.added is None:
            raise UnsupportedModelError(
                "The model adds a node to each graph, but headwalk cannot tell whether it comes first or last. It "
                "can where the node is a parameter that reaches some module unchanged, such as an nn.Identity after "
                "the torch.cat. Otherwise choose nodes by position, with hw.each."
            )
        before, after = self.graph.added
        return (self.positions >= before) & (self.positions < self.lengths_by_slot - after)

    @cached_property
    def input_numbers(self) -> list[int]:
        return list(range(len(self.prompt_lengths))) if self.numbers is None else self.numbers.tolist()

    def _cut(self, cut: Callable[[Tensor], Tensor], **changes: Any) -> "Tokens":
        """With `cut` of each of its own tables of slots."""
        tables = {}
        for own in fields_along(Tokens, ("slot",)):
            if own.axes and (table := getattr(self, own.name)) is not None:
                tables[own.name] = cut(table)
        whole = None if self.whole is None else self.whole._cut(cut, **changes)
        return replace(self, **{"ended": None, "whole": whole, **tables, **changes})

    @cached_property
    def rows(self) -> list["Tokens"]:
        """Each row as a batch of one."""
        return [
            self._cut(
                itemgetter(slice(row, row + 1)),
                numbers=torch.tensor([number], device="cpu"),
                prompt_rows=None if self.prompt_rows is None else self.prompt_rows[row : row + 1],
                given=None,
            )
            for row, number in enumerate(self.input_numbers)
        ]

    def of_stack(self, layers: int) -> "Tokens":
        """The same inputs once for each of these layers. Selectors are asked about one layer's tokens, not these."""
        if (name := ("stack", layers)) not in self.choices:
            ended = None if self.ended is None else self.ended.repeat(layers, 1)
            self.choices[name] = self._cut(lambda table: table.repeat(layers, 1), ended=ended, given=None)
        return self.choices[name]

    @cached_property
    def as_finished(self) -> "Tokens":
        return replace(self, open_ended=False)

    def of_rows(self, rows: Int[Tensor, "chosen"], stop: int | None = None) -> "Tokens":
        """These rows, up to this slot. Rows that are repeated, as beams are, take the numbers of their new places."""
        stop = self.slots if stop is None else stop
        numbers = self.numbers
        if numbers is not None:
            numbers = (
                numbers[rows] if len(rows.unique()) == len(rows) else torch.arange(len(rows), device="cpu")
            )
        return self._cut(
            lambda table: table[rows, :stop],
            new=min(self.new, stop),
            prompt=min(self.prompt, stop),
            later_turns=tuple(range(t.start, min(t.stop, stop)) for t in self.later_turns if t.start < stop),
            ended=self.ended[rows] if self.ended is not None and stop == self.slots else None,
            numbers=numbers,
            prompt_rows=rows if self.prompt_rows is None else self.prompt_rows[rows],
            given=None,
            lasting={},
        )

    def as_one_prompt(self) -> "Tokens":
        """With all turns so far for the prompt, though what was generated between them stays so."""
        written = self.generated.clone() if self.generated.any() else None
        return replace(self, prompt=self.last_turn_end, later_turns=(), appended=written, lasting={})

    def on_their_own(self, run_inputs: RunInputs | None = None) -> "Tokens":
        """As if these were all of a run's inputs."""
        return replace(
            self,
            numbers=torch.arange(self.size, device="cpu"),
            run_inputs=run_inputs or RunInputs(),
            lasting={},
            open_ended=False,
        )

    @property
    def last_turn_end(self) -> int:
        return self.later_turns[-1].stop if self.later_turns else self.prompt

    def of_prompt(self) -> "Tokens":
        """Up to the last token that the caller gave."""
        end = self.last_turn_end
        return self._cut(lambda table: table[:, :end], new=end)

    @cached_property
    def generated(self) -> Bool[Tensor, "batch slot"]:
        generated = torch.arange(self.slots, device="cpu") >= self.prompt
        for turn in self.later_turns:
            generated[turn.start : turn.stop] = False
        return generated.expand(self.real.shape) if self.appended is None else generated | self.appended

    @cached_property
    def in_prompt(self) -> Bool[Tensor, "batch slot"]:
        """The real slots of each input's prompt, without any later turns."""
        if self.prompt >= self.slots and self.appended is None:
            return self.real
        return self.real & ~self.generated & (torch.arange(self.slots, device="cpu") < self.prompt)

    @cached_property
    def size(self) -> int:
        return len(self.real)

    @cached_property
    def slots(self) -> int:
        return self.real.shape[1]

    @property
    def past(self) -> int:
        return self.slots - self.new

    @property
    def is_one_step(self) -> bool:
        return self.new == 1 < self.slots

    @cached_property
    def positions(self) -> Int[Tensor, "batch slot"]:
        """Each slot's position among the real tokens of its input, or among the nodes of its type; -1 for padding."""
        if self.by_type:
            return torch.cat([part.positions for part in self.by_type.values()], 1)
        running = pad(self.real.cumsum(-1), (1, 0))
        earlier = 0 if self.packing is None else running.gather(1, self.packing.spans[0])
        return torch.where(self.real, running[:, :-1] - earlier, -1)

    @cached_property
    def prompt_lengths(self) -> Int[Tensor, "input"]:
        if self.packing is None and self.appended is not None:
            return (self.positions + 1).where(self.in_prompt, 0).amax(-1)
        if self.packing is None:
            return self.in_prompt.sum(-1)
        return self.positions[self.packing.rows, self.packing.stops - 1] + 1

    @cached_property
    def lengths_by_slot(self) -> Int[Tensor, "batch #slot"]:
        """The prompt length of the input that each slot belongs to."""
        if self.by_type:
            return torch.cat([p.lengths_by_slot.expand_as(p.real) for p in self.by_type.values()], 1)
        if self.packing is None:
            return self.prompt_lengths[:, None]
        return self.positions.gather(1, self.packing.spans[1] - 1) + 1

    @cached_property
    def apart(self) -> "Tokens":
        """The same inputs, with one in each row."""
        return self if self.packing is None else self.of_documents(self.packing)

    def of_documents(self, documents: Packing) -> "Tokens":
        """Some of a packed batch's documents, with one in each row. A call's layers share the answer."""
        if documents not in self.choices:
            self.choices[documents] = self._of_documents(documents)
        return self.choices[documents]

    def _of_documents(self, documents: Packing) -> "Tokens":
        assert self.packing is not None
        real = documents.apart(self.real) & documents.inside
        given = self.given or GivenLayout.whole(self.real)
        all_starts = self.packing.rows * self.slots + self.packing.starts
        places = torch.searchsorted(all_starts, documents.rows * self.slots + documents.starts)
        return self._cut(
            documents.apart,
            real=real,
            new=real.shape[1],
            prompt=real.shape[1],
            open_ended=False,
            packing=None,
            graph=None if self.graph is None else self.graph.of_documents(documents),
            given=given._replace(slots=documents.apart(given.slots)),
            numbers=None if self.numbers is None else self.numbers[places],
            # Without numbers, one group's documents could not be told from another's.
            lasting={} if self.numbers is None else self.lasting,
        )

    def by_input(self, choose: Callable[..., Tensor], *per_slot: Tensor) -> Shaped[Tensor, "batch slot"]:
        """`choose(tokens, *per_slot)`, for a function that takes each row for one input."""
        if self.packing is None:
            return choose(self, *per_slot)
        return self.packing.joined(choose(self.apart, *map(self.packing.apart, per_slot)))

    @cached_property
    def input_places(self) -> Int[Tensor, "batch slot"]:
        """For each slot, its input's place in the batch. A packed row holds several."""
        return self.by_input(lambda own: torch.arange(own.size, device="cpu")[:, None].expand_as(own.real))

    @cached_property
    def counted(self) -> Bool[Tensor, "batch query"]:
        """The queries that statistics average over."""
        real = self.real[:, self.past :]
        return real if self.ended is None else real & ~self.ended

    @cached_property
    def content_hash(self) -> UInt64[np.ndarray, "batch"] | None:
        """A hash of each prompt's real token ids, which seeds that input's random choices."""
        return None if self.ids is None else self.hash_of(self.ids)

    def id_digests(self) -> Int[Tensor, "batch"]:
        """Tells inputs apart in a saved result. It is 0 where the tokens have no ids."""
        hashes = np.zeros(self.size, np.uint64) if self.known_ids is None else self.hash_of(self.known_ids)
        return torch.from_numpy(hashes.view(np.int64))

    def hash_of(self, ids: Int[Tensor, "batch slot"]) -> UInt64[np.ndarray, "batch"]:
        prompt = slice(0, self.prompt)
        words = mix(self.positions[:, prompt].numpy(), ids[:, prompt].numpy())
        return (words * self.in_prompt[:, prompt].numpy()).sum(-1, dtype=np.uint64)
