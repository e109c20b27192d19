"""Reads the options of transformers' `generate`."""

from typing import Any

from headwalk.tap.generate_call import Generation, token_ids


def transformers_generation(model: Any, options: dict) -> Generation:
    configs = [options.get("generation_config"), model.generation_config]

    def option(name: str) -> Any:
        if name in options:
            return options[name]
        return next((v for config in configs if (v := getattr(config, name, None)) is not None), None)

    methods = {
        "beam search": (option("num_beams") or 1) > 1,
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
        custom_stopping=bool(option("stopping_criteria") or option("stop_strings")),
        was_given_cache=any(options.get(name) is not None for name in ("past_key_values", "cache")),
        calls_back=any(options.get(name) for name in ("logits_processor", "stopping_criteria")),
    )
