"""A decoder with a key-value cache of its own, as people write one by hand. Its weights are random."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

Past = tuple[Tensor, Tensor]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.n_head, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, past: Past | None) -> tuple[Tensor, Past]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        z = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        return self.out(z.transpose(1, 2).flatten(2)), (k, v)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, past: Past | None) -> tuple[Tensor, Past]:
        written, past = self.attention(self.norm(x), past)
        x = x + written
        return x + self.mlp(x), past


class WrittenDecoder(nn.Module):
    """Of the same depth, width, heads and vocabulary as the model that `config` describes."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.words = nn.Embedding(config.vocab_size, width)
        self.places = nn.Embedding(config.max_position_embeddings, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(config.num_hidden_layers))
        self.out = nn.Linear(width, config.vocab_size)

    def forward(self, ids: Tensor, pasts: list[Past] | None = None) -> tuple[Tensor, list[Past]]:
        start = pasts[0][0].shape[2] if pasts else 0
        x, kept = self.words(ids) + self.places.weight[start : start + ids.shape[1]], []
        for number, block in enumerate(self.blocks):
            x, past = block(x, pasts[number] if pasts else None)
            kept.append(past)
        return self.out(x[:, -1:]), kept

    def decode(self, ids: Tensor, new: int) -> None:
        pasts = None
        for _ in range(new):
            logits, pasts = self(ids, pasts)
            ids = logits.argmax(-1)
