"""A small decoder with its own cache, in each way that people write one, and its dense float64 values.

Every style answers `model(ids, start, past)` with the logits and a `past` for the next call.
"""

import copy
import math

import reference
import torch
from models import VOCAB
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, GROUPS, SIZE = 16, 4, 2, 4
LONGEST, SINKS, WINDOW = 24, 2, 7


class Passed(nn.Module):
    """The caller keeps each layer's keys and values, as a tuple."""

    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.n_head = is_fused, HEADS
        self.wq, self.wo = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.wk, self.wv = nn.Linear(WIDTH, GROUPS * SIZE), nn.Linear(WIDTH, GROUPS * SIZE)

    def forward(self, x, start, past):
        q, k, v = (part(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for part in (self.wq, self.wk, self.wv))
        k, v, mask = self.with_cached(k, v, start, past)
        keys, values = (part.repeat_interleave(HEADS // GROUPS, 1) for part in (k, v))
        if self.is_fused:
            z = F.scaled_dot_product_attention(q, keys, values, mask)
        else:
            scores = q @ keys.transpose(-2, -1) / math.sqrt(SIZE)
            z = F.softmax(scores if mask is None else scores.masked_fill(~mask, -math.inf), dim=-1) @ values
        return self.wo(z.transpose(1, 2).flatten(2)), (k, v)

    def with_cached(self, k, v, start, past):
        new = k.shape[2]
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        return k, v, causal(new, k.shape[2])

    @staticmethod
    def sees(query, key):
        """Which keys a decoding step still finds in the cache."""
        return key <= query


def causal(new, keys):
    return None if new == 1 else torch.ones(new, keys, dtype=torch.bool).tril(keys - new)


class Grown(Passed):
    """Buffers on the module, which grow."""

    def __init__(self, is_fused):
        super().__init__(is_fused)
        self.register_buffer("cache_k", None, persistent=False)
        self.register_buffer("cache_v", None, persistent=False)

    def with_cached(self, k, v, start, past):
        past = (self.cache_k, self.cache_v) if start else None
        self.cache_k, self.cache_v, mask = super().with_cached(k, v, start, past)
        return self.cache_k, self.cache_v, mask


class Sliced(Passed):
    """Allocated once, written in place, and read as far as it is filled. As in Llama's own code."""

    def __init__(self, is_fused):
        super().__init__(is_fused)
        self.register_buffer("cache_k", torch.zeros(2, LONGEST, GROUPS, SIZE), persistent=False)
        self.register_buffer("cache_v", torch.zeros(2, LONGEST, GROUPS, SIZE), persistent=False)

    def write(self, k, v, places):
        self.cache_k[: len(k), places], self.cache_v[: len(k), places] = k.transpose(1, 2), v.transpose(1, 2)
        return self.cache_k[: len(k)].transpose(1, 2), self.cache_v[: len(k)].transpose(1, 2)

    def with_cached(self, k, v, start, past):
        end = start + k.shape[2]
        k, v = self.write(k, v, slice(start, end))
        return k[:, :, :end], v[:, :, :end], causal(end - start, end)


class FullWidth(Sliced):
    """Read whole, under a mask that hides what is not filled. As in gpt-fast."""

    def with_cached(self, k, v, start, past):
        places = torch.arange(start, start + k.shape[2])
        return *self.write(k, v, places), torch.arange(LONGEST) <= places[:, None]


class Sliding(Passed):
    """Only the latest tokens."""

    def with_cached(self, k, v, start, past):
        return super().with_cached(k, v, start, past and [part[:, :, 1 - WINDOW :] for part in past])

    @staticmethod
    def sees(query, key):
        return (key <= query) & (query - key < WINDOW)


class Rolling(Sliced):
    """A ring, in which each token takes the place of the oldest. As in Mistral's own code."""

    def with_cached(self, k, v, start, past):
        end = start + k.shape[2]
        k, v = self.write(k, v, torch.arange(start, end) % WINDOW)
        return k[:, :, : min(end, WINDOW)], v[:, :, : min(end, WINDOW)], causal(end - start, end)


class Streaming(Passed):
    """The first tokens and the latest, as in StreamingLLM."""

    def with_cached(self, k, v, start, past):
        if past is not None and past[0].shape[2] >= WINDOW:
            past = [torch.cat([part[:, :, :SINKS], part[:, :, SINKS + 1 :]], 2) for part in past]
        return super().with_cached(k, v, start, past)

    @staticmethod
    def sees(query, key):
        return (key <= query) & ((key < SINKS) | (query - key < WINDOW - SINKS))


STYLES = {style.__name__: style for style in (Passed, Grown, Sliced, FullWidth, Sliding, Rolling, Streaming)}


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm, self.attention, self.mlp = nn.LayerNorm(WIDTH), attention, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, start, past):
        written, past = self.attention(self.norm(x), start, past)
        x = x + written
        return x + self.mlp(x).tanh(), past


class Decoder(nn.Module):
    def __init__(self, style, is_fused=True):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(Block(STYLES[style](is_fused)) for _ in range(2))
        self.out = nn.Linear(WIDTH, VOCAB)
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        self.eval()

    def forward(self, idx, start=0, past=None):
        x = self.words(idx) + self.places.weight[start : start + idx.shape[1]]
        kept = []
        for block, own in zip(self.blocks, past or [None] * len(self.blocks), strict=True):
            x, own = block(x, start, own)
            kept.append(own)
        return self.out(x), kept if type(self.blocks[0].attention) in (Passed, Sliding, Streaming) else None

    def read(self, idx, sizes):
        """The logits of `idx`, given in calls of these sizes."""
        start, past, logits = 0, None, []
        for part in idx.split(sizes, 1):
            own, past = self(part, start, past)
            start += part.shape[1]
            logits.append(own)
        return torch.cat(logits, 1)


@torch.no_grad()
def dense_run(model, ids, hidden=lambda query, key: key < 0):
    """The logits and the layers of one text, with no cache. `hidden` gives the edges that an edit masks."""
    model, layers = copy.deepcopy(model).double(), []
    ends = reference.follow_norms(model)
    query, key = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    stream = model.words(torch.tensor([ids]))[0] + model.places.weight[: len(ids)]
    for block in model.blocks:
        own, x = block.attention, block.norm(stream[None])[0]
        q, k, v = (part(x).unflatten(-1, (-1, SIZE)).transpose(0, 1) for part in (own.wq, own.wk, own.wv))
        k, v = (part.repeat_interleave(HEADS // GROUPS, 0) for part in (k, v))
        seen = own.sees(query, key)
        A = (q @ k.mT / math.sqrt(SIZE)).masked_fill(~seen | hidden(query, key), -math.inf).softmax(-1)
        output = own.wo((A @ v).transpose(0, 1).flatten(1))
        weights = reference.head_weights(own.wv, torch.arange(GROUPS * SIZE), own.wo, HEADS)
        layers.append(reference.DenseLayer(A, x, *weights, output, mask=seen, ends=ends(own.wv)))
        stream = stream + output
        stream = stream + block.mlp(stream).tanh()
    return model.out(stream), layers
