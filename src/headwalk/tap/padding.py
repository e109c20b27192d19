"""Tells the padding in token ids that came without a mask. `profile` masks what this finds, and `watch` refuses it.

A run of pad tokens at either end of a row is padding. But many people pad with EOS, and a text may itself begin or
end in one such token, so for those the other rows decide.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

# Windows that are cut from a corpus begin or end in EOS far less often than this.
_SHARE_OF_PADDED_ROWS = 0.1


def _named(sources: Iterable[Any], *names: str) -> frozenset[int]:
    values = [getattr(source, f"{name}_token_id", None) for source in sources for name in names]
    ids = [token for value in values for token in (value if isinstance(value, list | tuple) else [value])]
    return frozenset(token for token in ids if isinstance(token, int))


def _runs(ids: Int[Tensor, "batch slot"], token: int) -> Int[Tensor, "batch"]:
    """How many times each row begins with the token."""
    return (ids == token).cumprod(1).sum(1)


@dataclass(frozen=True)
class PadTokens:
    """The tokens that ids may be padded with, and those with which a text may begin or end."""

    pad_ids: frozenset[int] = frozenset()
    starts: frozenset[int] = frozenset()
    ends: frozenset[int] = frozenset()
    # For a model that was trained on padding with no mask, such as SigLIP.
    reads_padding: bool = False

    @classmethod
    def of(cls, *sources: Any) -> "PadTokens":
        """From configs and tokenizers, of which any may be None."""
        marks = _named(sources, "bos", "eos")
        return cls(_named(sources, "pad", "eos"), marks | _named(sources, "decoder_start"), marks)

    def with_tokenizer(self, tokenizer: Any) -> "PadTokens":
        """A config often names no pad token, or another than the tokenizer's."""
        if self.reads_padding:
            return self
        own = PadTokens.of(tokenizer)
        return PadTokens(self.pad_ids | own.pad_ids, self.starts | own.starts, self.ends | own.ends)

    def surely_padded(self, ids: Int[Tensor, "batch slot"]) -> bool:
        """Whether a row begins or ends in what can only be padding. For ids on the CPU."""
        if not self._has_filler_at_an_end(ids):
            return False
        for rows, marks in ((ids, self.starts), (ids.flip(1), self.ends)):
            for token in self.pad_ids:
                runs = _runs(rows, token)
                if ((runs > int(token in marks)) & (runs < ids.shape[1])).any():
                    return True
        return False

    def real(self, ids: Int[Tensor, "batch slot"], bos: int | None = None) -> Bool[Tensor, "batch slot"]:
        """The slots that are not padding. `bos` is the token with which the model's texts begin, if there is one."""
        ids = ids.cpu()
        if not self._has_filler_at_an_end(ids):
            return torch.ones(ids.shape, dtype=torch.bool, device="cpu")
        before = self._pads_at_start(ids, self.starts, bos)
        after = self._pads_at_start(ids.flip(1), self.ends, None)
        slots = torch.arange(ids.shape[1], device="cpu")
        real = (slots >= before[:, None]) & (slots < ids.shape[1] - after[:, None])
        # With no text anywhere, these tokens are the text.
        return real if real.any() else ~real

    def _has_filler_at_an_end(self, ids: Int[Tensor, "batch slot"]) -> bool:
        return not self.pad_ids.isdisjoint(ids[:, :1].flatten().tolist() + ids[:, -1:].flatten().tolist())

    def _pads_at_start(
        self, ids: Int[Tensor, "batch slot"], marks: frozenset[int], added: int | None
    ) -> Int[Tensor, "batch"]:
        pads = torch.zeros(len(ids), dtype=torch.long, device="cpu")
        for token in self.pad_ids:
            runs = _runs(ids, token)
            if token not in marks:
                pads += runs
            elif runs.min() == 1 or (runs.min() > 1 and token == added):
                # Every text has one of its own.
                pads += runs - 1
            else:
                is_the_pad = runs.max() > 1 or self.pad_ids <= marks
                is_common = (runs > 0).float().mean() >= _SHARE_OF_PADDED_ROWS
                pads += runs if is_the_pad and is_common else runs * (runs > 1)
        return pads
