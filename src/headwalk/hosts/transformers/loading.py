"""Loads a transformers model from a hub name or a folder, and the tokenizer or processor that was saved with one.

transformers fails in many ways, and fills missing weights with random numbers. Each of those becomes one `FileError`
that names the cause.
"""

import os
import re
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError

from headwalk.engine.sweep import is_out_of_memory
from headwalk.errors import FileError
from headwalk.hosts.refusals import require_transformers

# With no vocabulary file to read, transformers returns a tokenizer that knows only its special tokens.
_SMALLEST_VOCABULARY = 8
# By model, and then by its name or path. Selectors ask at every call, and loading takes most of a second.
_TOKENIZERS: WeakKeyDictionary[torch.nn.Module, dict[str, Any]] = WeakKeyDictionary()
_PROCESSORS: WeakKeyDictionary[torch.nn.Module, dict[str, Any]] = WeakKeyDictionary()


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__


def _causes(error: BaseException | None) -> list[Any]:
    """transformers wraps what went wrong in errors of its own."""
    return [] if error is None else [error, *_causes(error.__cause__ or error.__context__)]


def _why_not_loaded(error: Exception, source: str, device: str) -> str:
    from huggingface_hub import errors, is_offline_mode

    def is_from(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in _causes(error))

    if any(map(is_out_of_memory, _causes(error))):
        return f"There is not enough memory for it on {device}. Use a smaller dtype, another device or a smaller model."
    if is_from(errors.GatedRepoError):
        return "It is gated. Accept its terms on the Hugging Face hub, and log in with `hf auth login`."
    if is_from(errors.RepositoryNotFoundError, errors.HFValidationError):
        return "There is no such folder, and no such public model on the Hugging Face hub."
    if is_from(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError):
        why = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the Hugging Face hub cannot be reached"
        return (
            f"It is neither a folder nor in the cache, and {why}. Go online, or name a folder that holds it."
        )
    if is_from(SafetensorError, EOFError):
        return f"Its files are damaged or cut short. Copy or download the whole weights again. ({_first_line(error)})"
    if Path(source).is_dir() and not (Path(source) / "config.json").is_file():
        return "The folder has no config.json."
    return f"Loading it on {device} failed: {_first_line(error)}"


def load_model(
    source: str | Path, device: str | None = None, dtype: str | None = None, needs_head: bool = False
) -> torch.nn.Module:
    """On a GPU if there is one, in the saved dtype; otherwise on the CPU in fp32, which is faster there."""
    require_transformers()
    import transformers

    if (Path(source) / "adapter_config.json").is_file() and not (Path(source) / "config.json").exists():
        raise FileError(
            f"{str(source)!r} holds only a PEFT adapter. Load it yourself, as with peft.AutoPeftModelForCausalLM, and "
            "pass the model."
        )
    gpus = torch.cuda.device_count()
    if not device:
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu"
    if not dtype:
        dtype = "float32" if device == "cpu" else "auto"
    try:
        config = transformers.AutoConfig.from_pretrained(str(source))
        saved_as = (config.architectures or [""])[0]
        loader = getattr(transformers, saved_as, None) or transformers.AutoModel
        model, loading = loader.from_pretrained(str(source), dtype=dtype, output_loading_info=True)
        model = model.to(device).eval()
    except Exception as error:
        # Each library under from_pretrained has errors of its own for a damaged file.
        reason = _why_not_loaded(error, str(source), device)
        raise FileError(f"Cannot load the model {str(source)!r}. {reason}") from error
    _require_weights(model, loading, str(source), needs_head)
    if any(re.search(r"\.gates\.\d+\.bias$", name) for name in loading["unexpected_keys"]):
        raise FileError(
            f"{Path(source).name!r} holds the weights of a CrossHeadRouting, which a model loaded by name would run "
            "without. Load the model yourself and pass it: inside `with hw.intervene(model, "
            "hw.CrossHeadRouting.load(path, model)):` for the routes that routing.save wrote, or as it is for the "
            "model without them."
        )
    return model


def _require_weights(model: Any, loading: dict[str, Any], source: str, needs_head: bool) -> None:
    """transformers fills a weight that the files lack with random numbers."""
    has_head = model.base_model is not model
    missing = sorted(loading["missing_keys"])
    if not (needs_head and has_head):
        body = f"{model.base_model_prefix}." if has_head else ""
        heads = ("lm_head.", "pooler.", "mask_token", "masked_spec_embed")
        missing = [
            name for name in missing if name.startswith(body) and not any(part in name for part in heads)
        ]
    if missing:
        message = (
            f"{source!r} lacks {len(missing)} of the model's weights, which would be random: "
            f"{', '.join(missing[:3])}{', ...' if len(missing) > 3 else ''}."
        )
        if unused := loading["unexpected_keys"]:
            message += f" It holds others under names such as {min(unused)}; rename them and save it again."
        raise FileError(message)


def saved_tokenizer(model: Any) -> Any:
    """The tokenizer in the place that a model was loaded from, or None."""
    if not (source := getattr(model, "name_or_path", "")):
        return None
    loaded = _TOKENIZERS.setdefault(model, {})
    if source not in loaded:
        from transformers import AutoTokenizer

        # The cache comes first, since asking the hub whether it is current takes longer than loading.
        for is_local in (True, False):
            try:
                tokenizer = AutoTokenizer.from_pretrained(source, local_files_only=is_local)
            except MemoryError:
                raise
            except Exception:
                continue
            if len(tokenizer) >= _SMALLEST_VOCABULARY:
                loaded[source] = tokenizer
                break
    return loaded.get(source)


def saved_processor(model: Any) -> Any:
    """The processor in the place that a model was loaded from, or None."""
    if not (source := getattr(model, "name_or_path", "")):
        return None
    loaded = _PROCESSORS.setdefault(model, {})
    if source not in loaded:
        from transformers import AutoProcessor

        try:
            loaded[source] = AutoProcessor.from_pretrained(source)
        except ImportError as error:
            reason = _first_line(error)
            raise FileError(f"The processor of {source!r} needs another package. ({reason})") from error
        except MemoryError:
            raise
        except Exception:
            loaded[source] = None
    return loaded[source]


def silence_transformers() -> None:
    """For the command line, where loading reports would bury the result."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
