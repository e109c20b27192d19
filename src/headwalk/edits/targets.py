"""The words that `target=` takes beyond those of any selection: "first", "sink", "random" and "virtual".

Each is a `Selection`. The first and the last need only the tokens. "sink" needs the layer's attention, and "random"
needs the model's inputs, which seed it so that an input gets the same token in whatever batch it runs.
"""

import zlib

import numpy as np
import torch
from jaxtyping import UInt64
from torch.nn.functional import pad

from headwalk.engine.sinks import key_scores, top_tokens
from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import Tokens
from headwalk.record.autograd import require_no_transform
from headwalk.record.facts import Fact
from headwalk.record.hashing import mix
from headwalk.select import Running, Selection, Slots, Word
from headwalk.tap import Forward


class _First(Word):
    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        return tokens.positions == 0


class _Sink(Word):
    """Each layer's most-attended key, over all of its heads. The one chosen on the prompt stays while decoding."""

    def within(self, tokens: Tokens, lookups: set[Fact], running: Running | None = None) -> Slots:
        if running is None or running.call is None or running.kept is None:
            return super().within(tokens, lookups)
        call = running.call
        lifetime, start = running.forward.lifetime, running.forward.cache.start
        if lifetime not in running.kept:
            rows = call.attention.visibility.query_real & call.tokens.in_prompt[:, call.tokens.past :]
            if call.tokens.past and not (start.opens_inputs and call.tokens.new > 1):
                raise UnsupportedModelError(
                    "The sink is chosen on the prompt, but this cache was filled outside the block. Run the "
                    "prompt inside it, or pass a position or a mask."
                )
            by_head = key_scores(call.attention, rows)
            scores = call.by_slot(by_head.mean(1))
            running.kept[lifetime] = tokens.by_input(
                lambda own, part: top_tokens(part, own.in_prompt), scores
            )
        sink = running.kept[lifetime]
        if tokens.prompt_rows is not None:
            sink = sink[tokens.prompt_rows]
        return pad(sink, (0, tokens.slots - sink.shape[1]))


class _Random(Word):
    """Any token of the prompt but the first. It is the same in every layer."""

    def within(self, tokens: Tokens, lookups: set[Fact], running: Running | None = None) -> Slots:
        if running is None:
            return super().within(tokens, lookups)
        if running.call is not None and running.call.source_tokens is not None and tokens.graph is None:
            raise InputError(
                "Cross-attention cannot find the encoder's random token. Pass a position or a mask."
            )
        require_no_transform("A random target")

        def draw(own: Tokens) -> Slots:
            later = own.in_prompt & (own.positions > 0)
            if not later.any(-1).all():
                raise InputError("A random target is never the first token, and an input has no other.")
            return random_slots(later, input_hashes(running.forward, own), running.seed)

        whole = tokens.whole or tokens
        return whole.by_input(draw)[:, tokens.slots_in_whole]


class _Virtual(Word):
    """The nodes that the model adds, or else PyG's VirtualNode, which comes last and is linked to every other."""

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        graph = tokens.graph
        if graph is None:
            raise InputError(
                "target='virtual' needs the model's arguments to show the graphs. For padded tensors, give the "
                "token's position, such as 0."
            )
        if graph.added != (0, 0):
            return tokens.real & ~tokens.given_nodes
        to_last = tokens.lengths_by_slot - 1 - tokens.positions
        last = to_last == 0
        inputs, others = (tokens.real & ~last).nonzero().T
        senders = others + to_last[inputs, others]
        if graph.edges is None or not graph.edges.pairs.find(inputs, others, senders)[1].all():
            raise InputError(
                "target='virtual' needs a model that adds a graph token, or graphs whose last node has an edge to "
                "every other, as T.VirtualNode gives."
            )
        return last


FIRST = _First("first")
SINK = _Sink("sink")
RANDOM = _Random("random")
VIRTUAL = _Virtual("virtual")
TARGET_WORDS: dict[str, Selection] = {target.word: target for target in (FIRST, SINK, RANDOM, VIRTUAL)}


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
    content = forward.inputs.content
    packing = forward.packing
    if content is not None and packing is not None and content.shape[:2] == packing.shape:
        content = packing.apart(content)
    if content is None or len(content) != tokens.size:
        raise UnsupportedModelError(
            "A random token is seeded by its input, but the model's arguments hold no tensor with a row "
            "for each input. Pass a position or a mask."
        )
    rows = content.detach().float().cpu()
    parts = list(rows)
    if rows.ndim == 3 and rows.shape[1] == tokens.slots:
        parts = [row[real] for row, real in zip(rows, tokens.real, strict=True)]
    return np.array([zlib.crc32(part.numpy().tobytes()) for part in parts], dtype=np.uint64)


def random_slots(eligible: Slots, hashes: UInt64[np.ndarray, "batch"], seed: int) -> Slots:
    """One eligible slot in each row, uniformly, as a function of that input's hash alone."""
    draw = mix(seed, hashes) % eligible.sum(-1).clamp(min=1).numpy().astype(np.uint64)
    return eligible & (eligible.cumsum(-1) - 1 == torch.from_numpy(draw.astype(np.int64))[:, None])
