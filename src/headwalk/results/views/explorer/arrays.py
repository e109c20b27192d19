"""Tensors as text for the page. `assets/explorer/arrays.js` reads them back, with nothing lost."""

import base64

import numpy as np
import torch
from torch import Tensor

Packed = dict[str, str]


def _packed(kind: str, array: np.ndarray) -> Packed:
    return {"kind": kind, "bytes": base64.b64encode(array.tobytes()).decode()}


def float_size(tensor: Tensor) -> int:
    return 2 if tensor.dtype == torch.bfloat16 else 4


def floats(tensor: Tensor) -> Packed:
    array = tensor.detach().cpu().float().contiguous().numpy().astype("<f4", copy=False)
    # A bfloat16 is the upper half of its float32.
    return (
        _packed("bfloat16", array.view("<u2")[..., 1::2])
        if float_size(tensor) == 2
        else _packed("float32", array)
    )


def counts(tensor: Tensor) -> Packed:
    array = tensor.cpu().numpy()
    return (
        _packed("uint16", array.astype("<u2"))
        if array.max() < 2**16
        else _packed("uint32", array.astype("<u4"))
    )


def bits(tensor: Tensor) -> Packed:
    return _packed("bits", np.packbits(tensor.cpu().numpy(), bitorder="little"))
