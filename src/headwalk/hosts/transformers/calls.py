"""Reads what each call of a transformers model was given: its tokens, its padding and its cache.

The tap follows a stack of layers, but the stack's own arguments do not always say enough. The model round it may have
kept the pixels, the ids or the labels, and `generate` keeps its options. A `CallReader` listens to those too, and
makes one `ForwardInputs` of it all.
"""

import threading
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jaxtyping import Bool, Int
from torch import Tensor, nn

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import boundaries_among
from headwalk.hosts.base import Host
from headwalk.hosts.finding.linears import unwrapped
from headwalk.hosts.generating import token_ids
from headwalk.hosts.image_layout import images_in
from headwalk.hosts.transformers.beams import BEAM_STEPS
from headwalk.hosts.transformers.linear_layers import find_cache
from headwalk.hosts.transformers.spectrograms import after_the_clip
from headwalk.tap import ForwardInputs, Hooks
from headwalk.tap.decoding import GENERATION, Beams, Generation
from headwalk.tap.introspection import is_a, named_arguments, named_parts, parameter_names
from headwalk.tap.marks import Cached
from headwalk.tap.packed_rows import Boundaries
from headwalk.tap.threads import PerThread

_CONTENT = ("inputs_embeds", "pixel_values", "input_features", "input_values")
_CALLBACKS = ("logits_processor", "stopping_criteria", "streamer", "prefix_allowed_tokens_fn")
_POSITION_TABLES = ("wpe", "position_embeddings", "position_embedding", "positions_embed", "embed_positions")


def ids_in(named: dict[str, Any]) -> Int[Tensor, "batch pos"] | None:
    ids = named.get("input_ids")
    return ids if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() else None


def position_table(stack: nn.Module) -> nn.Module | None:
    named = (child for part in named_parts(stack) for child in part._modules.items())
    tables = (unwrapped(m) for name, m in named if m is not None and name.endswith(_POSITION_TABLES))
    return next((table for table in tables if hasattr(table, "weight")), None)


def follow_arguments(model: nn.Module | None, hooks: Hooks) -> PerThread[dict[str, Any]]:
    """Its `value` holds the model's arguments while that runs, and is otherwise empty."""
    current = PerThread[dict[str, Any]]({})
    if model is not None:
        hooks.before(model, lambda *call: setattr(current, "value", named_arguments(model, *call)))
        hooks.after(model, lambda *_: setattr(current, "value", {}), always=True)
    return current


