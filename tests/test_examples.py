"""Every script in examples/ runs at a tiny size, and prints the figures that are quoted here."""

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
TWO_SEEDS = "--seeds 2 --workers 1"
NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]\d+)?"
# How far another processor's rounding may move a printed figure, beyond its last digit. Training magnifies it.
ROUNDING, ROUNDING_IN_TRAINING = 0.005, 0.05


class Run(NamedTuple):
    arguments: str
    prints: str  # see `first_line_not_in`
    tolerance: float = ROUNDING
    draws: bool = False  # a picture named after the script
    data: bool = True  # it reads HEADWALK_DATA


# Every script is seeded or draws nothing, so its figures are pinned, each beside the control that the script prints.
RUNS = {
    "ablate_sinks": Run(
        "--sequences 2 --length 8",
        """
        openai-community/gpt2
        drop 0.159 [#, #] 0.185 [#, #] -0.026
        renormalize 5.504 [-8.874, 19.883] -0.287 [#, #] 5.791
        from a clean 5.960,
        The sink is the first token in 100% of inputs.
        HuggingFaceTB/SmolLM2-135M
        drop 3.867 [#, #] 0.044 [#, #] 3.823
        renormalize 0.113 [#, #] 0.380 [#, #] -0.266
        """,
    ),
    "bert_laplacian": Run(
        "--sequences 1 --length 8",
        """
        not a Laplacian
        0 0.087 0.934 0.999 0.474
        11 0.028 0.935 0.998 0.482
        """,
    ),
    "compare_instruct": Run(
        "--sequences 2 --length 8",
        """
        farthest apart in layer 10: 0.106
        0 0.059 [0.045, 0.078] 0.685 [0.495, 0.947]
        23 0.015 [#, #] 0.130
        """,
    ),
    "compose_relations": Run(
        f"--train 2 --test 1 --rounds 2 --width 8 --epochs 1 {TWO_SEEDS}",
        """
        asymmetry within heads 0.064 ± # 0.064 ± # 0.0286 ± # 0.0285
        asymmetry across heads 0 ± 0 0.295 ± 0.048 0 ± 0 0.319
        """,
        ROUNDING_IN_TRAINING,
        data=False,
    ),
    "graph_layers": Run(
        "",
        """
        BiasedAttention
        3 inputs of 12 to 20
        0 0.082 0.065 0.000 1.078 2.576 1.000 1.035 - 0.324 0.292
        GatedAttention
        0 0.116 0.108 0.000 1.662 1.647 1.000 1.080 0.401 0.658
        """,
        data=False,
    ),
    "greater_than": Run(
        "--pairs 8",
        """
        whole model, 32491 paths: 0.8769 [0.8410, 0.9128]
        integrated, 159 paths: 0.8150
        gradient, 158 paths: 0.6476
        no path, 0 paths: -0.7309
        embed mlp 0 -1.356
        mlp 0 9.1 v -0.192
        """,
        draws=True,
    ),
    "inert_sink": Run(
        f"{FEW} {DISTIL}",
        """
        the attention 0.29 0.44 0.60 0.78 0.82 0.73
        each head's messages 0.19 0.15 0.10 0.14 0.14 0.16
        the layer's output 0.20 0.13 0.07 0.08 0.11 0.38
        all edges 0.11 0.10 0.10 0.09 0.07 0.29
        without the sink's 0.11 0.10 0.10 0.11 0.10 0.74
        True 2 2
        """,
        draws=True,
    ),
    "low_rank_loss": Run(
        f"{FEW} {DISTIL}",
        """
        rank 64: loss 5.640
        rank 32: loss 5.903
        rank 8: loss 6.785
        rank 0: loss 7.599
        """,
    ),
    "massive_activations": Run(
        "--sequences 1 --length 16",
        """
        447 NaN 152.0 2476.0 2664.0
        Coordinates zeroed, of [447, 138]
        nothing 0.722 0.963 4.748
        massive, entering block 3 0.782 0.963 4.771
        massive, entering each later block too 0.827 0.972 9.004
        as many others, in the same blocks 0.722 0.963 4.744
        """,
    ),
    "molecule_sinks": Run(
        f"--layers 1 --molecules 32 --held_out 8 --epochs 1 {ONE_SEED}",
        # With dot products, a node of large norm takes the attention even before training. With gates it does not.
        """
        condition gated dot product
        test MAE 1.37 ± # 1.37
        peak share, highest layer 1.07 ± # 1.07
        scaled by 1 0 ± # 0 ±
        scaled by 32 0 ± # 31.2
        """,
        ROUNDING_IN_TRAINING,
    ),
    "monitor_training": Run(
        "--steps 4 --every 2 --windows 64",
        """
        learning rate 0.001
        the mean entropy stayed at 3.205
        The largest max_logit is 0.251 at step 1 and 0.276 at step 4.
        learning rate 0.03
        the mean entropy fell from 3.205 [#, #] to 2.621
        The largest max_logit is 0.251 at step 1 and 20.468 at step 4.
        """,
        ROUNDING_IN_TRAINING,
        draws=True,
    ),
    "movielens_routing": Run(
        f"--folder RATINGS --messages 80 --targets 40 --steps 4 --every 2 {TWO_SEEDS}",
        """
        validation AUROC 62.8 ± # 59.9 ± # 56.5 ± # 60.2
        test AUROC 57.2 ± # 46.0 ± # 40.9 ± # 35.0
        asymmetry across heads 0 ± 0 0.730 ± # 0 ± 0 0.861
        """,
        ROUNDING_IN_TRAINING,
        data=False,
    ),
    "patch_ioi": Run(
        "--first_layer 11",
        """
        With the sink: logit difference 2.94 clean, -1.94 corrupted.
        11.10 -0.23, 11.2 -0.10,
        Sink dropped: logit difference 2.45 clean, -1.34 corrupted.
        11.10 -0.20, 11.2 -0.08,
        """,
        data=False,
    ),
    "profile_wikitext": Run(
        f"{FEW} --untrained 2",
        # The untrained model's transports are at chance, and the trained models' are not.
        """
        == GPT-2
        First-token sink rate: 0.858
        isometry_deviation, ... layers: 0.130 ± # / 0.095 ± # / 0.215
        isometry_chance, ... layers: 0.069 ± # / 0.067 ± # / 0.067
        stored_isometry_deviation, ... layers: 0.138 ± # / 0.095 ± # / 0.195
        stored_uniform_isometry_deviation, ... layers: 0.149 ± # / 0.111 ± # / 0.342
        == GPT-2, untrained
        First-token sink rate: 0.000
        isometry_deviation, ... layers: 0.054 ± # / 0.052 ± # / 0.052
        isometry_chance, ... layers: 0.054 ± # / 0.052 ± # / 0.052
        == SmolLM2-135M
        First-token sink rate: 0.870
        isometry_deviation, ... layers: 0.179 ± # / 0.110 ± # / 0.108
        """,
    ),
    "protein_graphons": Run(
        f"--nodes 64 --graphs 10 --limit 60 --steps 40 {ONE_SEED}",
        # On PROTEINS, rounding moves the slope by a fifth and the variance by a tenth, so those are left open.
        """
        condition SmoothW SharpW PROTEINS MUTAG
        variance x 1000, smallest graphs 2.36 ± # 0.516
        largest variance over its bound 0.0189 ± # 0.00413
        log-log slope -2.50 ± # -2.53 ± # # ± # -2.26
        kernel mass 0.519 ± # 0.503 ± # 0.501 ± # 0.498
        accuracy, own attention 61.7
        accuracy, kernel attention 60.9
        accuracy of the commonest class 38.3 ± # 38.3 ± # 58.3 ± # 58.3
        accuracy at the training size 57.8 ± # 63.3 ± # 78.1 ± # 78.9
        accuracy at 64 nodes, kernel attention 58.6 ± # 76.6 ± # 79.7 ± # 77.3
        """,
        ROUNDING_IN_TRAINING,
    ),
    "retrieval_heads": Run(
        "--length 24 --prompts 1 --controls 1",
        """
        1 of 1 answers are right
        layer head 18 6 1.00
        none 1.00 4.27
        retrieval heads 0.00 4.31
        random 1 1.00 4.38
        """,
    ),
    "sae_features": Run(
        "--windows 4 --held_out 2 --length 16 --features 64 --steps 10",
        """
        no SAE 5.563 1.000 0.781 0.084
        SAE with its error term 5.563 1.000 0.781 0.084
        SAE alone 5.491 0.000 1.860 0.081
        head 0: feature 6, ... to feature 48, by 0.51
        head 2: feature 61, ... to feature 12, by 0.76
        """,
    ),
    "sweep_lengths": Run(
        f"--sequences 1 --longest 64 {DISTIL}",
        """
        16 2.738 0.054 0.127 0.069
        64 4.502 0.106 0.132 0.074
        """,
    ),
    "sweep_norms": Run(
        "--sequences 1 --length 16",
        """
        had its residual scaled
        2 0.000 0.000 0.000 0.000
        had its attention_input scaled
        2 0.000 0.000 0.667 0.667
        6 0.000 0.000 0.000 0.000
        """,
    ),
    "trace_fact": Run(
        "--length 60 --top 2000 --verify 1",
        """
        78 ' is' <- 78 ' is' -1.766 -1.814
        from 9.281,
        Without all that help: logit difference 1.32, and ' tiger' has probability 0.004.
        20 places on: logit difference 9.28, and ' tiger' has probability 0.722.
        """,
    ),
    "train_routing": Run(
        "--steps 1 --held_out 2 --length 8",
        """
        Held-out perplexity before: 394.3
        routing, ... loss change -0.383 ± #, edge-specific part 0.00014
        control, ... loss change -0.002 ± #, edge-specific part 0.000000000000
        control, ... loss change -0.060 ± #, edge-specific part 0.000000000000
        """,
        ROUNDING_IN_TRAINING,
    ),
    "vit_sinks": Run(
        "--controls 1",
        """
        Attention finds the same patches: True
        Top class: military uniform, with probability 0.887.
        10 0.538 0.001
        drop: sinks -0.104; random patches -0.004,
        renormalize: sinks +0.368; random patches -0.005,
        """,
        draws=True,
        data=False,
    ),
}


