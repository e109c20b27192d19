"""Objects that hold a transformers model: pipelines, sentence-transformers' models, nnsight's and the `Trainer`.

The torch module inside runs as usual, so `TransformersHost` finds and hooks its layers. A wrapper's host adds only
what the wrapper does round that module, such as tokenising in its own way.
"""

import inspect
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.hosts.refusals import overridden, require_version
from headwalk.hosts.transformers.calls import ids_in
from headwalk.hosts.transformers.host import TransformersHost
from headwalk.record.autograd import on_fake_tensors
from headwalk.tap.forward_inputs import unmasked_padding
from headwalk.tap.introspection import is_a

# The pipelines that make one row of tokens of a text, with settings of their own.
_OF_ONE_TEXT = ("TextClassification", "TokenClassification", "TextGeneration", "FeatureExtraction")
# What `preprocess` tells a sentence-transformers model beside the tokens.
_SETTINGS = ("modality", "prompt_length", "logits_to_keep", "task")


def is_pipeline(model: Any) -> bool:
    return is_a(model, "transformers", "Pipeline")


def is_sentence_model(model: Any) -> bool:
    return any(is_a(model, "sentence_transformers", name) for name in ("BaseModel", "SentenceTransformer"))


def _limit(length: int | float | None) -> int | None:
    """A tokenizer that has no limit gives a huge number."""
    return int(length) if length is not None and length < 2**31 else None


def _row(encoded: Mapping[str, Any]) -> dict[str, Tensor]:
    """One text's tokens, without any padding."""
    real = encoded["attention_mask"][0] != 0 if "attention_mask" in encoded else slice(None)
    return {name: encoded[name][:, real] for name in ("input_ids", "token_type_ids") if name in encoded}


class TokenizingHost(TransformersHost):
    """The wrapper's own code tokenises each text, so that `profile` sees what a call of the wrapper would run."""

    # Whether two strings are one input, as a query and a passage are.
    reads_pairs = False
    # Where the wrapper cuts a text, in tokens.
    text_limit: int | None = None

    @abstractmethod
    def tokenize(self, text: str, pair: str | None) -> dict[str, Tensor]:
        """As a batch of one."""

    def tokenizer(self) -> Any:
        own = getattr(self.model, "tokenizer", None) or getattr(self.model, "processor", None)
        return getattr(own, "tokenizer", own) if hasattr(own, "decode") else super().tokenizer()


class PipelineHost(TokenizingHost):
    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__(model, module)
        self._settings = model._preprocess_params
        given = self._settings.get("tokenizer_kwargs") or self._settings
        if given.get("truncation") or self._is("TokenClassification"):
            self.text_limit = _limit(given.get("max_length") or model.tokenizer.model_max_length)

    def _is(self, *tasks: str) -> bool:
        return any(is_a(self.model, "transformers", f"{task}Pipeline") for task in tasks)

    def tokenize(self, text: str, pair: str | None) -> dict[str, Tensor]:
        if self._is("ZeroShotClassification"):
            raise InputError(
                "This pipeline runs each text once for each candidate label. Call it inside hw.watch, where each pair "
                "is an input. To measure the texts alone, pass tokenizer=pipeline.tokenizer."
            )
        if not self._is(*_OF_ONE_TEXT) or (pair is not None and not self._is("TextClassification")):
            options = self._settings.get("tokenizer_kwargs") or {}
            return _row(self.tokenizer()(text, pair, return_tensors="pt", **options))
        found = self.model.preprocess(
            text if pair is None else {"text": text, "text_pair": pair}, **self._settings
        )
        first, *others = found if isinstance(found, Iterator) else [found]
        if others:
            raise InputError(
                f"This pipeline runs a long text in {len(others) + 1} overlapping pieces. Call it inside hw.watch, "
                "where each piece is an input, or make it without stride=."
            )
        return _row(first)

    def template_options(self, messages: list[dict[str, Any]]) -> dict[str, bool]:
        if not self._is("TextGeneration", "ImageTextToText", "AnyToAny"):
            return {}
        continues = messages[-1]["role"] == "assistant"
        return {"add_generation_prompt": not continues, "continue_final_message": continues}


