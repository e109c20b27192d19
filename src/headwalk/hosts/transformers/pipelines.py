"""Objects that hold a transformers model and tokenise for it: pipelines, and sentence-transformers' models."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.hosts.transformers.host import TransformersHost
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


class HolderHost(TransformersHost):
    """The holder's own code tokenises each text, so that `profile` sees what a call of the holder would run."""

    # Whether two strings are one input, as a query and a passage are.
    reads_pairs = False
    # Where the holder cuts a text, in tokens.
    text_limit: int | None = None

    @abstractmethod
    def tokenize(self, text: str, pair: str | None) -> dict[str, Tensor]:
        """As a batch of one."""

    def template_options(self, messages: list[dict[str, Any]]) -> dict[str, bool]:
        return {}

    def tokenizer(self) -> Any:
        own = getattr(self.model, "tokenizer", None) or getattr(self.model, "processor", None)
        return getattr(own, "tokenizer", own) if hasattr(own, "decode") else super().tokenizer()


class PipelineHost(HolderHost):
    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__(model, module)
        self._settings = given = model._preprocess_params
        given = given.get("tokenizer_kwargs") or given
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


class SentenceHost(HolderHost):
    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__(model, module)
        self.reads_pairs = is_a(model, "sentence_transformers", "CrossEncoder")
        self.text_limit = _limit(getattr(model, "max_seq_length", None))
        self.keeps_last_logits = False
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
