"""Which token an edit aims at."""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt64
from torch import Tensor
from torch.nn.functional import pad

from headwalk.edits.plan import Place
from headwalk.engine.sinks import key_scores
from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import AttentionCall, Tokens
from headwalk.record.hashing import mix
from headwalk.record.transforms import require_no_transform
from headwalk.select.selection import Lookup, Selection
from headwalk.tap import Forward

_NAMED_TARGETS = ("first", "sink", "random", "virtual")


@dataclass(frozen=True, repr=False)
class Target:
    """One of `_NAMED_TARGETS`, or a selection, whose listed positions must be in the prompt."""

    choice: str | Selection

    @classmethod
    def parse(cls, value: Any) -> "Target":
        if isinstance(value, cls):
            return value
        if not isinstance(value, str):
            return cls(Selection.parse(value, "target"))
        try:
            return cls(value if value in _NAMED_TARGETS else Selection.parse(value, "target"))
        except InputError:
            raise InputError(
                f"target is 'first', 'sink', 'random', 'virtual', a position, a [batch, pos] mask or a selector "
                f"such as 'image' or hw.matching(text), not {value!r}."
            ) from None

    def __repr__(self) -> str:
        return repr(self.choice)

    def slots(
        self, forward: Forward, tokens: Tokens, seed: int, lookups: set[Lookup]
    ) -> Bool[Tensor, "batch slot"]:
        """Where the target is. For any target but "sink", which needs the layer's attention."""
        if isinstance(self.choice, Selection):
            self.choice.require_in_range(tokens.as_finished)
            return self.choice.within(tokens, lookups)
        if self.choice == "first":
            return tokens.positions == 0
        if self.choice == "virtual":
            return _virtual_nodes(tokens)
        whole = tokens.whole or tokens
        return whole.by_input(partial(self._random, forward, seed))[:, tokens.slots_in_whole]

    def _random(self, forward: Forward, seed: int, tokens: Tokens) -> Bool[Tensor, "batch slot"]:
        require_no_transform("A random target")
        later = tokens.real & (tokens.positions > 0)
        later[:, tokens.prompt :] = False
        if not later.any(-1).all():
            raise InputError("A random target is never the first token, and an input has no other.")
        return random_slots(later, input_hashes(forward, tokens), seed)

    def keys(self, place: Place, call: AttentionCall, seed: int) -> Bool[Tensor, "batch key"]:
        """The same among a call's keys. A sink chosen on the prompt stays."""
        tokens, forward, owner = call.key_tokens, place.forward, (place.plan, place.layer)
        if self.choice == "random" and call.source_tokens is not None and tokens.graph is None:
            raise InputError(
                "Cross-attention cannot find the encoder's random token. Pass a position or a mask."
            )
        if self.choice != "sink":
            return self.slots(forward, tokens, seed, place.plan.lookups)[:, call.first_key_slot :]
        if owner not in forward.memory:
            if call.tokens.past:
                raise UnsupportedModelError(
                    "The sink is chosen on the prompt, but this cache was filled outside the block. Run the "
                    "prompt inside it, or pass a position or a mask."
                )
            by_head = key_scores(call.attention, call.attention.visibility.query_real)
            scores = pad(by_head.mean(1).cpu(), (call.first_key_slot, 0))
            forward.memory[owner] = tokens.by_input(highest_slots, scores)
        sink = forward.memory[owner]
        return pad(sink, (0, tokens.slots - sink.shape[1]))[:, call.first_key_slot :]


def highest_slots(tokens: Tokens, scores: Float[Tensor, "batch slot"]) -> Bool[Tensor, "batch slot"]:
    return torch.arange(tokens.slots, device="cpu") == scores.argmax(-1, keepdim=True)


def input_hashes(forward: Forward, tokens: Tokens) -> UInt64[np.ndarray, "batch"]:
    """A hash of each prompt, whatever batch it is in. It seeds that input's random choices."""
    # An image's features round differently in each batch, so ids stand in.
    if tokens.outer_ids is not None and tokens.images is not None and tokens.images.placeholders:
        return tokens.hash_of(tokens.outer_ids)
    if tokens.content_hash is not None:
        return tokens.content_hash
    if tokens.past:
        raise UnsupportedModelError(
            "A random token is seeded by the prompt, which this block has not seen. Run the prompt inside "
            "the block, or pass a position or a mask."
        )
    content, packing = forward.inputs.content, forward.packing
    if content is not None and packing is not None and content.shape[:2] == packing.shape:
        content = packing.apart(content)
    if content is None or len(content) != tokens.size:
        raise UnsupportedModelError(
            "A random token is seeded by its input, but the model's arguments hold no tensor with a row "
            "for each input. Pass a position or a mask."
        )
    rows = content.detach().float().cpu()
    by_token = rows.ndim == 3 and rows.shape[1] == tokens.slots
    parts = (row[real] if by_token else row for row, real in zip(rows, tokens.real, strict=True))
    return np.array([zlib.crc32(part.numpy().tobytes()) for part in parts], dtype=np.uint64)


def random_slots(
    eligible: Bool[Tensor, "batch slot"], hashes: np.ndarray, seed: int
) -> Bool[Tensor, "batch slot"]:
    """One eligible slot in each row, uniformly, as a function of that input's hash alone."""
    draw = mix(seed, hashes) % eligible.sum(-1).clamp(min=1).numpy().astype(np.uint64)
    return eligible & (eligible.cumsum(-1) - 1 == torch.from_numpy(draw.astype(np.int64))[:, None])


def _virtual_nodes(tokens: Tokens) -> Bool[Tensor, "batch slot"]:
    """Those that the model adds, or else PyG's VirtualNode, which comes last and is linked to every other."""
    if tokens.graph is not None and tokens.graph.added != (0, 0):
        return tokens.real & ~tokens.given_nodes
    last = tokens.positions == tokens.prompt_lengths[:, None] - 1
    edges = None if tokens.graph is None else tokens.graph.edges
    inputs, others = (tokens.real & ~last).nonzero().T
    if edges is None or not edges.pairs.find(inputs, others, tokens.prompt_lengths[inputs] - 1)[1].all():
        raise InputError(
            "target='virtual' needs a model that adds a graph token, or graphs whose last node has an edge to every "
            "other, as T.VirtualNode gives."
            if tokens.graph is not None
            else "target='virtual' needs the model's arguments to show the graphs. For padded tensors, give the "
            "token's position, such as 0."
        )
    return last
