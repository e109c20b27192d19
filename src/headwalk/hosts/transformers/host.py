"""transformers models. The hosts of nnsight, pipelines and TransformerLens's bridge build on this one.

A model may hold several `PreTrainedModel`s, such as a language model and a vision tower. Each of those, and each half
of an encoder-decoder, is a stack of layers with tokens of its own. This host finds the layers, reads the config and
runs a batch. `calls` reads what each call of a stack was given.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError
from headwalk.hosts.base import Embeddings, Host, Sizes, call_by_name
from headwalk.hosts.finding.layers import all_layers, locate, why_no_layers
from headwalk.hosts.finding.linears import affine_weights, unwrapped
from headwalk.hosts.finding.recognising import calls_attention_function, computes_softmax
from headwalk.hosts.generating import follow, follow_trial
from headwalk.hosts.past import Past, has_only_libraries_parts
from headwalk.hosts.refusals import overridden, refuse_continuous_batching, require_transformers
from headwalk.hosts.sharding import require_readable_between_calls, with_whole_parameters
from headwalk.hosts.transformers.beams import follow_beams
from headwalk.hosts.transformers.calls import (
    CallReader,
    EncoderCall,
    decoder_mask,
    position_table,
    read_generate,
    real_labels,
)
from headwalk.hosts.transformers.chunked_layers import ChunkedSublayer, attends_in_chunks
from headwalk.hosts.transformers.function_layers import FunctionSublayer
from headwalk.hosts.transformers.linear_layers import LinearSublayer
from headwalk.hosts.transformers.loading import saved_tokenizer
from headwalk.hosts.transformers.softmax_layers import SoftmaxSublayer
from headwalk.hosts.transformers.split_layers import SplitSublayer
from headwalk.tap import Hooks, Sublayer, Tap
from headwalk.tap.installing import follow_forward
from headwalk.tap.introspection import is_a, named_parts, parameter_names
from headwalk.tap.padding import PadTokens

# Entries of a config that change no number.
_IDLE_SETTINGS = {
    *("_name_or_path", "architectures", "dtype", "transformers_version"),
    *("output_attentions", "output_hidden_states", "return_dict", "use_cache", "distributed_config"),
}
_TOWERS = {
    "input_ids": "get_text_features",
    "pixel_values": "get_image_features",
    "input_features": "get_audio_features",
}
_FSDP1_CONTENT = "_fsdp_wrapped_module"
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "d_head")


def _first_number(sources: tuple[Any, ...], names: tuple[str, ...]) -> int | None:
    values = (getattr(source, name, None) for source in sources for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def _without_idle(config: dict) -> dict:
    return {
        name: _without_idle(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _IDLE_SETTINGS
    }


def _reads_text(sublayer: Sublayer) -> bool:
    return "input_ids" in parameter_names(sublayer.stack)


def is_pretrained_model(module: nn.Module) -> bool:
    return is_a(module, "transformers", "PreTrainedModel")


class TransformersHost(Host):
    library = "transformers"
    reader_type = CallReader

    def __init__(self, model: Any, module: nn.Module) -> None:
        # Every `PreTrainedModel` in the module, from the outside in. A user's own module may hold none.
        self._pretrained: list[Any] = [part for part in named_parts(module) if is_pretrained_model(part)]
        if self._pretrained:
            require_transformers()
        whole: Any = self._pretrained[0] if self._pretrained else module
        self._whole = whole
        super().__init__(model, module, getattr(whole, "name_or_path", None) or type(whole).__name__)
        # For a model such as CLIP: by the field that it reads, the method that runs each tower alone.
        self._towers = {}
        if self._pretrained and hasattr(whole, _TOWERS["input_ids"]) and not hasattr(whole, "generate"):
            self._towers = {name: method for name, method in _TOWERS.items() if hasattr(whole, method)}

        sublayers = self._find_sublayers()
        self.config = getattr(sublayers[0].stack, "config", None)
        # ALBERT goes through each group of layers several times.
        groups = getattr(self.config, "num_hidden_groups", None)
        runs = getattr(self.config, "num_hidden_layers", 0) // groups if groups else 1
        self.sublayers = all_layers(sublayers, runs)
        self.has_decoder = (
            bool(getattr(getattr(whole, "config", None), "is_encoder_decoder", False))
            and hasattr(whole, "get_encoder")
            and len({sublayer.stack for sublayer in sublayers}) > 1
        )
        if not self.has_decoder:
            # A decoder on its own passes its cross-attention by.
            for earlier, sublayer in pairwise(sublayers):
                is_cross = "cross_attention_states" in parameter_names(sublayer.module)
                sublayer.is_optional = is_cross or sublayer.block is earlier.block
        self._encoder_call = EncoderCall()

        self.vocabulary_size = getattr(self.config, "vocab_size", None)
        pad = getattr(self.config, "pad_token_id", None)
        self.pad_id = pad if isinstance(pad, int) and 0 <= pad < (self.vocabulary_size or 0) else 0
        if str(getattr(self.config, "model_type", "")).startswith("siglip"):
            self.pad_tokens = PadTokens(reads_padding=True)
        else:
            generating = (getattr(part, "generation_config", None) for part in self._pretrained)
            self.pad_tokens = PadTokens.of(self.config, *generating)
        self.context_length = self._context_length()
        self._is_users_wrapper = (
            not is_pretrained_model(module)
            and not inspect.getfullargspec(inspect.unwrap(type(module).forward)).varkw
        )
        self.takes_padding = not self._is_users_wrapper or "attention_mask" in parameter_names(module)

    def _find_sublayers(self) -> list[Sublayer]:
        sublayers = self._locate(self.classify)
        if not any(map(_reads_text, sublayers)):
            # Older families write their softmax out, perhaps beside a vision tower that does not.
            others = self._locate(self.classify_softmax)
            sublayers = [*filter(_reads_text, others), *sublayers] if sublayers else others
        if not sublayers:
            raise UnsupportedModelError(why_no_layers(self.module))
        if len({sublayer.stack for sublayer in sublayers}) > 1:
            sublayers = self._own_sublayers(sublayers)
        # Where the model's own layer numbers collide, as in an encoder-decoder, sublayers are numbered in order.
        if len({sublayer.layer for sublayer in sublayers}) < len(sublayers):
            for number, sublayer in enumerate(sublayers):
                sublayer.layer = number
                # Layers whose names differ only in their block's number have the same queries and keys.
                sublayer.role = re.sub(r"\.\d+\.", ".", sublayer.name, count=1)
        return sublayers

    def _locate(self, classify: Callable[[nn.Module], type[Sublayer] | None]) -> list[Sublayer]:
        """A sublayer's stack is the innermost whole model round it, and its block the innermost list entry."""
        halves = (whole._modules.get(name) for whole in self._pretrained for name in ("encoder", "decoder"))
        stacks = {half for half in halves if half is not None and "input_ids" in parameter_names(half)}
        stacks.update(self._pretrained)
        sublayers = []
        for at in locate(self.module, classify):
            outer = at.modules[:-1]
            top = max((depth for depth, module in enumerate(outer) if module in stacks), default=0)
            lists = [d for d in range(top, len(outer)) if isinstance(outer[d], nn.ModuleList | nn.Sequential)]
            if not lists:
                continue
            index = at.names[lists[0] + 1]
            number = int(index) if index.isdigit() else 0
            # FSDP1 puts a wrapper in the list, in place of the block.
            block = next(m for m in at.modules[lists[-1] + 1 :] if _FSDP1_CONTENT not in m._modules)
            name = at.name.replace(f"{_FSDP1_CONTENT}.", "")
            sublayer = at.kind(number, name, at.module, block, outer[top])
            if isinstance(sublayer, LinearSublayer):
                sublayer.parent = at.parent
            sublayers.append(sublayer)
        return sublayers

    def classify(self, module: nn.Module) -> type[Sublayer] | None:
        if not calls_attention_function(module):
            return None
        if attends_in_chunks(module):
            return ChunkedSublayer
        return FunctionSublayer if self.sharding is None or self.is_under_fsdp else SplitSublayer

    def classify_softmax(self, module: nn.Module) -> type[Sublayer] | None:
        return SoftmaxSublayer if computes_softmax(module) else None

    def _own_sublayers(self, sublayers: list[Sublayer]) -> list[Sublayer]:
        """In a model that generates text from images or sound, the layers meant are the language model's."""
        if self._towers:
            for sublayer in sublayers:
                sublayer.is_tower = True
            return sorted(sublayers, key=_reads_text, reverse=True)
        config = self._whole.config
        if config.is_encoder_decoder or config.get_text_config() is config:
            return sublayers
        decoder = set(self._whole.get_decoder().modules())
        return [sublayer for sublayer in sublayers if sublayer.module in decoder] or sublayers

    def keep_one_tower(self) -> None:
        if self._towers:
            self.sublayers = all_layers([s for s in self.sublayers if s.stack is self.sublayers[0].stack])

    def _context_length(self) -> int | None:
        length = getattr(self.config, "max_position_embeddings", None)
        if not isinstance(length, int) or length < 1:
            return None
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            stretched = rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)
            return max(length, int(stretched))
        # RoBERTa's positions start after its padding index.
        reserved = getattr(position_table(self.sublayers[0].stack), "padding_idx", None)
        return length if reserved is None else length - reserved - 1

    def sizes(self, sublayer: Sublayer) -> Sizes:
        config = getattr(sublayer.stack, "config", None)
        sources = unwrapped(sublayer.module), config, getattr(self.model, "cfg", None)
        heads = _first_number(sources, _HEAD_COUNTS)
        width = _first_number(sources, ("hidden_size", "d_model"))
        if heads is None or width is None:
            raise UnsupportedModelError(
                f"Cannot tell how many heads layer {sublayer.layer} has, or how wide it is."
            )
        return Sizes(heads, width, _first_number(sources, _HEAD_SIZES) or width // heads)

    def embeddings(self) -> Embeddings:
        head = self._whole.get_output_embeddings() if self._pretrained else None
        if head is None:
            raise NotApplicableError(
                "the model has no language-model head; load it with AutoModelForCausalLM"
            )
        require_readable_between_calls(self.module)
        table = self._whole.get_input_embeddings()
        with with_whole_parameters(table), with_whole_parameters(head):
            return Embeddings(table.weight, *affine_weights(unwrapped(head)))

    def head(self) -> nn.Module | None:
        whole = self._whole
        # Any other wrapper may go on to pool the logits.
        if not self._pretrained or not (self.module is whole or is_a(self.module, "peft", "PeftModel")):
            return None
        # A model that can be asked for some tokens' logits treats each token's alone.
        is_by_token = "logits_to_keep" in parameter_names(whole) or type(whole).__name__.endswith(
            "ForMaskedLM"
        )
        return whole.get_output_embeddings() if is_by_token else None

    @property
    def takes_a_past(self) -> bool:
        rope = str(getattr(self.config, "rope_parameters", None))
        # These turn q and k by the length of the whole call.
        depends_on_length = "dynamic" in rope or "longrope" in rope
        has_cache = "past_key_values" in parameter_names(self.sublayers[0].stack) and not self.has_decoder
        return has_cache and not depends_on_length and has_only_libraries_parts(self.module)

    def going_on_from(self, past: Past, fields: Mapping[str, Tensor]) -> dict[str, Any]:
        from headwalk.hosts.transformers.past import PastCache

        return {
            **fields,
            "input_ids": fields["input_ids"][:, past.length :],
            "past_key_values": PastCache(past),
        }

    def logit_cap(self) -> float | None:
        return getattr(self.config, "final_logit_softcapping", None)

    def settings(self) -> dict[str, Any]:
        return _without_idle(self._whole.config.to_dict()) if self._pretrained else {}

    def tokenizer(self) -> Any:
        return saved_tokenizer(self._whole) if self._pretrained else None

    def bracket(self, stack: nn.Module, hooks: Hooks, tap: Tap) -> None:
        reader = self.reader_type(
            self, stack, hooks, self._pretrained, bool(self._towers), self._encoder_call
        )
        follow_forward(stack, hooks, tap, reader.read)
        if "logits_to_keep" in parameter_names(stack) and getattr(stack, "base_model", None) is stack:
            # Gemma 4 would drop the prompt's rows before its last layers. The model's head picks its logits anyway.
            hooks.before(
                stack, lambda args, kwargs: (args, {n: v for n, v in kwargs.items() if n != "logits_to_keep"})
            )

    def attach_extras(self, stack: ExitStack) -> None:
        for whole in self._pretrained:
            stack.enter_context(overridden(whole, "init_continuous_batching", refuse_continuous_batching))
            if hasattr(type(whole), "generate"):
                # With a static cache, generate would compile the forward call and skip its hooks.
                read = partial(read_generate, whole)
                stack.enter_context(follow(whole, "generate", read, disable_compile=True))
                follow_beams(whole, stack)
            if hasattr(type(whole), "detect_language"):
                stack.enter_context(follow_trial(whole, "detect_language"))

    def with_decoder_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Teacher forcing: the decoder reads its start token and then the labels, all but the last."""
        config = self._whole.config
        fields = dict(batch)
        labels = fields.pop("labels", None)
        if (given := fields.get("decoder_input_ids")) is not None:
            mask = decoder_mask(config, batch, given)
            if mask is None and not (real := self.pad_tokens.real(given)).all():
                mask = real.to(given)
            return fields if mask is None else {**fields, "decoder_attention_mask": mask}
        if labels is None:
            return fields
        real = real_labels(config, labels)
        ids = labels.masked_fill(~real, self.pad_id).roll(1, 1)
        start = getattr(config, "decoder_start_token_id", None)
        ids[:, 0] = self.pad_id if start is None else start
        return {"decoder_attention_mask": real.long(), **fields, "decoder_input_ids": ids}

    def run(self, batch: Mapping[str, Any]) -> Any:
        if self.has_decoder:
            batch = self.with_decoder_inputs(batch)
            if not any(name.startswith("decoder_input") for name in batch):
                return self._whole.get_encoder()(**batch)
        if self._towers and "input_ids" not in batch and all(map(_reads_text, self.sublayers)):
            raise InputError(
                f"On a whole {type(self.module).__name__}, an experiment studies the text tower. For other inputs, "
                "pass their tower, such as model.vision_model."
            )
        towers = [method for name, method in self._towers.items() if name in batch]
        if len(towers) == 1:
            return getattr(self._whole, towers[0])(**batch)
        if "grid_thw" in parameter_names(self.module) and "image_grid_thw" in batch:
            return self.module(batch["pixel_values"], grid_thw=batch["image_grid_thw"])
        fields = dict(batch)
        if {"past_key_values", "use_cache"} & set(parameter_names(self.sublayers[-1].stack)):
            fields["use_cache"] = False
        return call_by_name(self.module, fields) if self._is_users_wrapper else self.module(**fields)
