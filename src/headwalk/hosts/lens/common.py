"""What TransformerLens's two kinds of model have in common."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.base import Folding
from headwalk.tap.generate_call import Generation, follow, token_ids


def _generation(model: Any, options: dict) -> Generation:
    eos = options.get("eos_token_id")
    for source in (model.cfg, model.tokenizer):
        eos = getattr(source, "eos_token_id", None) if eos is None else eos
    return Generation(
        eos=token_ids(eos) if options.get("stop_at_eos", True) else (),
        cached=options.get("use_past_kv_cache", True)
        and getattr(getattr(model, "adapter", None), "supports_kv_cache", True),
        custom_stopping=bool(options.get("stopping_criteria") or options.get("stop_strings")),
    )


def follow_generate(model: Any, stack: ExitStack) -> None:
    for method in ("generate", "generate_stream"):
        stack.enter_context(follow(model, method, partial(_generation, model)))


@torch.no_grad()
def folding_of(folded_norms: bool, W_O: Tensor, b_V: Tensor, b_O: Tensor, had_value_bias: bool) -> Folding:
    """What weight processing did, from its traces: TransformerLens does not record its options."""
    centred = W_O.float().mean(-1).abs().max() <= 1e-2 * W_O.float().std() / W_O.shape[-1] ** 0.5
    changes = {
        Folding.NORMS_FOLDED: folded_norms,
        Folding.OUTPUTS_CENTRED: centred,
        Folding.VALUE_BIASES_FOLDED: (had_value_bias or folded_norms) and not b_V.any() and b_O.any(),
    }
    return Folding(sum(change.value for change, made in changes.items() if made))


def factored_matrix(left: Tensor, right: Tensor) -> Any:
    try:
        from transformer_lens import FactoredMatrix
    except ImportError as error:
        raise UnsupportedModelError(
            "FactoredMatrix needs TransformerLens: pip install transformer-lens."
        ) from error
    return FactoredMatrix(left, right)