def first_line_not_in(output, quoted, tolerance):
    """The first of the quoted lines that the output does not show, in their order, or None.

    White space may differ. `#` stands for any number and `...` for any words. A whole number must be exact, and a
    decimal may be off by one in its last digit, or by `tolerance` of its size.
    """
    rest = " ".join(output.split())
    for line in quoted.strip().splitlines():
        pattern, decimals = r"(?<!\S)", []
        for part in re.split(r"(#|\.\.\.|[-+]?\d+\.\d+)", line.strip()):
            if part == "#":
                pattern += f"(?:{NUMBER}|nan)"
            elif part == "...":
                pattern += ".{0,100}?"
            elif re.fullmatch(r"[-+]?\d+\.\d+", part):
                pattern += f"({NUMBER})"
                last_digit = 10 ** -len(part.partition(".")[2])
                decimals.append(pytest.approx(float(part), rel=tolerance, abs=1.01 * last_digit))
            else:
                pattern += re.escape(part)
        # A lookahead, so that a near miss does not use up the start of a match.
        places = re.finditer(rf"(?=({pattern})(?!\.?\d))", rest)
        found = next((place for place in places if list(map(float, place.groups()[1:])) == decimals), None)
        if found is None:
            return line.strip()
        rest = rest[found.end(1) :]
    return None


