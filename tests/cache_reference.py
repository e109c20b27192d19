"""Eager float64 attention on a cache that has a history. Imports nothing from headwalk.

A `Twin` is a float64 copy of a model. Its `Held` cache has a shadow, which is a cache of the same class whose values
are slot numbers. Whatever is done to one is done to the other, so the shadow says which token each key is, in each
layer, row and KV head. Attention is spread over all of a row's slots, with zeros at the evicted ones. From there on,
the dense definitions of the other references apply.
"""

import copy
from dataclasses import dataclass, field, replace

import head_reference
import numpy as np
import reference
import torch
from transformers import AttentionInterface, DynamicCache


def _attention(module, q, k, v, mask, **options):
    return module.attend_to_slots(module.layer_idx, q, k, v, options), None


AttentionInterface.register("by_slot", _attention)


@dataclass(frozen=True)
class Seen:
    """What one token did in one layer. Its keys are the real tokens up to itself."""

    A: torch.Tensor  # [head, key]
    visible: torch.Tensor  # [head, key], before any edit
    x: torch.Tensor
    stream: torch.Tensor  # what the pre-norm read
    output: torch.Tensor  # after W_O


@dataclass(eq=False)
class Token:
    id: int
    is_real: bool = True
    is_generated: bool = False
    # If generate stopped after it: the id that it wrote next, and never read.
    unread: int | None = None
    layers: list[Seen] = field(default_factory=list)


class Text:
    """A row's real tokens, as the functions that choose among them see them."""

    def __init__(self, tokens):
        self.tokens = [token for token in tokens if token.is_real]
        self.positions = torch.arange(len(self.tokens))
        self.ids = torch.tensor([token.id for token in self.tokens])
        self.generated = torch.tensor([token.is_generated for token in self.tokens])
        self.gaps = self.positions[:, None] - self.positions

    def at(self, *positions):
        return torch.isin(self.positions, torch.tensor(positions))


@dataclass
class Held:
    """A float64 cache, its shadow, and each row's tokens by slot, evicted ones included."""

    cache: DynamicCache
    shadow: DynamicCache
    rows: list[list[Token]]

    def change(self, operation):
        """`operation` takes a cache, and returns it or another."""
        self.cache, self.shadow = operation(self.cache), operation(self.shadow)

    def copy(self):
        return Held(copy.deepcopy(self.cache), copy.deepcopy(self.shadow), [list(row) for row in self.rows])

    def slots(self, layer):
        """[batch, KV head, key]"""
        return self.shadow.layers[layer].values[..., 0].long()

    @property
    def real(self):
        return torch.tensor([[token.is_real for token in row] for row in self.rows])


def edited_attention(scores, v, edits, text, new):
    """One row's pattern and values.

    An edit is a dict, whose `edges` takes a `Text` and gives [query, key]. It gets the entry `has_acted` once one of
    those edges is there.
    """

    def edges(edit):
        chosen = torch.zeros_like(scores, dtype=torch.bool)
        chosen[edit.get("heads", slice(None))] = edit["edges"](text).expand_as(text.gaps)[-new:]
        if (chosen & is_there).any():
            edit["has_acted"] = True
        return chosen

    is_there = scores.isfinite()
    for edit in edits:
        if edit["kind"] == "temperature":
            scores = torch.where(edges(edit), scores / edit["t"], scores)
        elif edit["kind"] == "scale":
            scores = torch.where(edges(edit), scores + np.log(edit["factor"]), scores)
        elif edit["kind"] == "bias":
            scores = scores + edit["bias"](text)[-new:]
        elif edit["kind"] == "renormalize":
            narrowed = scores.masked_fill(edges(edit), -torch.inf)
            scores = torch.where(narrowed.isfinite().any(-1, keepdim=True), narrowed, scores)
        elif edit["kind"] == "values":
            v = v * edit["factors"](text)[:, None]
    A = scores.softmax(-1)
    for edit in edits:
        if edit["kind"] == "drop":
            A = A.masked_fill(edges(edit), 0)
    return A, v


