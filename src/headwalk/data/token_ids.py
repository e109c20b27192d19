"""Token ids that the user made: which of them are padding, and whether they begin with BOS."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.data.encoding import Encoder, bos_of
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.tap.padding import PadTokens


class TokenIds:
    """What the model and its tokenizer, if it has one, say about ids. Nothing is loaded until ids are met."""

    def __init__(self, host: Host, find_tokenizer: Callable[[], Any], bos: bool | None) -> None:
        self._host, self._find_tokenizer, self.wants_bos = host, find_tokenizer, bos

    @cached_property
    def _tokenizer(self) -> Any:
        return self._find_tokenizer()

    @cached_property
    def pad_tokens(self) -> PadTokens:
        return self._host.pad_tokens.with_tokenizer(self._tokenizer)

    @cached_property
    def bos_id(self) -> int | None:
        found = bos_of(getattr(self._host, "config", None) if self._tokenizer is None else self._tokenizer)
        if found is None and self.wants_bos:
            raise InputError(
                "bos=True, but no BOS token is known for this model. Pass a tokenizer= that has one, or put it before "
                "the ids yourself."
            )
        return found

    @cached_property
    def _usual_start(self) -> int | None:
        """BOS, if it doubles as the pad token and the host's texts begin with it."""
        if bos_of(self._tokenizer) not in self.pad_tokens.fillers:
            return None
        encoder = Encoder(self._tokenizer, None, self._host.adds_bos)
        return encoder.bos_id if encoder.adds_bos else None

    def real(self, ids: Int[Tensor, "batch slot"]) -> Bool[Tensor, "batch slot"]:
        """For ids that came with no mask."""
        return self.pad_tokens.real(ids, self._usual_start)