@pytest.mark.parametrize(
    ("quoted", "is_shown"),
    [
        ("rank 8: loss 6.785 ± #", True),
        ("rank 8: ... 6.80", True),
        ("rank 8: loss 6.85", False),
        ("rank 8: loss -6.785", False),
        ("rank 9: loss 6.785", False),
        ("rank 8: loss 6", False),
        ("rank 8\nrank 0", True),
        ("rank 0\nrank 8", False),
        ("part 0.000000", True),
        ("part 0.00014", False),
    ],
)
def test_a_wrong_figure_is_noticed(quoted, is_shown):
    output = "rank 8:  loss 6.785 ± nan\nrank 0: loss 7.599, part 3.2e-22"
    assert (first_line_not_in(output, quoted, ROUNDING) is None) == is_shown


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
    # A narrower terminal would split the quoted tables.
    monkeypatch.setenv("COLUMNS", "110")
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
    assert first_line_not_in(output, run.prints, run.tolerance) is None, output
    if run.draws:
        picture = tmp_path / f"{name}.png"
        # Empty axes and text are grey, so only the data have colour.
        assert (np.ptp(pyplot.imread(picture)[..., :3], axis=-1) > 0.2).mean() > 0.005
        picture.unlink()
    assert list(tmp_path.iterdir()) == []
    assert settings() == before


def test_windows_from_the_start_of_a_split_are_those_of_the_whole(as_a_script, data_folder, gpt2_tokenizer):
    from common import wikitext

    lines = (data_folder / "wikitext-2-raw" / "wiki.valid.raw").read_text(encoding="utf-8").splitlines(True)
    whole = gpt2_tokenizer("\n".join(line if line.strip() else "" for line in lines), verbose=False).input_ids
    for count, length in ((1, 1), (3, 17), (100, 64)):
        assert wikitext(gpt2_tokenizer, count, length, "valid").flatten().tolist() == whole[: count * length]
    with pytest.raises(SystemExit, match=f"only {len(whole) // 64} windows"):
        wikitext(gpt2_tokenizer, 10**4, 64, "valid")
