"""transformers models. nnsight and TransformerLens build on this host."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from jaxtyping import Bool, Int
from torch import Tensor, nn

from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError
from headwalk.hosts.base import Embeddings, Host, Sizes, call_by_name, takes_any_keyword
from headwalk.hosts.finding.layers import all_layers, locate, why_no_layers
from headwalk.hosts.finding.linears import affine_weights, unwrapped
from headwalk.hosts.finding.recognising import calls_attention_function, computes_softmax
from headwalk.hosts.image_layout import images_in
from headwalk.hosts.refusals import require_transformers, without_continuous_batching
from headwalk.hosts.transformers.caches import is_cropped, shortest_window
from headwalk.hosts.transformers.chunked_layers import ChunkedSublayer, attends_in_chunks
from headwalk.hosts.transformers.function_layers import FunctionSublayer
from headwalk.hosts.transformers.generation import transformers_generation
from headwalk.hosts.transformers.linear_layers import LinearSublayer, find_cache
from headwalk.hosts.transformers.loading import load_tokenizer
from headwalk.hosts.transformers.outer_call import EncoderCall, OuterCall, ids_in
from headwalk.hosts.transformers.softmax_layers import SoftmaxSublayer
from headwalk.hosts.transformers.spectrograms import after_the_clip
from headwalk.tap import ForwardInputs, Hooks, Sublayer, Tap
from headwalk.tap.entries import follow_forward
from headwalk.tap.generate_call import GENERATION, follow, follow_trial, token_ids
from headwalk.tap.introspection import is_a, named_arguments, named_parts, parameter_names
from headwalk.tap.packed_rows import Boundaries
from headwalk.tap.padding import PadTokens

_CONTENT = ("inputs_embeds", "pixel_values", "input_features", "input_values")
# Entries of a config that change no number.
_IDLE_SETTINGS = {
    *("_name_or_path", "architectures", "dtype", "transformers_version"),
    *("output_attentions", "output_hidden_states", "return_dict", "use_cache"),
}
# Selectors ask at every call, and loading takes most of a second.
_TOKENIZERS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()
_TOWERS = {
    "input_ids": "get_text_features",
    "pixel_values": "get_image_features",
    "input_features": "get_audio_features",
}
_POSITION_TABLES = ("wpe", "position_embeddings", "position_embedding", "positions_embed", "embed_positions")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "d_head")


def _first_number(sources: tuple[Any, ...], names: tuple[str, ...]) -> int | None:
    values = (getattr(source, name, None) for source in sources for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def _content(named: dict[str, Any], outer: Tensor | None = None) -> Tensor | None:
    """What a call with no token ids was given. States come last, since their rounding depends on the batch."""
    found = (*(named.get(name) for name in _CONTENT), outer, named.get("hidden_states"))
    return next((value for value in found if isinstance(value, Tensor)), None)


def _without_idle(config: dict) -> dict:
    return {
        name: _without_idle(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _IDLE_SETTINGS
    }


def _position_table(stack: nn.Module) -> nn.Module | None:
    named = (child for part in named_parts(stack) for child in part._modules.items())
    tables = (unwrapped(m) for name, m in named if m is not None and name.endswith(_POSITION_TABLES))
    return next((table for table in tables if hasattr(table, "weight")), None)


def _reads_text(sublayer: Sublayer) -> bool:
    return "input_ids" in parameter_names(sublayer.stack)


def _numbered(sublayers: list[Sublayer]) -> list[Sublayer]:
    """Where the model's own layer numbers collide, as in an encoder-decoder, sublayers are numbered in order."""
    if len({sublayer.layer for sublayer in sublayers}) < len(sublayers):
        for number, sublayer in enumerate(sublayers):
            sublayer.layer = number
            # Layers whose names differ only in their block's number have the same queries and keys.
            sublayer.role = re.sub(r"\.\d+\.", ".", sublayer.name, count=1)
    return sublayers


def is_pretrained_model(module: nn.Module) -> bool:
    kind: type = type(module)
    return _is_pretrained(kind)


@cache
def _is_pretrained(kind: type) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in kind.__mro__)


