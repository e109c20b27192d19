"""What watching `generate` costs on a CPU, report included, beside other ways to get the same steps' attention."""

import copy
from functools import partial

import torch
from contenders import attention_modules, eager_and_bridge, is_pattern, sink_scores, watched
from harness import MIB, in_fresh_process, machine, peak_mib, time_ratios
from transformers import AutoModelForCausalLM, AutoTokenizer
from watching import GPT2, SMOL, random_ids

import headwalk as hw

PROMPT, NEW = 64, 48


def options(ids: torch.Tensor, new: int) -> dict:
    return dict(
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )


def side_by_side(name: str) -> None:
    from nnsight import TransformersModel

    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), random_ids(1, PROMPT)
    eager, bridge = eager_and_bridge(model)
    traced = TransformersModel(
        copy.deepcopy(eager), tokenizer=AutoTokenizer.from_pretrained(name), task="text-generation"
    )

    def plain() -> object:
        return model.generate(ids, **options(ids, NEW))

    def by_hand() -> None:
        given, cache = ids, None
        for _ in range(NEW):
            output = model(given, past_key_values=cache, use_cache=True, logits_to_keep=1)
            given, cache = output.logits.argmax(-1), output.past_key_values

    def edited() -> object:
        with hw.intervene(model, hw.AblateSink()):
            return watched(model, plain)

    def in_lens() -> object:
        return bridge.generate(ids, max_new_tokens=NEW, do_sample=False, stop_at_eos=False, verbose=False)

    def lens_cache() -> object:
        patterns = []
        with bridge.hooks(fwd_hooks=[(is_pattern, lambda pattern, hook: patterns.append(pattern))]):
            in_lens()
        return [sink_scores(pattern) for pattern in patterns]

    def attentions() -> object:
        output = eager.generate(
            ids, output_attentions=True, return_dict_in_generate=True, **options(ids, NEW)
        )
        return [sink_scores(pattern) for step in output.attentions for pattern in step]

    def in_nnsight() -> object:
        modules = attention_modules(getattr(traced, model.base_model_prefix))
        with traced.generate(ids, max_new_tokens=NEW, min_new_tokens=NEW, do_sample=False) as tracer:
            patterns = [].save()
            for _ in tracer.iter[:NEW]:
                for module in modules:
                    patterns.append(module.output[1])
        assert len(patterns) == NEW * len(modules)
        return [sink_scores(pattern) for pattern in patterns]

    headline = {
        "headwalk, Sinks": partial(watched, model, plain, [hw.Sinks()]),
        "headwalk, defaults": partial(watched, model, plain),
    }
    others = {
        "headwalk, defaults, PyTorch path": partial(watched, model, plain, backend="torch"),
        "headwalk, defaults, a hand-written loop": partial(watched, model, by_hand),
        "headwalk, defaults, under an edit": edited,
        "headwalk, defaults, in TransformerLens": partial(watched, bridge, in_lens),
        "TransformerLens, keeping patterns": lens_cache,
        "output_attentions": attentions,
        "nnsight, saving patterns": in_nnsight,
    }
    seconds, ratios = time_ratios(plain, headline, 7)
    ratios |= time_ratios(plain, others, 2)[1]
    print(f"\n{name}, {PROMPT} + {NEW} tokens: plain {seconds:.2f} s")
    for label, ratio in ratios.items():
        print(f"  {label:42} {ratio:.2f}x", flush=True)


def captured() -> None:
    model, ids = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval(), random_ids(1, 512)
    run = hw.capture(model)

    def plain() -> object:
        return model.generate(ids, **options(ids, 32))

    def capturing() -> None:
        with run:
            plain()

    plain()
    base, whole = peak_mib(plain), peak_mib(capturing)
    parts = (part for call in run.calls for layer in call.values() for part in (layer.k, layer.v))
    kept = {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}
    print(
        f"\ncapture round 512 + 32 tokens of distilgpt2: plain {base:.0f} MiB, capture {whole - base:+.0f} MiB"
    )
    print(f"  keys and values kept: {sum(kept.values()) / MIB:.0f} MiB")


if __name__ == "__main__":
    print(machine(), flush=True)
    for part in ((side_by_side, GPT2), (side_by_side, SMOL), (captured,)):
        in_fresh_process(*part)