class SentenceHost(TokenizingHost):
    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__(model, module)
        self.reads_pairs = is_a(model, "sentence_transformers", "CrossEncoder")
        self.text_limit = _limit(getattr(model, "max_seq_length", None))
        # A generative reranker reads its score from the batch's last column.
        self.takes_padding = getattr(module[0], "transformer_task", None) != "text-generation"  # type: ignore[index]

    def _preprocess(self, text: str, pair: str | None) -> Mapping[str, Any]:
        if not hasattr(self.model, "preprocess"):
            raise UnsupportedModelError(
                "This release of sentence-transformers is too old for headwalk to run. Upgrade it with `pip install "
                "--upgrade sentence-transformers`, or call encode inside hw.watch."
            )
        prompt = self.model.prompts.get(self.model.default_prompt_name)
        return self.model.preprocess([text if pair is None else (text, pair)], prompt=prompt)

    def tokenize(self, text: str, pair: str | None) -> dict[str, Tensor]:
        return _row(self._preprocess(text, pair))

    @cached_property
    def _text_settings(self) -> dict[str, Any]:
        features = self._preprocess("a", "a" if self.reads_pairs else None)
        return {name: features[name] for name in _SETTINGS if name in features}

    def run(self, batch: Mapping[str, Any]) -> Any:
        """The whole model, so that a metric can read `sentence_embedding` or `scores`."""
        if "input_ids" in batch:
            return self.module({**self._text_settings, **batch})
        return self.module({"modality": "image" if "pixel_values" in batch else "audio", **batch})


def dispatched_module(model: Any) -> Any:
    """The real torch module. Dispatch swaps out a lazy model's modules, so it must come before any hook."""
    if any(base.__name__.startswith("Remot") for base in type(model).__mro__):
        # Older releases give no sign of a remote run, which would come back unedited.
        require_version("nnsight", "0.8", f"A {type(model).__name__}", ", or pass NNsight(torch_module)")
    if not getattr(model, "dispatched", True):
        model.dispatch()
    return model._module


def _refuse_remote(*args: Any, **kwargs: Any) -> None:
    raise UnsupportedModelError(
        "A remote nnsight run happens on another machine, where headwalk's hooks do not exist. Run it locally."
    )


class NNsightHost(TransformersHost):
    library = "nnsight"

    def tokenizer(self) -> Any:
        return getattr(self.model, "tokenizer", None) or super().tokenizer()

    def _batch(self, original: Any, invokes: list, *rest: Any) -> Any:
        """nnsight gives ids that have no mask one of ones, which would pass for the caller's own."""
        args, kwargs = original(invokes, *rest)
        if on_fake_tensors():
            return args, kwargs
        given = (part for inputs, named in invokes for part in (*inputs, named) if isinstance(part, Mapping))
        ids, mask = ids_in(kwargs), kwargs.get("attention_mask")
        if ids is not None and mask is not None and all(part.get("attention_mask") is None for part in given):
            pads = self.pad_tokens.with_tokenizer(self.tokenizer())
            if pads.surely_padded(ids.cpu().masked_fill(mask.cpu() == 0, -1)):
                raise InputError(unmasked_padding("attention_mask"))
        return args, kwargs

    def attach_extras(self, stack: ExitStack) -> None:
        super().attach_extras(stack)
        if hasattr(type(self.model), "pipe"):
            stack.enter_context(overridden(self.model, "_batch", self._batch))
        stack.enter_context(overridden(self.model, "_remote_backend", _refuse_remote))


class Training(NamedTuple):
    trainer: Any
    resumed_from: Path | None

    @property
    def saves_only_adapters(self) -> bool:
        return is_a(self.trainer.model, "peft", "PeftModel")


def running_trainer(model: nn.Module) -> Training | None:
    """A Trainer leaves no mark on its model, so this looks among the callers for its `train`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "train" and is_a(frame.f_locals.get("self"), "transformers", "Trainer"):
            trainer = frame.f_locals["self"]
            checkpoint = frame.f_locals.get("resume_from_checkpoint")
            if model in trainer.model.modules():
                return Training(trainer, Path(checkpoint) if checkpoint else None)
        frame = frame.f_back
    return None
