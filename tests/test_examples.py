"""Every script in examples/ runs at a tiny size, and prints something true."""

import ast
import logging
import os
import random
import re
import runpy
import sys
from typing import NamedTuple

import matplotlib
import numpy as np
import pytest
import torch
from example_data import write_movielens
from folders import ROOT
from matplotlib import pyplot
from transformers.utils import logging as transformers_logging

EXAMPLES = ROOT / "examples"
DISTIL = "--model distilbert/distilgpt2"
FEW = "--sequences 2 --length 16"
ONE_SEED = "--seeds 1 --workers 1"
ONLY_ROUTING_CROSSES_HEADS = {r"across heads +(#)": (0, 0), r"across heads +# ± \S+ +(#)": (1e-3, 1)}
NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]\d+)?"


class Run(NamedTuple):
    arguments: str
    # Each pattern must be in the output, with the number in its group between the two bounds.
    shows: dict[str, tuple[float, float]]
    draws: bool = False  # a picture named after the script
    data: bool = True  # it reads HEADWALK_DATA


# In a pattern, # stands for a number, and (#) for the one that is checked. Scripts that train for a few
# steps can show only what holds whatever they have learned.
RUNS = {
    "ablate_sinks": Run(
        "--sequences 2 --length 8",
        {r"gpt2[\s\S]*?renormalize +(#)": (1, 9), r"SmolLM2[\s\S]*?drop +(#)": (1, 9)},
    ),
    "bert_laplacian": Run("--sequences 1 --length 8", {r"\n +11 +# +# +(#)": (0.99, 1.01)}),
    "compare_instruct": Run("--sequences 2 --length 8", {r"distance\n +0 +# \[.*?\] +(#)": (0.6, 0.8)}),
    "compose_relations": Run(
        f"--train 2 --test 1 --rounds 2 --width 8 --epochs 1 {ONE_SEED}",
        ONLY_ROUTING_CROSSES_HEADS,
        data=False,
    ),
    "graph_layers": Run("", {r"(#) inputs of 12 to 20": (3, 3)}, data=False),
    "inert_sink": Run(
        f"{FEW} {DISTIL}",
        {r"the attention(?: +#){4} +(#)": (0.6, 1), r"the layer's output(?: +#){4} +(#)": (0, 0.2)},
        draws=True,
    ),
    "low_rank_loss": Run(f"{FEW} {DISTIL}", {"rank 64: loss (#)": (5, 6), "rank 0: loss (#)": (7, 9)}),
    "massive_activations": Run("--sequences 1 --length 16", {r"447 +NaN +# +(#)": (2400, 2550)}),
    "molecule_sinks": Run(
        f"--layers 1 --molecules 32 --held_out 8 --epochs 1 {ONE_SEED}",
        # With dot products, a node of large norm takes the attention even before training.
        {"peak share, highest layer +(#)": (1, 40), r"scaled by 32 +# ± \S+ +(#)": (10, 100)},
    ),
    "monitor_training": Run(
        "--steps 4 --every 2 --windows 64",
        # The maximum logit at the last step, for each learning rate.
        {
            r"\nlearning rate 0.001[\s\S]*? (#)\n+Means": (0, 1),
            r"\nlearning rate 0.03[\s\S]*? (#)\n+Means": (5, 99),
        },
        draws=True,
    ),
    "movielens_routing": Run(
        f"--folder RATINGS --messages 80 --targets 40 --steps 4 --every 2 {ONE_SEED}",
        ONLY_ROUTING_CROSSES_HEADS,
        data=False,
    ),
    "patch_ioi": Run(
        "--first_layer 11",
        {r"With the sink.*\n +11\.10 (#)": (-0.24, -0.22), r"Sink dropped.*\n +11\.10 (#)": (-0.21, -0.19)},
        data=False,
    ),
    "profile_wikitext": Run(
        f"{FEW} --untrained 2",
        {r"== GPT-2\n[\s\S]*?sink rate: (#)": (0.7, 1), r"untrained[\s\S]*?sink rate: (#)": (0, 0.01)},
    ),
    "protein_graphons": Run(
        f"--nodes 64 --graphs 5 --limit 40 --steps 20 {ONE_SEED}",
        {
            r"\naccuracy, kernel attention(?: +# ± \S+){3} +(#)": (25, 100),
            r"accuracy at the training size(?: +# ± \S+){3} +(#)": (55, 100),
            "largest variance over its bound +(#)": (1e-6, 1),
        },
    ),
    "retrieval_heads": Run(
        "--length 24 --prompts 1 --controls 1", {r"\nnone +(#)": (1, 1), r"\nretrieval heads +(#)": (0, 0)}
    ),
    "sae_features": Run(
        "--windows 4 --held_out 2 --length 16 --features 64 --steps 10",
        {r"error term +# +(#)": (0.9, 1), r"SAE alone +# +(#)": (0, 0.5), r"head 3: .* by (#)": (0.01, 99)},
    ),
    "sweep_lengths": Run(f"--sequences 1 --longest 64 {DISTIL}", {r"\n +64 +# +(#)": (0.08, 0.13)}),
    "sweep_norms": Run(
        "--sequences 1 --length 16",
        {r"\n +2(?: +#){3} +(#)": (0, 0), r"its residual[\s\S]*\n +2(?: +#){3} +(#)": (0.1, 1)},
    ),
    "trace_fact": Run(
        "--length 60 --top 2000 --verify 1",
        {"all that help: .* probability (#)": (0, 0.05), "20 places on: .* probability (#)": (0.5, 1)},
    ),
    "train_routing": Run(
        "--steps 1 --held_out 2 --length 8",
        {"routing, .* edge-specific part (#)": (1e-6, 1), "control, .* edge-specific part (#)": (0, 1e-12)},
    ),
    "vit_sinks": Run("--controls 1", {"renormalize: sinks (#)": (0.3, 0.45)}, draws=True, data=False),
}


def imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    plain = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def test_every_script_has_a_row():
    """A file needs no row only if it is a module: another example imports it, and it reads no command line."""
    files = {path.stem: path for path in EXAMPLES.glob("*.py")}
    imported = set().union(*map(imported_by, files.values()))
    modules = {
        name
        for name in imported & set(files)
        if not re.search(r"__main__|arguments\(__doc__", files[name].read_text(encoding="utf-8"))
    }
    assert set(files) - modules == set(RUNS)


def settings():
    """What a script must leave as it was, since other tests share the process."""
    return {
        "grad mode": torch.is_grad_enabled(),
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "logging": (logging.root.level, logging.root.manager.disable),
        "plot style": dict(matplotlib.rcParams.copy()),
    }


@pytest.fixture
def as_a_script(tmp_path, monkeypatch):
    """Lets examples import each other, and undoes what a script may do: seed, draw, quieten transformers."""
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    bars, figures = transformers_logging.is_progress_bar_enabled(), set(pyplot.get_fignums())
    verbosity = transformers_logging.get_verbosity()
    seeds, environment = (random.getstate(), np.random.get_state()), dict(os.environ)
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(seeds[0])
    np.random.set_state(seeds[1])
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    transformers_logging.set_verbosity(verbosity)
    if bars:
        transformers_logging.enable_progress_bar()
    for number in set(pyplot.get_fignums()) - figures:
        pyplot.close(number)
    for path in EXAMPLES.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture(scope="module")
def ratings(tmp_path_factory):
    return write_movielens(tmp_path_factory.mktemp("ratings"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(no variance|no sink|pin_memory)")
@pytest.mark.parametrize("name", RUNS)
def test_the_script_runs_at_a_tiny_size(name, as_a_script, request, ratings, tmp_path, monkeypatch, capsys):
    run, before = RUNS[name], settings()
    if run.data:
        request.getfixturevalue("data_folder")
    monkeypatch.setattr(
        sys,
        "argv",
        [f"{name}.py", *(str(ratings) if word == "RATINGS" else word for word in run.arguments.split())],
    )
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    for pattern, (low, high) in run.shows.items():
        found = re.search(pattern.replace("#", NUMBER), output)
        assert found and low <= float(found[1]) <= high, f"{pattern}\n{output}"
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.png"] * run.draws
    assert not run.draws or pyplot.imread(f"{name}.png").std() > 0.05
    assert settings() == before


def test_windows_from_the_start_of_a_split_are_those_of_the_whole(as_a_script, data_folder, gpt2_tokenizer):
    from common import wikitext

    lines = (data_folder / "wikitext-2-raw" / "wiki.valid.raw").read_text(encoding="utf-8").splitlines(True)
    whole = gpt2_tokenizer("\n".join(line if line.strip() else "" for line in lines), verbose=False).input_ids
    for count, length in ((1, 1), (3, 17), (100, 64)):
        assert wikitext(gpt2_tokenizer, count, length, "valid").flatten().tolist() == whole[: count * length]
    with pytest.raises(SystemExit, match=f"only {len(whole) // 64} windows"):
        wikitext(gpt2_tokenizer, 10**4, 64, "valid")
