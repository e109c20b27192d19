"""Measures one contender for gpu.py, in a process of its own. Each figure is written as soon as it is known.

A kernel is timed on the very work that the default statistics hand to the engine in a model's second layer. That work
is recorded once, with PyTorch's results, and each part of it is then done again alone.
"""

import json
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from fused_sinks import FusedSinks, cudnn, entropy_and_columns, flash
from harness import MIB, seconds
from transformers import AutoModelForCausalLM, LlamaConfig

import headwalk as hw
from headwalk.engine.reductions import Reduction, nearly_equal
from headwalk.engine.sweep import Backend
from headwalk.record import Attention, stacks

Run = Callable[[], Any]
FUSED = {"flash": flash, "cudnn": cudnn}
SINKS, GRAMS, WHOLE_SWEEP = "column_sums", "pair_grams", "the whole sweep"
# The Triton kernels, and the reductions that they fill. Every contender must also take the softmax for each.
KERNELS = {
    "row_parts": ["RowEntropy"],
    SINKS: ["RowEntropy", "ColumnSums"],
    "walk_products": ["WalkProducts"],
    "walk_tiles (gain)": ["MessageGain"],
    "walk_spread": ["Spread"],
    "edge_forms": ["EdgeMeans"],
}
# A run is repeated for no longer than this.
_SECONDS_EACH = 1.0
# The fused calls round the mean key to bf16.
_FUSED_TOLERANCE = 0.01


@dataclass
class Work:
    """Each kind of reduction, with its attention and PyTorch's results; and the arguments of the Grams."""

    reductions: dict[str, tuple[Attention, Reduction]] = field(default_factory=dict)
    grams: tuple = ()

    def again(self, backend: Backend, names: list[str]) -> tuple[list[Reduction], set[str]]:
        """The results, and the names of the paths that gave them."""
        sweeps: dict[Attention, list[Reduction]] = {}
        blanks, paths = [], set()
        for attention, reduction in (self.reductions[name] for name in names):
            blanks.append(reduction.with_outputs(torch.zeros_like))
            sweeps.setdefault(attention, []).append(blanks[-1])
        for attention, reductions in sweeps.items():
            # A copy, since the Triton path remembers each row's softmax by its attention.
            paths |= backend.fill(replace(attention), reductions)
        return blanks, paths


