"""The models and inputs that everything.py times, and the plain calls that it compares with.

Every layer of a model costs the same, so each is cut to a few. A language model's vocabulary is cut in proportion, so
that the unembedding keeps its share of the call.
"""

import copy
import re
from dataclasses import dataclass
from functools import cache

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
DISTILBERT = "distilbert/distilbert-base-uncased"


@dataclass(frozen=True)
class Size:
    layers: int
    inputs: int
    tokens: int
    edges: int


SIZES = {
    "small": Size(layers=6, inputs=4, tokens=20, edges=1_000),
    "large": Size(layers=2, inputs=1, tokens=1024, edges=80_000),
}


def random_ids(*shape: int) -> torch.Tensor:
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(0))


@cache
def gpt2(layers: int) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(GPT2, n_layer=layers)
    model.resize_token_embeddings(model.config.vocab_size * layers // 12)
    return model


@cache
def tokenizer() -> object:
    return AutoTokenizer.from_pretrained(GPT2)


def word_ids(size: Size, seed: int) -> torch.Tensor:
    """Whole words, so that their text gives the same tokens again. Every cut vocabulary has them."""
    tokens = tokenizer().convert_ids_to_tokens(range(1000, 3000))
    words = [1000 + n for n, token in enumerate(tokens) if re.fullmatch("Ġ[a-z]+", token)]
    generator = torch.Generator().manual_seed(seed)
    return torch.tensor(words)[torch.randint(len(words), (size.inputs, size.tokens), generator=generator)]


class Text:
    """A copy of GPT-2 that headwalk has not met, so that the first call on it is a true first call."""

    def __init__(self, size: Size) -> None:
        self.size, self.length = size, size.tokens
        self.model = copy.deepcopy(gpt2(size.layers))
        self.ids, self.sources = word_ids(size, seed=0), word_ids(size, seed=1)

    @property
    def inputs(self) -> list[list[int]]:
        return self.ids.tolist()

    def body(self) -> object:
        """Without the unembedding, which a statistic does not need."""
        return self.model.base_model(self.ids, use_cache=False)

    def logits(self) -> torch.Tensor:
        return self.model(self.ids, use_cache=False).logits

    def last_logits(self) -> torch.Tensor:
        return self.model(self.ids, use_cache=False, logits_to_keep=1).logits

    def backward(self) -> None:
        """As far as the embeddings, with no weight's gradient."""
        with torch.enable_grad():
            embedded = self.model.get_input_embeddings()(self.ids).detach().requires_grad_()
            logits = self.model(inputs_embeds=embedded, use_cache=False, logits_to_keep=1).logits
            torch.autograd.grad(logits[..., 0].sum(), embedded)

    def generate(self) -> object:
        prompt = self.ids[:, :-8]
        lengths = dict(max_new_tokens=8, eos_token_id=None, pad_token_id=0)
        return self.model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths)


class Encoder(Text):
    def __init__(self, size: Size) -> None:
        self.size, self.length = size, min(size.tokens, 512)
        self.model = AutoModel.from_pretrained(DISTILBERT, n_layers=size.layers)
        self.ids = word_ids(size, seed=0)[:, : self.length]

    def body(self) -> object:
        return self.model(self.ids)


class Graph:
    """Two GATv2 layers of four heads, on one graph with ten edges for each node."""

    def __init__(self, size: Size) -> None:
        from torch_geometric.nn.models import GAT

        torch.manual_seed(0)
        self.model = GAT(64, 64, num_layers=2, heads=4, v2=True).eval()
        self.x = torch.randn(size.edges // 10, 64)
        self.edge_index = torch.randint(len(self.x), (2, size.edges)).unique(dim=1)

    def body(self) -> object:
        return self.model(self.x, self.edge_index)
