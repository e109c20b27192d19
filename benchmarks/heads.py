"""What the per-head and per-span statistics cost on a CPU, in time and in memory."""

import argparse
import warnings
from functools import partial

import torch
from harness import in_fresh_process, machine, peak_mib, time_ratios
from transformers import AutoModelForCausalLM, AutoTokenizer
from watching import SMOL, random_ids

import headwalk as hw

GPT2 = "openai-community/gpt2"
warnings.filterwarnings("ignore", category=hw.HeadwalkWarning)


def four_spans(length: int) -> hw.AttentionTo:
    """The first token, a passage of a quarter of the text, every 16th token, and the last 32."""
    passage = slice(length // 4, length // 2)
    return hw.AttentionTo(
        {"first": 0, "passage": passage, "scattered": slice(3, None, 16), "end": slice(-32, None)}
    )


def watched(model, plain, stats, **options):
    with hw.watch(model, stats=stats, **options) as probe:
        plain()
    return probe.report()


def edited(model, plain, edit):
    with hw.intervene(model, edit):
        plain()


@torch.no_grad()
def on_gpt2() -> None:
    whole, ids = AutoModelForCausalLM.from_pretrained(GPT2), random_ids(1, 1024)
    plain = partial(whole, ids, use_cache=False)
    both = partial(watched, whole, plain, [four_spans(1024), hw.HeadWrites()])
    seconds, ratios = time_ratios(plain, {"": both}, 15)
    print(
        f"\nGPT-2 with its logits, 1 x 1024: plain {seconds:.2f} s; AttentionTo and HeadWrites {ratios['']:.2f}x"
    )
    model = whole.base_model
    plain = partial(model, ids, use_cache=False)
    run, spans = partial(watched, model, plain), four_spans(1024)
    wide = hw.AttentionTo({str(start): slice(start, None) for start in range(4)})
    phrase = AutoTokenizer.from_pretrained(GPT2).decode(ids[0, 500:505])
    text = hw.AttentionTo({"text": hw.matching(phrase, parts=True)})
    runs = {
        "AttentionTo and HeadWrites": partial(run, [spans, hw.HeadWrites()]),
        "the same, each span nearly the whole text": partial(run, [wide, hw.HeadWrites()]),
        "the same, examples=5": partial(run, [spans, hw.HeadWrites()], examples=5),
        "AttentionTo": partial(run, spans),
        "AttentionTo, one string": partial(run, text),
        "HeadWrites": partial(run, hw.HeadWrites()),
        "Received": partial(run, hw.Received()),
        "MaxLogit": partial(run, hw.MaxLogit()),
        "Transport and Energy with keys=": partial(
            run, [kind(keys=slice(1, None)) for kind in (hw.Transport, hw.Energy)]
        ),
        "ScaleAttention": partial(edited, model, plain, hw.ScaleAttention(2, slice(256, 512))),
    }
    seconds, ratios = time_ratios(plain, runs, 5)
    print(
        f"\nWithout the logits: plain {seconds:.2f} s",
        *(f"  {n:44} {r:.2f}x" for n, r in ratios.items()),
        sep="\n",
    )


@torch.no_grad()
def while_generating() -> None:
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = random_ids(1, 256)

    def plain():
        return model.generate(ids, max_new_tokens=48, do_sample=False, eos_token_id=None, pad_token_id=0)

    stat = hw.AttentionTo(
        {"passage": slice(64, 128), "answer": "generated"}, per_query=True, queries="generated"
    )
    seconds, ratios = time_ratios(plain, {"": partial(watched, model, plain, stat)}, 5)
    print(
        f"\nSmolLM2, generate 256 + 48: plain {seconds:.2f} s; AttentionTo per generated token {ratios['']:.2f}x"
    )


@torch.no_grad()
def memory() -> None:
    """Without the logits, which would hide any smaller peak."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).base_model
    model(random_ids(1, 64))
    plain = partial(model, random_ids(1, 8192), use_cache=False)
    base, whole = (
        peak_mib(plain),
        peak_mib(partial(watched, model, plain, [four_spans(8192), hw.HeadWrites()])),
    )
    print(f"\nSmolLM2, 1 x 8192: plain {base:.0f} MiB; AttentionTo and HeadWrites {whole - base:+.0f} MiB")


if __name__ == "__main__":
    parts = {"time": on_gpt2, "generate": while_generating, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print(machine(), flush=True)
    for part in parser.parse_args().parts:
        in_fresh_process(parts[part])
