"""Peak memory as the corpus or the context grows, each figure from a fresh process. Linux only.

This leaves the allocator as users have it, since a fragmented heap is one way to grow.
"""

import json
import random
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
from harness import in_fresh_process, machine, peak_mib, peak_so_far_mib
from own_code import BoostSpan, LookBack, WholePattern
from transformers import LlamaConfig, LlamaModel

import headwalk as hw
from headwalk.cli import main as command_line
from headwalk.data.samples import SAMPLE_TEXTS

WORDS = " ".join(SAMPLE_TEXTS).split()
TASKS = {
    "plain forward": lambda model, ids: model(ids, use_cache=False),
    "CrossHeadRouting": lambda model, ids: edited(model, ids, hw.CrossHeadRouting(model)),
    "CrossHeadRouting, a training step": lambda model, ids: routing_step(model, ids),
    "a user's edit": lambda model, ids: edited(model, ids, BoostSpan()),
    "a statistic by tiles()": lambda model, ids: hw.profile(model, ids, stats=LookBack(), progress=False),
    "a statistic by pattern()": lambda model, ids: hw.profile(
        model, ids, stats=WholePattern(), progress=False
    ),
    "graphons": lambda model, ids: hw.graphons(model, ids, progress=False),
}


def write_corpus(path: Path, megabytes: int) -> None:
    generator = random.Random(0)
    lines = [" ".join(generator.choices(WORDS, k=180)) for _ in range(1000 * megabytes)]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": lines}), path)
        return
    with path.open("w") as file:
        file.write("text\n" * (path.suffix == ".csv"))
        for line in lines:
            quoted = '"' + line.replace('"', '""') + '"'
            file.write(
                {".txt": line, ".csv": quoted, ".jsonl": json.dumps({"text": line})}[path.suffix] + "\n"
            )


def command_peak(*arguments: str) -> float:
    sys.argv = ["headwalk", *arguments]
    try:
        with redirect_stdout(StringIO()):
            command_line()
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"the command ended with status {stop.code}") from None
    return peak_so_far_mib()


def edited(model: torch.nn.Module, ids: torch.Tensor, edit: hw.Edit) -> None:
    with hw.intervene(model, edit):
        model(ids, use_cache=False)


@torch.enable_grad()
def routing_step(model: torch.nn.Module, ids: torch.Tensor) -> None:
    with hw.intervene(model.requires_grad_(False), hw.CrossHeadRouting(model)):
        model(ids, use_cache=False).last_hidden_state.sum().backward()


@torch.no_grad()
def task_peak(name: str, length: int) -> float:
    torch.manual_seed(0)
    warnings.simplefilter("ignore", hw.HeadwalkWarning)
    sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=8)
    model = LlamaModel(LlamaConfig(**sizes, vocab_size=1000, max_position_embeddings=length)).eval()
    TASKS[name](model, torch.randint(1000, (1, 64)))
    return peak_mib(lambda: TASKS[name](model, torch.randint(1000, (1, length))), repeatable=False)


def main() -> None:
    print(machine())
    print(
        "headwalk profile distilbert/distilgpt2 FILE --window 128 --limit 4, whole peak at 2 MB and 200 MB:"
    )
    for suffix in (".txt", ".csv", ".jsonl", ".parquet"):
        peaks = []
        for megabytes in (2, 200):
            with tempfile.TemporaryDirectory() as folder:
                in_fresh_process(write_corpus, path := Path(folder) / f"corpus{suffix}", megabytes)
                options = ("--window", "128", "--limit", "4", "--quiet")
                peaks.append(
                    in_fresh_process(command_peak, "profile", "distilbert/distilgpt2", str(path), *options)
                )
        print(f"  {suffix}: {peaks[0]:.0f} MiB, {peaks[1]:.0f} MiB", flush=True)
    print("A 2-layer Llama of 8 heads and width 256, rise in peak at 2,048, 4,096 and 8,192 tokens:")
    for name in TASKS:
        peaks = [in_fresh_process(task_peak, name, length) for length in (2048, 4096, 8192)]
        print(f"  {name}: {', '.join(f'{peak:.0f} MiB' for peak in peaks)}", flush=True)


if __name__ == "__main__":
    main()
