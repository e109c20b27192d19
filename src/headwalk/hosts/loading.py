"""Loads a transformers model or tokenizer from a hub name or a folder."""

import os
from pathlib import Path
from typing import Any

import torch

from headwalk.errors import FileError

# With no vocabulary file to read, transformers returns a tokenizer that knows only its special tokens.
_SMALLEST_VOCABULARY = 8


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__


def load_model(source: str | Path, device: str | None = None, dtype: str | None = None) -> torch.nn.Module:
    """On a GPU if there is one, in the saved dtype; otherwise on the CPU in fp32, which is faster there."""
    import transformers

    gpus = torch.cuda.device_count()
    device = device or (f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu")
    dtype = dtype or ("float32" if device == "cpu" else "auto")
    try:
        config = transformers.AutoConfig.from_pretrained(str(source))
        saved_as = (config.architectures or [""])[0]
        loader = getattr(transformers, saved_as, None) or transformers.AutoModel
        return loader.from_pretrained(str(source), dtype=dtype).to(device).eval()
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise FileError(
            f"Cannot load the model {str(source)!r} on {device}. It must be a Hugging Face name or a folder "
            f"with config.json and weights. ({_first_line(error)})"
        ) from error


def load_tokenizer(source: str) -> Any:
    """The tokenizer saved with a model, or None if there is none."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError, TypeError):
        return None
    return tokenizer if len(tokenizer) >= _SMALLEST_VOCABULARY else None


def silence_transformers() -> None:
    """For the command line, where loading reports would bury the result."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