class EncoderCall(threading.local):
    """An encoder's last ids, for a decoder that is given the very states that they gave."""

    def __init__(self) -> None:
        self._states: weakref.ref | None = None
        self._ids: Tensor | None = None
        self._by_generation = weakref.WeakKeyDictionary[Generation, Tensor | None]()

    def follow(self, encoder: nn.Module, hooks: Hooks) -> None:
        def keep(args: tuple, output: Any) -> None:
            self._states = weakref.ref(output if isinstance(output, Tensor) else output[0])
            self._ids = ids_in(arguments.value)
            if (generation := GENERATION.value) is not None:
                self._by_generation[generation] = self._ids

        hooks.after(encoder, keep)
        arguments = follow_arguments(encoder, hooks)

    def ids_of(self, states: Any) -> Int[Tensor, "batch pos"] | None:
        if states is None or self._states is None:
            return None
        if self._states() is states:
            return self._ids
        # generate repeats each input's states for its beams and returned sequences.
        ids = None if GENERATION.value is None else self._by_generation.get(GENERATION.value)
        if ids is None or len(states) % len(ids):
            return None
        return ids.repeat_interleave(len(states) // len(ids), 0)


class CallReader:
    """For one stack, while a block is open. `pretrained` is every `PreTrainedModel`, from the outside in."""

    def __init__(
        self,
        host: Host,
        stack: nn.Module,
        hooks: Hooks,
        pretrained: list[Any],
        has_towers: bool,
        encoder_call: EncoderCall,
    ) -> None:
        self.host = host
        self.stack = stack
        self.pretrained = pretrained
        self.encoder_call = encoder_call
        first = host.sublayers[0].stack
        self._is_later_tower = has_towers and stack is not first
        self._may_decode = host.has_decoder and stack is not first
        self._config = getattr(first, "config", None)
        rotary_settings = ("rope_parameters", "rope_theta", "rotary_dim")
        may_rotate = any(getattr(self._config, name, None) for name in rotary_settings)
        # Falcon's config has both.
        self._is_rotary = may_rotate and not getattr(self._config, "alibi", False)
        # Whisper's encoder ignores its mask, which is over audio frames, and the whole model may keep that from it.
        self._is_whisper = type(stack).__name__ == "WhisperEncoder"
        # A table of absolute positions counts from the row's left edge, but OPT's by the mask and RoBERTa's by the ids.
        table = position_table(stack)
        self._counts_slots = (
            table is not None
            and getattr(table, "padding_idx", None) is None
            and "attention_mask" not in parameter_names(table)
        )

        self._outer = follow_arguments(self._model_given_the_inputs(), hooks)
        needs_whole = self._is_whisper or self._is_later_tower or self._may_decode
        self._whole = follow_arguments(pretrained[0] if needs_whole else None, hooks)
        if self._may_decode:
            encoder_call.follow(first, hooks)

    @cached_property
    def _places_in_cache(self) -> dict[int, int]:
        """By layer. One that is wrong or missing costs only the chance to recognise a copy of the cache."""
        own = (sublayer for sublayer in self.host.sublayers if sublayer.stack is self.stack)
        places: dict[int, int] = {}
        for sublayer in own:
            # Cross-attention comes after its block's self-attention, and has the same number.
            place = getattr(
                unwrapped(sublayer.module), "layer_idx", getattr(sublayer.module, "layer_id", None)
            )
            places.setdefault(len(places) if place is None else place, sublayer.layer)
        return {layer: place for place, layer in places.items()}

    def _parts_of(self, cache: Any) -> dict[int, Any]:
        parts = _cache_layers(cache)
        return {layer: parts[place] for layer, place in self._places_in_cache.items() if place < len(parts)}

    def _read_cache(self, cache: Any) -> dict[int, Cached]:
        parts = self._parts_of(cache).items()
        found = {n: Cached(getattr(part, "keys", None), getattr(part, "values", None)) for n, part in parts}  # type: ignore[arg-type]
        return {layer: own for layer, own in found.items() if isinstance(own.v, Tensor) and own.v.ndim == 4}

    def _whole_layers(self, cache: Any) -> frozenset[int]:
        return frozenset(
            n for n, part in self._parts_of(cache).items() if not getattr(part, "is_sliding", True)
        )

    def ids_among(self, args: tuple, named: dict[str, Any]) -> Tensor | None:
        return ids_in(named)

    def trailing_pad(self) -> int | None:
        """The token with which the library may pad rows on the right, with no mask."""
        return None

    def _model_given_the_inputs(self) -> nn.Module | None:
        """DINOv2's layers are a model of their own that is given only states; the pixels go to the one round it.

        In the same way, a model of text and images embeds the ids for its language model.
        """
        takers = [m for m in self.pretrained if {"input_ids", *_CONTENT} & set(parameter_names(m))]
        for model in reversed(takers):
            may_embed = self.stack not in takers or model.config.get_text_config() is not model.config
            if may_embed and model is not self.stack and self.stack in model.modules():
                return model
        return None

    def read(self, args: tuple, kwargs: dict) -> ForwardInputs:
        host, stack = self.host, self.stack
        outer, whole = self._outer.value, self._whole.value
        named = named_arguments(stack, args, kwargs)
        ids = self.ids_among(args, named)

        # An encoder may have a vision tower too, and only the decoder is given the encoder's states.
        is_decoder = self._may_decode and "encoder_hidden_states" in named
        if is_decoder and named.get("attention_mask") is None:
            named["attention_mask"] = decoder_mask(self.pretrained[0].config, whole, ids)
        mask = named.get("attention_mask")
        mask_name = "decoder_attention_mask" if is_decoder else "attention_mask"
        is_generating = GENERATION.value is not None
        # The tokens that generate gives a decoder are its own affair.
        is_callers = not (is_decoder and is_generating)
        # generate makes up a mask where it was given none, and the Generation knows which it was.
        may_lack_mask = is_callers and (mask is None or is_generating)

        cache = find_cache(args, kwargs)
        is_static = bool(getattr(cache, "is_compileable", False))
        past = 0 if cache is None else int(cache.get_seq_length())
        if ids is None or past:
            _require_no_virtual_tokens(host.module)
        window = _shortest_window(cache, self._config) if past else None

        # For a call with no token ids. States come last, since their rounding depends on the batch.
        given = [call.get(name) for call in (named, outer) for name in _CONTENT]
        given += [call.get("hidden_states") for call in (outer, named)]
        content = next((value for value in given if isinstance(value, Tensor)), None)
        boundaries = boundaries_among(named, reach_the_kernel=_kernel_reads_boundaries(stack, named))
        if isinstance(grid := named.get("grid_thw"), Tensor) and content is not None and content.ndim == 2:
            # One row holds all the images' patches.
            bounds = nn.functional.pad(grid.cpu().long().prod(-1).cumsum(0), (1, 0))
            content = content[None]
            boundaries = Boundaries(bounds=bounds, reach_the_kernel=True)
        generating = (getattr(model, "generation_config", None) for model in self.pretrained)
        config = next((own for own in generating if own is not None), self._config)
        return ForwardInputs(
            ids=ids,
            content=content,
            is_companion=self._is_later_tower and ids_in(whole) is not None,
            has_other_side=host.has_decoder,
            rows=len(content) if ids is None and content is not None and content.ndim > 3 else None,
            outer_ids=ids_in(outer) if ids is None and not host.has_decoder else None,
            source_ids=self.encoder_call.ids_of(named.get("encoder_hidden_states")),
            mask=None if self._is_whisper else mask,
            after_the_end=after_the_clip(stack, content, whole.get("attention_mask", mask)),
            masks_itself="attention_mask" not in parameter_names(stack),
            cache=cache,
            past=past,
            asks_for_cache=named.get("use_cache") is True,
            cache_is_overwritten=is_static,
            cache_is_cropped=past > 0 and (is_static or _is_cropped(cache)),
            read_cache=self._read_cache,
            cache_window=window,
            whole_layers=frozenset() if window is None else self._whole_layers(cache),
            eos=token_ids(getattr(config, "eos_token_id", None)),
            pad_tokens=host.pad_tokens,
            missing_mask=mask_name if may_lack_mask else None,
            counts_from_left_edge=is_callers and named.get("position_ids") is None and self._counts_slots,
            trailing_pad=self.trailing_pad(),
            context_length=host.context_length,
            is_rotary=self._is_rotary,
            images=None if past else images_in(host.module, stack, outer | named),
            boundaries=boundaries,
            in_any_process=None if host.sharding is None else host.sharding.in_any_process,
        )


def _kernel_reads_boundaries(stack: nn.Module, named: dict[str, Any]) -> bool:
    kernel = str(getattr(getattr(stack, "config", None), "_attn_implementation", None) or "eager")
    if "flash" not in kernel:
        return kernel not in ("eager", "sdpa", "flex_attention")
    positions = named.get("position_ids")
    is_one_row = isinstance(positions, Tensor) and positions.shape[-2] == 1
    return is_one_row or named.get("cu_seq_lens_q") is not None


def _require_no_virtual_tokens(model: nn.Module) -> None:
    config = getattr(model, "active_peft_config", None) if is_a(model, "peft", "PeftModel") else None
    if getattr(config, "is_prompt_learning", False):
        raise UnsupportedModelError(
            f"PEFT's prompt or prefix tuning puts {getattr(config, 'num_virtual_tokens', '')} virtual tokens before "
            "each input, so positions and lengths would not be those of your text. To count them as its first "
            "tokens, attach to model.get_base_model(), and run the PEFT model inside the block."
        )


def real_labels(config: Any, labels: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    real = labels != -100
    if config.pad_token_id not in (None, *token_ids(config.eos_token_id)):
        real &= labels != config.pad_token_id
    return real


def decoder_mask(config: Any, named: Mapping[str, Any], ids: Tensor | None) -> Any:
    """From the whole model's arguments. A causal decoder needs none, so its padding may show only in the labels."""
    mask, labels = named.get("decoder_attention_mask"), named.get("labels")
    if mask is not None or ids is None or not isinstance(labels, Tensor) or labels.shape != ids.shape:
        return mask
    real = real_labels(config, labels).long()
    real[:, 0] = 1
    return real.flip(1).cummax(1).values.flip(1)


def _cache_layers(cache: Any) -> Any:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", ())


def _shortest_window(cache: Any, config: Any) -> int | None:
    """A layer with a sliding window keeps only that many of the latest keys."""
    windows = (getattr(owner, "sliding_window", None) for owner in (config, *_cache_layers(cache)))
    return min((window for window in windows if isinstance(window, int)), default=None)


def _is_cropped(cache: Any) -> bool:
    """`crop` leaves a view of the first keys. Evicting others takes a copy, or a view that starts later."""
    held = (getattr(layer, "keys", None) for layer in _cache_layers(cache))
    keys = next((keys for keys in held if isinstance(keys, Tensor)), None)
    return keys is not None and keys.storage_offset() == 0 and keys.untyped_storage().nbytes() > keys.nbytes


def read_generate(model: Any, options: dict) -> Generation:
    configs = [options.get("generation_config"), model.generation_config]

    def option(name: str) -> Any:
        if name in options:
            return options[name]
        return next((v for config in configs if (v := getattr(config, name, None)) is not None), None)

    has_beams = (option("num_beams") or 1) > 1
    returned = option("num_return_sequences") or 1
    given, mask = options.get("input_ids", options.get("inputs")), options.get("attention_mask")
    methods = {
        "this version's beam search": has_beams and not all(hasattr(model, name) for name in BEAM_STEPS),
        "assisted decoding": any(
            option(name)
            for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
        ),
        "classifier-free guidance": option("guidance_scale") not in (None, 1),
        "contrastive search": bool(option("penalty_alpha")),
        "chunked prefill": bool(option("prefill_chunk_size")),
        "a custom generate": option("custom_generate") is not None,
    }
    return Generation(
        eos=token_ids(option("eos_token_id")),
        cached=option("use_cache") is not False,
        uncountable=next((name for name, used in methods.items() if used), None),
        beams=Beams(returned) if has_beams else None,
        returned=returned,
        prompt_ids=ids_in({"input_ids": given}),
        prompt_mask=mask if isinstance(mask, Tensor) and mask.ndim == 2 else None,
        custom_stopping=bool(option("stopping_criteria") or option("stop_strings")),
        calls_back=any(options.get(name) for name in _CALLBACKS),
    )