def llama(options: Namespace) -> torch.nn.Module:
    heads = options.width // options.head_size
    config = LlamaConfig(
        hidden_size=options.width,
        intermediate_size=options.width * 7 // 2,
        num_hidden_layers=options.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
        vocab_size=1000,
        max_position_embeddings=max(options.tokens) + options.new_tokens,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class Contender:
    def __init__(self, name: str, options: Namespace, path: Path) -> None:
        self.name, self.options, self.path = name, options, path
        self.model = llama(options)

    def write(self, setting: str, row: str, **figure: object) -> None:
        with self.path.open("a") as file:
            print(json.dumps(dict(contender=self.name, setting=setting, row=row, **figure)), file=file)

    @contextmanager
    def attempt(self, setting: str, row: str) -> Iterator[Callable[..., None]]:
        try:
            yield partial(self.write, setting, row)
        except Exception as error:
            # Some libraries give the cause first, and some last.
            text = " ".join(str(error).split())
            text = text if len(text) < 400 else f"{text[:200]} ... {text[-200:]}"
            self.write(setting, row, note=f"failed: {type(error).__name__}: {text}")

    def timed(self, run: Run) -> tuple[dict[str, float], Any]:
        """Its seconds and its result. The first call holds any compiling."""
        results, times = [], []
        first = seconds(lambda: results.append(run()))
        while len(times) < self.options.rounds and sum(times) < _SECONDS_EACH:
            times.append(seconds(run))
        return {"seconds": statistics.median(times), "first": first}, results[0]

    def ids(self, count: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(3, 1000, (1, count), generator=generator).to(self.model.device)

    def prefill(self, count: int) -> Run:
        return partial(self.model, self.ids(count), use_cache=False, logits_to_keep=1)

    def watched(self, run: Run, **settings: object) -> hw.Report:
        with hw.watch(self.model, **settings) as probe:
            run()
        return probe.report()

    def recorded(self, run: Run, max_rows: int | None) -> Work:
        work, fill, message_grams = Work(), Backend.fill, Backend.message_grams

        def record_fill(backend: Backend, attention: Attention, reductions: list[Reduction]) -> object:
            names = fill(backend, attention, reductions)
            for reduction in reductions:
                work.reductions[type(reduction).__name__] = attention, reduction.with_outputs(torch.clone)
            return names

        def record_grams(backend: Backend, *arguments: object) -> torch.Tensor:
            work.grams = arguments
            return message_grams(backend, *arguments)

        # Tiny layers would be stacked, which those of a real size are not.
        one_at_a_time = patch.object(stacks, "STACK_BUDGET", 0)
        with one_at_a_time, patch.multiple(Backend, fill=record_fill, message_grams=record_grams):
            self.watched(run, layers=[0, 1], backend="torch", max_rows=max_rows)
        return work

    def time_kernels(self, setting: str, work: Work) -> None:
        backend = Backend(self.name)
        for row, names in (KERNELS | {WHOLE_SWEEP: list(work.reductions)}).items():
            with self.attempt(setting, row) as write:
                timing, (found, paths) = self.timed(partial(work.again, backend, names))
                if self.name == "triton" and paths != {"triton"}:
                    raise RuntimeError("The kernels left this work to PyTorch.")
                expected = [work.reductions[name][1] for name in names]
                agrees = all(own.agrees_with(twin) for own, twin in zip(found, expected, strict=True))
                notes = {} if self.name in paths else {"note": "nothing in it was compiled"}
                write(**timing, agrees=agrees, **notes)
        with self.attempt(setting, GRAMS) as write:
            timing, found = self.timed(partial(backend.message_grams, *work.grams))
            write(**timing, agrees=nearly_equal(found, Backend("torch").message_grams(*work.grams)))

    def time_fused_calls(self, setting: str, work: Work) -> None:
        with self.attempt(setting, SINKS) as write:
            attention, rows = work.reductions["RowEntropy"]
            run = partial(entropy_and_columns, attention.q, attention.k, attention.scale, FUSED[self.name])
            timing, found = self.timed(run)
            expected = rows.entropy, work.reductions["ColumnSums"][1].sums[:, 0]
            errors = [
                float((own - twin).abs().max() / twin.abs().max())
                for own, twin in zip(found, expected, strict=True)
            ]
            note = "largest error {:.0e} in entropy, {:.0e} in column sums".format(*errors)
            write(**timing, agrees=all(error < _FUSED_TOLERANCE for error in errors), note=note)

    def time_model(self, setting: str, plain: Run, max_rows: int | None) -> None:
        watching = {
            "Sinks": dict(stats=hw.Sinks(), backend=self.name),
            "defaults": dict(backend=self.name),
        }
        if self.name in FUSED:
            watching = {"Sinks": dict(stats=FusedSinks(FUSED[self.name]), backend="torch")}
        for row, settings in watching.items():
            with self.attempt(setting, row) as write:
                run = partial(self.watched, plain, max_rows=max_rows, **settings)
                (base, plain_peak), (timing, peak) = (self.with_peak(each) for each in (plain, run))
                write(**timing, plain=base["seconds"], mib=peak - plain_peak)

    def with_peak(self, run: Run) -> tuple[dict[str, float], float]:
        if self.model.device.type != "cuda":
            return self.timed(run)[0], 0
        torch.cuda.reset_peak_memory_stats()
        return self.timed(run)[0], torch.cuda.max_memory_allocated() / MIB

    def measure(self) -> None:
        """The figures that matter most come first, in case its time runs out."""
        options = self.options
        settings = {f"{count:,} tokens, exact": (self.prefill(count), None) for count in options.tokens}
        # A fused call's causal mask cannot describe a sample of the rows.
        if self.name not in FUSED:
            for count in options.tokens:
                settings[f"{count:,} tokens, sampled"] = self.prefill(count), options.max_rows
        time_parts = self.time_fused_calls if self.name in FUSED else self.time_kernels
        for setting, (plain, max_rows) in settings.items():
            with self.attempt(setting, "recording its work"):
                time_parts(setting, self.recorded(plain, max_rows))
        for setting, (plain, max_rows) in settings.items():
            self.time_model(setting, plain, max_rows)
        if self.name not in FUSED and options.new_tokens:
            prompt, new = min(options.tokens) // 8, options.new_tokens
            lengths = dict(min_new_tokens=new, max_new_tokens=new)
            plain = partial(self.model.generate, self.ids(prompt), do_sample=False, pad_token_id=0, **lengths)
            self.time_model(f"generate {prompt} + {new}", plain, None)


@torch.no_grad()
def measure(name: str, options: Namespace, path: Path) -> None:
    Contender(name, options, path).measure()
