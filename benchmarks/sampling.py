"""What `max_rows=256` costs on a CPU, and how far its values lie from the exact ones."""

import argparse
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contenders import watched
from harness import in_fresh_process, machine, time_ratios
from transformers import AutoModelForCausalLM, AutoTokenizer
from watching import SMOL, llama, random_ids

ROWS = 256
warnings.filterwarnings("ignore", "Exact statistics")


def on_text() -> None:
    """All of SmolLM2's layers, on the start of WikiText-2's test set."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).base_model
    text = next((Path(os.environ["HEADWALK_DATA"]) / "wikitext-2-raw").glob("*test*")).read_text()[:60000]
    ids = AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids[:, :8192]
    plain, reports = partial(model, ids, use_cache=False), []
    seconds, ratios = time_ratios(
        plain, {"sampled": lambda: reports.append(watched(model, plain, None, "torch", ROWS))}, 2
    )
    print(
        f"\nSmolLM2, 1 x {ids.shape[1]}: plain {seconds:.0f} s; max_rows on the PyTorch path {ratios['sampled']:.2f}x"
    )
    sample, exact, within = reports[-1], watched(model, plain), []
    for key in exact:
        gap, error, size = (
            part.values.ravel()
            for part in (abs(sample[key] - exact[key]), sample.sampling_error(key), abs(exact[key]))
        )
        within.append((gap <= 3 * error)[~np.isnan(gap)])
        relative = np.nanmedian(gap[size > 0] / size[size > 0])
        print(f"  {key:24} median gap {relative:6.1%}, within three errors {within[-1].mean():4.0%}")
    print(
        f"  all {len(np.concatenate(within))} values: {np.concatenate(within).mean():.1%} within three errors"
    )


def by_length() -> None:
    print("\nA 2-layer Llama of 8 heads and width 256")
    model = llama(8, 256, 2, intermediate_size=1024)
    for length in (2048, 4096, 8192, 16384, 32768):
        plain = partial(model, random_ids(1, length), use_cache=False)
        runs = {
            f"{name}, sampled": partial(watched, model, plain, None, name, ROWS) for name in ("torch", "auto")
        }
        runs["auto, exact"] = partial(watched, model, plain)
        seconds, ratios = time_ratios(plain, runs, 5 if length <= 8192 else 1)
        print(
            f"  {length:6}: plain {seconds:.2f} s;",
            *(f"{name} {ratio:.2f}x;" for name, ratio in ratios.items()),
            flush=True,
        )


if __name__ == "__main__":
    parts = {"text": on_text, "lengths": by_length}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print(machine(), flush=True)
    for part in parser.parse_args().parts:
        in_fresh_process(parts[part])
