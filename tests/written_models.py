"""Small models as people write them by hand, with no library's classes, and their dense float64 values."""

import copy
import math

import reference
import torch
from models import VOCAB
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, SIZE = 16, 4, 4


def causal(n):
    return torch.ones(n, n, dtype=torch.bool).tril()


def fused(q, k, v, real):
    if real is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.scaled_dot_product_attention(q, k, v, causal(q.shape[2]) & real[:, None, None])


def folded(q, k, v, real):
    """Heads in the batch dimension, and a mask of two dimensions."""
    return F.scaled_dot_product_attention(*(t.flatten(0, 1) for t in (q, k, v)), causal(q.shape[2])).view(
        q.shape
    )


def hidden(scores, real):
    seen = causal(scores.shape[-1]) if real is None else causal(scores.shape[-1]) & real[:, None, None]
    return (scores / math.sqrt(SIZE)).masked_fill(~seen, -1e9)


def spelled_out(q, k, v, real):
    return F.softmax(hidden(q @ k.transpose(-2, -1), real), dim=-1) @ v


def by_einsum(q, k, v, real):
    pattern = hidden(torch.einsum("bhid,bhjd->bhij", q, k), real).softmax(-1)
    return torch.einsum("b h i j, b j h d -> b i h d", pattern, v.transpose(1, 2)).transpose(1, 2)


STYLES = {style.__name__: style for style in (fused, folded, spelled_out, by_einsum)}


class Mixer(nn.Module):
    def __init__(self, style, groups=HEADS):
        super().__init__()
        self.mix, self.n_head, self.shared = STYLES[style], HEADS, groups
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, groups * SIZE)
        self.c, self.d = nn.Linear(WIDTH, groups * SIZE), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, real=None):
        q, k, v = (part(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for part in (self.a, self.b, self.c))
        k, v = (part.repeat_interleave(HEADS // self.shared, 1) for part in (k, v))
        return self.d(self.mix(q, k, v, real).transpose(1, 2).flatten(2))


class Cell(nn.Module):
    def __init__(self, *options):
        super().__init__()
        self.norm, self.mixer, self.mlp = nn.LayerNorm(WIDTH), Mixer(*options), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, real=None):
        x = x + self.mixer(self.norm(x), real)
        return x + self.mlp(x).tanh()


class InlineCell(Mixer):
    """A whole block in one class."""

    def __init__(self, *options):
        super().__init__(*options)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, real=None):
        return x + super().forward(self.norm(x), real)


class Small(nn.Module):
    """`order` is the cells that it runs, by number."""

    def __init__(self, style="fused", cell=Cell, order=(0, 1), groups=HEADS):
        super().__init__()
        torch.manual_seed(0)
        self.order, self.words, self.out = order, nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.cells = nn.ModuleList(cell(style, groups) for _ in set(order))
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        self.eval()

    def encode(self, idx, keep=None):
        x = self.words(idx)
        for number in self.order:
            x = self.cells[number](x, keep)
        return x

    def forward(self, idx, keep=None):
        return self.out(self.encode(idx, keep))

    def sample(self, idx, steps):
        for _ in range(steps):
            idx = torch.cat([idx, self(idx)[:, -1:].argmax(-1)], 1)
        return idx


@torch.no_grad()
def dense_layers(model, ids):
    """In the order in which they ran."""
    model, layers = copy.deepcopy(model).double(), []
    ends = reference.follow_norms(model)

    def note(mixer, x, output):
        q, k = (part(x).unflatten(-1, (-1, SIZE)).transpose(0, 1) for part in (mixer.a, mixer.b))
        scores = q @ k.repeat_interleave(HEADS // len(k), 0).mT / math.sqrt(SIZE)
        weights = reference.head_weights(mixer.c, torch.arange(mixer.c.out_features), mixer.d, HEADS)
        layers.append(
            reference.DenseLayer(
                scores.masked_fill(~causal(len(x)), -math.inf).softmax(-1),
                x,
                *weights,
                output,
                ends=ends(mixer.c),
            )
        )

    for mixer in (part for part in model.modules() if isinstance(part, Mixer)):
        seen = {}
        mixer.c.register_forward_hook(lambda _, args, out, seen=seen: seen.update(x=args[0][0]))
        mixer.d.register_forward_hook(lambda _, args, out, m=mixer, seen=seen: note(m, seen["x"], out[0]))
    model(torch.tensor([ids]))
    return layers


def statistics(model, inputs):
    return reference.stack_statistics([dense_layers(model, ids) for ids in inputs])