class TransformersHost(Host):
    """A stack is a `PreTrainedModel` or its encoder or decoder. `read_inputs` reads each call by argument name."""

    library = "transformers"

    def __init__(self, model: Any, module: nn.Module) -> None:
        self.model, self.module = model, module
        self._outer, self._whole, self._encoder = OuterCall(), OuterCall(), EncoderCall()
        self._wholes: list[Any] = [part for part in named_parts(module) if is_pretrained_model(part)]
        if self._wholes:
            require_transformers()
        sublayers = self._find(self.classify)
        if not any(map(_reads_text, sublayers)):
            by_hand = self._find(self.classify_by_hand)
            sublayers = list(filter(_reads_text, by_hand)) + sublayers if sublayers else by_hand
        if not sublayers:
            raise UnsupportedModelError(why_no_layers(module))
        sublayers = _numbered(self._own_sublayers(sublayers))
        self.config = getattr(sublayers[0].stack, "config", None)
        # ALBERT goes through each group of layers several times.
        groups = getattr(self.config, "num_hidden_groups", None)
        self.sublayers = all_layers(
            sublayers, getattr(self.config, "num_hidden_layers", 0) // groups if groups else 1
        )
        outermost = self._wholes[0] if self._wholes else module
        self.name = getattr(outermost, "name_or_path", None) or type(outermost).__name__
        self.vocabulary_size = getattr(self.config, "vocab_size", None)
        pad = getattr(self.config, "pad_token_id", None)
        self.pad_id = pad if isinstance(pad, int) and 0 <= pad < (self.vocabulary_size or 0) else 0
        self.pad_tokens = self._pad_tokens()
        self.context_length = self._context_length()
        self._is_users_wrapper = not is_pretrained_model(module) and not takes_any_keyword(module)
        self.takes_padding = not self._is_users_wrapper or "attention_mask" in parameter_names(module)
        self.keeps_last_logits = "logits_to_keep" in parameter_names(module)
        self.has_decoder = (
            bool(getattr(getattr(outermost, "config", None), "is_encoder_decoder", False))
            and hasattr(outermost, "get_encoder")
            and len({sublayer.stack for sublayer in self.sublayers}) > 1
        )
        # A decoder on its own passes its cross-attention by.
        for earlier, sublayer in pairwise(sublayers) if not self.has_decoder else ():
            is_cross = "cross_attention_states" in parameter_names(sublayer.module)
            sublayer.is_optional = is_cross or sublayer.block is earlier.block

    def _pad_tokens(self) -> PadTokens:
        if str(getattr(self.config, "model_type", "")).startswith("siglip"):
            return PadTokens(reads_padding=True)
        return PadTokens.of(
            self.config, *(getattr(whole, "generation_config", None) for whole in self._wholes)
        )

    def _find(self, classify: Callable[[nn.Module], type[Sublayer] | None]) -> list[Sublayer]:
        """A sublayer's stack is the innermost whole model round it, and its block the innermost list entry."""
        sublayers = []
        for at in locate(self.module, classify):
            outer = at.modules[:-1]
            top = max((depth for depth, module in enumerate(outer) if self._is_stack(module)), default=0)
            lists = [d for d in range(top, len(outer)) if isinstance(outer[d], nn.ModuleList | nn.Sequential)]
            if not lists:
                continue
            index = at.names[lists[0] + 1]
            number = int(index) if index.isdigit() else 0
            sublayer = at.kind(number, at.name, at.module, at.modules[lists[-1] + 1], outer[top])
            if isinstance(sublayer, LinearSublayer):
                sublayer.parent = at.parent
            sublayers.append(sublayer)
        return sublayers

    def _is_stack(self, module: nn.Module) -> bool:
        halves = (whole._modules.get(name) for whole in self._wholes for name in ("encoder", "decoder"))
        return is_pretrained_model(module) or (module in halves and "input_ids" in parameter_names(module))

    def classify(self, module: nn.Module) -> type[Sublayer] | None:
        if not calls_attention_function(module):
            return None
        return ChunkedSublayer if attends_in_chunks(module) else FunctionSublayer

    def classify_by_hand(self, module: nn.Module) -> type[Sublayer] | None:
        return SoftmaxSublayer if computes_softmax(module) else None

    def _own_sublayers(self, sublayers: list[Sublayer]) -> list[Sublayer]:
        """In a model that generates text from images or sound, the layers meant are the language model's."""
        if len({sublayer.stack for sublayer in sublayers}) == 1:
            return sublayers
        whole = self._wholes[0]
        if self._towers:
            for sublayer in sublayers:
                sublayer.is_tower = True
            return sorted(sublayers, key=_reads_text, reverse=True)
        if whole.config.is_encoder_decoder or whole.config.get_text_config() is whole.config:
            return sublayers
        decoder = set(whole.get_decoder().modules())
        return [sublayer for sublayer in sublayers if sublayer.module in decoder] or sublayers

    @cached_property
    def _towers(self) -> dict[str, str]:
        """For a model such as CLIP: by the field that it reads, the method that runs each tower alone."""
        whole = self._wholes[0] if self._wholes else None
        towers = {name: method for name, method in _TOWERS.items() if hasattr(whole, method)}
        return towers if "input_ids" in towers and not hasattr(whole, "generate") else {}

    def keep_one_tower(self) -> None:
        if self._towers:
            self.sublayers = all_layers([s for s in self.sublayers if s.stack is self.sublayers[0].stack])

    @cached_property
    def _stacks_counting_slots(self) -> set[nn.Module]:
        """Those with absolute positions. OPT's table counts by the mask, and RoBERTa's by the ids."""
        tables = {stack: _position_table(stack) for stack in {sublayer.stack for sublayer in self.sublayers}}
        return {
            stack
            for stack, table in tables.items()
            if table is not None
            and getattr(table, "padding_idx", None) is None
            and "attention_mask" not in parameter_names(table)
        }

    @cached_property
    def _is_rotary(self) -> bool:
        is_set = any(
            getattr(self.config, name, None) for name in ("rope_parameters", "rope_theta", "rotary_dim")
        )
        # Falcon's config has both.
        return is_set and not getattr(self.config, "alibi", False)

    def _context_length(self) -> int | None:
        length = getattr(self.config, "max_position_embeddings", None)
        if not isinstance(length, int) or length < 1:
            return None
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            stretched = rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)
            return max(length, int(stretched))
        # RoBERTa's positions start after its padding index.
        reserved = getattr(_position_table(self.sublayers[0].stack), "padding_idx", None)
        return length if reserved is None else length - reserved - 1

    def sizes(self, sublayer: Sublayer) -> Sizes:
        configs = getattr(sublayer.stack, "config", None), getattr(self.model, "cfg", None)
        sources = unwrapped(sublayer.module), *configs
        heads, width = (_first_number(sources, names) for names in (_HEAD_COUNTS, ("hidden_size", "d_model")))
        if heads is None or width is None:
            raise UnsupportedModelError(
                f"Cannot tell how many heads layer {sublayer.layer} has, or how wide it is."
            )
        return Sizes(heads, width, _first_number(sources, _HEAD_SIZES) or width // heads)

    def embeddings(self) -> Embeddings:
        if (head := self._wholes[0].get_output_embeddings() if self._wholes else None) is None:
            raise NotApplicableError(
                "the model has no language-model head; load it with AutoModelForCausalLM"
            )
        return Embeddings(self._wholes[0].get_input_embeddings().weight, *affine_weights(unwrapped(head)))

    def logit_cap(self) -> float | None:
        return getattr(self.config, "final_logit_softcapping", None)

    def settings(self) -> dict[str, Any]:
        return _without_idle(self._wholes[0].config.to_dict()) if self._wholes else {}

    def tokenizer(self) -> Any:
        source = getattr(self._wholes[0], "name_or_path", "") if self._wholes else ""
        if not source:
            return None
        loaded = _TOKENIZERS.setdefault(self._wholes[0], {})
        if source not in loaded and (tokenizer := load_tokenizer(source)) is not None:
            loaded[source] = tokenizer
        return loaded.get(source)

    def bracket(self, stack: nn.Module, hooks: Hooks, tap: Tap) -> None:
        follow_forward(stack, hooks, tap, partial(self.read_inputs, stack))
        if "logits_to_keep" in parameter_names(stack) and getattr(stack, "base_model", None) is stack:
            # Gemma 4 would drop the prompt's rows before its last layers. The model's head picks its logits anyway.
            hooks.before(
                stack, lambda args, kwargs: (args, {n: v for n, v in kwargs.items() if n != "logits_to_keep"})
            )
        takers = [whole for whole in self._wholes if {"input_ids", *_CONTENT} & set(parameter_names(whole))]
        # DINOv2's layers are a model of their own that is given only states; the pixels go to the one round it.
        # In the same way, a model of text and images embeds the ids for its language model.
        outer = [
            whole
            for whole in takers
            if stack not in takers or whole.config.get_text_config() is not whole.config
        ]
        if outer := [whole for whole in outer if whole is not stack and stack in set(whole.modules())]:
            self._outer.follow(outer[-1], hooks)
        # Whisper keeps the mask over its frames from its encoder.
        is_whisper = type(stack).__name__ == "WhisperEncoder"
        if is_whisper or ((self._towers or self.has_decoder) and stack is not self.sublayers[0].stack):
            self._whole.follow(self._wholes[0], hooks)
        if self.has_decoder and stack is not self.sublayers[0].stack:
            self._encoder.follow(self.sublayers[0].stack, hooks)

    def read_inputs(self, stack: nn.Module, args: tuple, kwargs: dict) -> ForwardInputs:
        named = named_arguments(stack, args, kwargs)
        cache, ids = find_cache(args, kwargs), ids_in(named)
        # An encoder may have a vision tower too, and only the decoder is given the encoder's states.
        is_later = self.has_decoder and stack is not self.sublayers[0].stack
        is_decoder = is_later and "encoder_hidden_states" in named
        if is_decoder and named.get("attention_mask") is None:
            named["attention_mask"] = self._decoder_mask(self._whole.value, ids)
        mask, is_generating = named.get("attention_mask"), GENERATION.value is not None
        # The tokens that generate gives a decoder are its own affair.
        is_callers = not (is_decoder and is_generating)
        # generate makes up a mask where it was given none, and the Generation knows which it was.
        may_lack_mask = is_callers and (mask is None or is_generating)
        mask_name = "decoder_attention_mask" if is_decoder else "attention_mask"
        is_static = bool(getattr(cache, "is_compileable", False))
        past = 0 if cache is None else int(cache.get_seq_length())
        if ids is None:
            self._require_no_virtual_tokens()
        configs = [getattr(whole, "generation_config", None) for whole in self._wholes]
        config = next((config for config in configs if config is not None), self.config)
        content = _content(named, _content(self._outer.value))
        boundaries = Boundaries.among(named, reach_the_kernel=self._kernel_reads_boundaries(stack, named))
        if isinstance(grid := named.get("grid_thw"), Tensor) and content is not None and content.ndim == 2:
            # One row holds all the images' patches.
            bounds = nn.functional.pad(grid.cpu().long().prod(-1).cumsum(0), (1, 0))
            content, boundaries = content[None], Boundaries(bounds=bounds, reach_the_kernel=True)
        return ForwardInputs(
            ids=ids,
            content=content,
            is_companion=stack is not self.sublayers[0].stack
            and bool(self._towers)
            and ids_in(self._whole.value) is not None,
            has_other_side=self.has_decoder,
            rows=len(content) if ids is None and content is not None and content.ndim > 3 else None,
            outer_ids=ids_in(self._outer.value) if ids is None and not self.has_decoder else None,
            source_ids=self._encoder.ids_of(named.get("encoder_hidden_states")),
            # Whisper's encoder takes a mask over audio frames, and ignores it.
            mask=None if type(stack).__name__ == "WhisperEncoder" else mask,
            after_the_end=after_the_clip(stack, content, self._whole.value.get("attention_mask", mask)),
            masks_itself="attention_mask" not in parameter_names(stack),
            cache=cache,
            past=past,
            asks_for_cache=named.get("use_cache") is True,
            cache_is_overwritten=is_static,
            cache_is_cropped=past > 0 and (is_static or is_cropped(cache)),
            cache_window=shortest_window(cache, self.config) if past else None,
            eos=token_ids(getattr(config, "eos_token_id", None)),
            pad_tokens=self.pad_tokens,
            missing_mask=mask_name if may_lack_mask else None,
            counts_from_left_edge=is_callers
            and named.get("position_ids") is None
            and stack in self._stacks_counting_slots,
            trailing_pad=self.trailing_pad(),
            context_length=self.context_length,
            is_rotary=self._is_rotary,
            images=None if past else images_in(self.module, stack, self._outer.value | named),
            boundaries=boundaries,
        )

    def _kernel_reads_boundaries(self, stack: nn.Module, named: dict) -> bool:
        kernel = str(getattr(getattr(stack, "config", None), "_attn_implementation", None) or "eager")
        if "flash" not in kernel:
            return kernel not in ("eager", "sdpa", "flex_attention")
        positions = named.get("position_ids")
        is_one_row = isinstance(positions, Tensor) and positions.shape[-2] == 1
        return is_one_row or named.get("cu_seq_lens_q") is not None

    def _require_no_virtual_tokens(self) -> None:
        is_peft = is_a(self.module, "peft", "PeftModel")
        config = getattr(self.module, "active_peft_config", None) if is_peft else None
        if getattr(config, "is_prompt_learning", False):
            raise UnsupportedModelError(
                f"PEFT's prompt tuning puts {getattr(config, 'num_virtual_tokens', '')} virtual tokens before each "
                "input, so positions and lengths would not be those of your text. To count them as its first "
                "tokens, attach to model.get_base_model(), and run the PEFT model inside the block."
            )

    def trailing_pad(self) -> int | None:
        return None

    def _real_labels(self, labels: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        config, real = self._wholes[0].config, labels != -100
        if config.pad_token_id not in (None, *token_ids(config.eos_token_id)):
            real &= labels != config.pad_token_id
        return real

    def _decoder_mask(self, named: Mapping[str, Any], ids: Tensor | None) -> Any:
        """From the whole model's arguments. A causal decoder needs none, so its padding may show only in the labels."""
        mask, labels = named.get("decoder_attention_mask"), named.get("labels")
        if mask is not None or ids is None or not isinstance(labels, Tensor) or labels.shape != ids.shape:
            return mask
        real = self._real_labels(labels).long()
        real[:, 0] = 1
        return real.flip(1).cummax(1).values.flip(1)

    def attach_extras(self, stack: ExitStack) -> None:
        for whole in self._wholes:
            stack.enter_context(without_continuous_batching(whole))
            if hasattr(type(whole), "generate"):
                # With a static cache, generate would compile the forward call and skip its hooks.
                read = partial(transformers_generation, whole)
                stack.enter_context(follow(whole, "generate", read, disable_compile=True))
            if hasattr(type(whole), "detect_language"):
                stack.enter_context(follow_trial(whole, "detect_language"))

    def with_decoder_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Teacher forcing: the decoder reads its start token and then the labels, all but the last."""
        fields, config = dict(batch), self._wholes[0].config
        labels = fields.pop("labels", None)
        if (given := fields.get("decoder_input_ids")) is not None:
            mask = self._decoder_mask(batch, given)
            if mask is None and not (real := self.pad_tokens.real(given)).all():
                mask = real.to(given)
            return fields if mask is None else {**fields, "decoder_attention_mask": mask}
        if labels is None:
            return fields
        real = self._real_labels(labels)
        ids = labels.masked_fill(~real, self.pad_id).roll(1, 1)
        start = getattr(config, "decoder_start_token_id", None)
        ids[:, 0] = self.pad_id if start is None else start
        return {"decoder_attention_mask": real.long(), **fields, "decoder_input_ids": ids}

    def run(self, batch: Mapping[str, Any]) -> Any:
        if self.has_decoder:
            batch = self.with_decoder_inputs(batch)
            if not any(name.startswith("decoder_input") for name in batch):
                return self._wholes[0].get_encoder()(**batch)
        if self._towers and "input_ids" not in batch and all(map(_reads_text, self.sublayers)):
            raise InputError(
                f"On a whole {type(self.module).__name__}, an experiment studies the text tower. For other inputs, "
                "pass their tower, such as model.vision_model."
            )
        if len(towers := [method for name, method in self._towers.items() if name in batch]) == 1:
            return getattr(self._wholes[0], towers[0])(**batch)
        if "grid_thw" in parameter_names(self.module) and "image_grid_thw" in batch:
            return self.module(batch["pixel_values"], grid_thw=batch["image_grid_thw"])
        caches = bool({"past_key_values", "use_cache"} & set(parameter_names(self.sublayers[-1].stack)))
        fields = {**batch, **({"use_cache": False} if caches else {})}
        return call_by_name(self.module, fields) if self._is_users_wrapper else self.module(**fields)
