"""The rows of everything.py that are commands, each beside a bare script that makes the same model calls."""

import json
import subprocess
import sys
from pathlib import Path

from workloads import Size, gpt2, tokenizer, word_ids

import headwalk as hw

_LOAD = """
import torch, transformers
torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_pretrained("model")
texts = open("texts.txt").read().splitlines()
ids = transformers.AutoTokenizer.from_pretrained("model")(texts, return_tensors="pt").input_ids
"""
_BODY = _LOAD + "model.base_model(ids)\n"
# The arguments, and the bare script.
COMMANDS = {
    "headwalk --help": ("", "import transformers"),
    "headwalk profile": ("model texts.txt", _BODY),
    "headwalk compare": (
        "model model texts.txt",
        _BODY + "transformers.AutoModelForCausalLM.from_pretrained('model').base_model(ids)",
    ),
    "headwalk sweep": ("model texts.txt --lengths 4,{tokens}", _BODY + "model.base_model(ids[:, :4])"),
    "headwalk ablate": ("model texts.txt", _LOAD + "for _ in range(5): model(ids)"),
    "headwalk patch": (
        "model pairs.jsonl --layers 0",
        _LOAD + "for _ in range(14): model(ids, logits_to_keep=1)",
    ),
    "headwalk explore": ("model texts.txt --no-writes --no-parts", _LOAD + "model.base_model(ids[:1])"),
    "headwalk show": ("report.json", "import transformers"),
}
# Their work does not grow with the model or its inputs.
ONE_SIZE = ("headwalk --help", "headwalk show")


def write_files(folder: Path, size: Size) -> None:
    gpt2(size.layers).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    texts, sources = (tokenizer().batch_decode(word_ids(size, seed)) for seed in (0, 1))
    (folder / "texts.txt").write_text("\n".join(texts))
    pairs = [
        json.dumps(dict(input=text, source=source, right="the", wrong="of"))
        for text, source in zip(texts, sources, strict=True)
    ]
    (folder / "pairs.jsonl").write_text("\n".join(pairs))
    hw.profile(str(folder / "model"), texts, progress=False).save(folder / "report.json")


def _python(folder: Path, *arguments: str) -> None:
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip()[-300:])


def run_command(name: str, folder: Path, size: Size) -> None:
    arguments, _ = COMMANDS[name]
    _python(folder, "-m", *name.split(), *arguments.format(tokens=size.tokens).split())


def run_bare_script(name: str, folder: Path) -> None:
    _, script = COMMANDS[name]
    _python(folder, "-c", script)