class Twin:
    def __init__(self, model):
        self.model = reference.in_float64(model)
        self.model.set_attn_implementation("by_slot")
        self.projections = reference.projections(self.model)
        self.ends = reference.follow_norms(self.model)
        self._states = {}
        for value, _, out in self.projections:
            value.register_forward_hook(lambda module, args, _: self._states.update({module: args[0]}))
            out.register_forward_hook(lambda module, _, result: self._states.update({module: result}))
        for module in self.model.modules():
            module.attend_to_slots = self._attend

    def run(self, held, tokens, position_ids=None, edits=()):
        """The logits of one call. `tokens` has each row's new ones, which are told what they did."""
        self._held, self._edits, self._patterns = held, edits, []
        for row, new in zip(held.rows, tokens, strict=True):
            row.extend(new)
        ids = torch.tensor([[token.id for token in row] for row in tokens])
        logits = self.model(ids, past_key_values=held.cache, position_ids=position_ids).logits
        for (value, _, out), patterns in zip(self.projections, self._patterns, strict=True):
            stream = self.ends(value).pre.state.unflatten(0, ids.shape)
            for row, (A, visible) in enumerate(patterns):
                real = [(index, token) for index, token in enumerate(tokens[row]) if token.is_real]
                for query, (index, token) in enumerate(real):
                    keys = slice(A.shape[2] - len(real) + query + 1)
                    x, output = self._states[value][row, index], self._states[out][row, index]
                    token.layers.append(
                        Seen(A[:, query, keys], visible[:, query, keys], x, stream[row, index], output)
                    )
        return logits

    def _attend(self, layer, q, k, v, options):
        held, (batch, heads, new, size) = self._held, q.shape
        width = len(held.rows[0])
        numbers = torch.arange(width - new, width).double()[:, None].expand(batch, k.shape[1], new, 2)
        slots = held.shadow.update(numbers, numbers, layer)[1][..., 0].long()
        k, v, slots = (part.repeat_interleave(heads // part.shape[1], 1) for part in (k, v, slots))
        # The host's masks go by a key's index in the cache, whichever token it is.
        back = torch.arange(k.shape[2])[-new:, None] - torch.arange(k.shape[2])
        hidden = (back < 0) | (back >= (options.get("sliding_window") or torch.inf))
        scores = (q @ k.mT * (options.get("scaling") or size**-0.5)).masked_fill(hidden, -torch.inf)
        scores = q.new_full((batch, heads, new, width), -torch.inf).scatter(
            3, slots[:, :, None].expand_as(scores), scores
        )
        v = v.new_zeros(batch, heads, width, v.shape[3]).scatter(2, slots[..., None].expand_as(v), v)
        edits = [edit for edit in self._edits if layer in edit.get("layers", [layer])]
        z, patterns = v.new_zeros(batch, new, heads, v.shape[3]), []
        for row, real in enumerate(held.real):
            own = scores[row][:, real[-new:]][:, :, real]
            A, values = edited_attention(own, v[row][:, real], edits, Text(held.rows[row]), own.shape[1])
            z[row, real[-new:]] = (A @ values).transpose(0, 1)
            patterns.append((A, own.isfinite()))
        self._patterns.append(patterns)
        return z

    def dense_layers(self, text):
        """Each layer as if the text had run in one call. Its `mask` has an axis of heads."""
        layers = []
        for number, (value, columns, out) in enumerate(self.projections):
            seen = [token.layers[number] for token in text.tokens]
            A, visible = (
                torch.nn.utils.rnn.pad_sequence([getattr(own, name).T for own in seen]).permute(2, 1, 0)
                for name in ("A", "visible")
            )
            x, stream, output = (
                torch.stack([getattr(own, name) for own in seen]) for name in ("x", "stream", "output")
            )
            ends = self.ends(value)
            pre = replace(ends.pre, state=stream)
            ends = replace(ends, pre=pre, value=pre, post=ends.post and replace(ends.post, state=output))
            weights = reference.head_weights(value, columns, out, len(A))
            layers.append(reference.DenseLayer(A, x, *weights, output, mask=visible, ends=ends))
        return layers


# Each statistic below takes a layer, the one before it, the `Text` and the rows that count.


def sinks(layer, previous, text, rows):
    A = layer.A[:, rows]
    scores, chance = A.mean(1), _uniform(layer, rows).mean(1)
    return {
        "first_token_score": scores[:, 0],
        "first_token_chance": chance[:, 0].mean(),
        "sink_score": scores.amax(1),
        "sink_rate": (scores > (1.5 * chance).clamp(min=0.3)).double().mean(0).max(),
        "peak_share": len(text.tokens) * scores.mean(0).max(),
        "entropy": -torch.xlogy(A, A).sum(-1).mean(-1),
        "row_mass": A.sum(-1).mean(-1),
    }


def received(layer, previous, text, rows):
    return head_reference.received(layer.A, layer.mask, rows)


def attention_to(spans):
    def measure(layer, previous, text, rows):
        positions = [text.positions[span(text)].tolist() for span in spans]
        return {
            key: part[..., rows].mean(-1) for key, part in head_reference.span_rows(layer, positions).items()
        }

    return measure


def head_roles(layer, previous, text, rows):
    same = text.ids[:, None] == text.ids
    follows = torch.nn.functional.pad(same, (1, -1))
    roles = {
        "previous_token_score": text.gaps == 1,
        "duplicate_token_score": same & (text.gaps > 0),
        "induction_score": follows & (text.gaps >= 0),
    }
    A = layer.A[:, rows]
    return {key: (A * role[rows]).sum((1, 2)) / A.sum((1, 2)) for key, role in roles.items()}


def walk(layer, previous, text, rows):
    own = layer.A.mean(0)[rows].flatten()
    cosine = (
        np.nan if previous is None else torch.cosine_similarity(own, previous.A.mean(0)[rows].flatten(), 0)
    )
    return {"walk_norm": own.norm(), "walk_drift": 1 - cosine}


def _of_transports(keys):
    def measure(layer, previous, text, rows):
        values = reference.layer_statistics(layer, rows=rows, threshold=0.3)
        return {key: values[key] for key in keys}

    return measure


transport, energy = _of_transports(reference.TRANSPORT), _of_transports(reference.ENERGY)


def contribution(layer, previous, text, rows):
    sizes = torch.einsum("hij,hjd->ijd", layer.A[:, rows], head_reference.messages(layer)).norm(dim=-1)
    return {"first_token_contribution": sizes[:, 0].sum() / sizes.sum()}


def head_writes(layer, previous, text, rows):
    return head_reference.writes(layer, rows)


def _uniform(layer, rows):
    visible = layer.mask[:, rows].double()
    return visible / visible.sum(-1, keepdim=True)


def distance(layer, previous, text, rows):
    A, gaps = layer.A[:, rows], text.gaps[rows]

    def mean(A, first_key=0):
        return (A * gaps)[..., first_key:].sum((1, 2)) / A[..., first_key:].sum((1, 2))

    return {
        "mean_distance": mean(A),
        "distance_without_first": mean(A, 1),
        "distance_chance": mean(_uniform(layer, rows)),
    }


def coverage(budgets, sinks):
    def measure(layer, previous, text, rows):
        A, largest = layer.A[:, rows], layer.A[:, rows].sort(descending=True).values
        windows = torch.stack([(text.positions < sinks) | (text.gaps[rows] < n - sinks) for n in budgets])
        return {
            "window_mass": (A[:, None] * windows).sum(-1).mean(-1),
            "top_mass": torch.stack([largest[..., :n].sum(-1).mean(-1) for n in budgets], 1),
            "far_chance": (_uniform(layer, rows)[:, None] * ~windows).sum(-1).mean(-1),
        }

    return measure


def measured(statistic, layers, text, rows):
    """Arrays [layer, ...] by key."""
    table = [
        statistic(layer, previous, text, rows)
        for layer, previous in zip(layers, [None, *layers], strict=False)
    ]
    return {key: np.array([np.asarray(values[key]) for values in table]) for key in table[0]}
