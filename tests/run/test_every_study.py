"""`profile` and every experiment stop, resume and share their work in the same way."""

import inspect
import pickle
import subprocess
import sys
import time
from itertools import pairwise

import numpy as np
import pytest
from models import tiny_tokenizer, token_lists, words
from processes import LOOPBACK, TORCHRUN
from run.studies import INPUTS, MODEL, SOURCES, STUDIES, assert_same, run

import headwalk as hw

pytestmark = pytest.mark.filterwarnings("ignore::headwalk.HeadwalkWarning")


class Calls:
    """A forward= that counts its calls, and presses Ctrl-C in one of them."""

    def __init__(self, stop=None):
        self.stop, self.count = stop, 0

    def __call__(self, model, batch):
        self.count += 1
        if self.count == self.stop:
            raise KeyboardInterrupt
        return model(**batch)


def stopped(name, stop, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        run(name, forward=Calls(stop), **options)
    return caught.value.partial_report


def test_every_function_that_takes_batches_is_among_the_studies_and_has_every_option():
    functions = [getattr(hw, name) for name in hw.__all__ if inspect.isfunction(getattr(hw, name))]
    batched = {function for function in functions if "progress" in inspect.signature(function).parameters}
    assert batched - {hw.find_sinks} == {function for function, *_ in STUDIES.values()}
    for function in batched:
        assert {"distributed", "checkpoint", "checkpoint_seconds"} <= set(
            inspect.signature(function).parameters
        )
    with pytest.raises(TypeError, match=r"profile.*checkpiont"):
        hw.profile(MODEL, INPUTS, checkpiont="kept")
    with pytest.raises(hw.InputError, match="distributed takes"):
        run("compare", distributed="yes")


@pytest.mark.parametrize("name", STUDIES)
def test_a_run_stopped_at_any_call_resumes_to_the_same_result(name, tmp_path):
    calls = Calls()
    whole = run(name, forward=calls)
    for stop in sorted({*np.random.default_rng(0).integers(2, calls.count, 4).tolist(), calls.count}):
        path, rest = tmp_path / str(stop), Calls()
        stopped(name, stop, checkpoint=path)
        assert_same(run(name, forward=rest, checkpoint=path), whole)
    # Finished, it repeats only a little of one batch in each pass.
    again = Calls()
    assert_same(run(name, forward=again, checkpoint=path), whole)
    assert again.count <= min(4, calls.count / 2)


@pytest.mark.parametrize("name", STUDIES)
def test_a_checkpoint_of_other_arguments_is_refused_and_kept(name, tmp_path):
    run(name, checkpoint=tmp_path / "kept")
    content = (tmp_path / "kept").read_bytes()
    with pytest.raises(hw.FileError, match="another run"):
        run(name, checkpoint=tmp_path / "kept", **STUDIES[name][3])
    with pytest.raises(hw.FileError, match="its study"):
        run("graphons" if name == "profile" else "profile", checkpoint=tmp_path / "kept")
    assert (tmp_path / "kept").read_bytes() == content


def test_ctrl_c_in_the_last_patch_of_the_only_batch_keeps_all_the_others(tmp_path):
    options = {"batch_size": 5, "checkpoint": tmp_path / "kept"}
    whole = run("exact patches", batch_size=5, forward=Calls())
    # The source and the baseline come first, and then the four heads.
    kept = stopped("exact patches", 6, **options)
    assert kept.protocol["interrupted"] and kept.count("effect").values.flatten().tolist() == [5, 5, 5, 0]
    np.testing.assert_array_equal(kept["effect"][..., :3], whole["effect"][..., :3])
    assert "nterrupted" in str(kept)
    rest = Calls()
    assert_same(run("exact patches", forward=rest, **options), whole)
    # Three calls show that nothing has changed. Two more set the batch up again, for the one patch that is left.
    assert rest.count == 6


def test_a_begun_batch_belongs_to_its_own_inputs_sources_and_metric(tmp_path):
    def patch(inputs=INPUTS, sources=SOURCES, scale=None, stop=None):
        def metric(logits, batch):
            return logits[:, 3, 5] * (scale or [1.0])[0]

        return hw.patch_heads(
            MODEL,
            inputs,
            sources,
            metric=metric,
            forward=Calls(stop),
            checkpoint=tmp_path / "kept",
            progress=False,
        )

    with pytest.raises(KeyboardInterrupt):
        patch(stop=6)
    for change, cause in [
        ({"inputs": SOURCES}, "inputs"),
        ({"sources": INPUTS}, "inputs"),
        ({"scale": [1.1]}, "numbers"),
    ]:
        with pytest.raises(hw.FileError, match=cause):
            patch(**change)
    assert not patch().protocol["interrupted"]


@pytest.mark.parametrize(
    "name, stop", [("exact patches", 10), ("estimated patches", 13), ("length_sweep", 4)]
)
def test_an_experiment_goes_on_at_a_smaller_batch_size(name, stop, tmp_path):
    stopped(name, stop, checkpoint=tmp_path / "kept")
    resumed = run(name, forward=Calls(), checkpoint=tmp_path / "kept", batch_size=1)
    assert_same(resumed, run(name, forward=Calls()), rtol=1e-3, atol=1e-4)


def test_more_inputs_after_a_finished_run_are_verified_afresh(tmp_path):
    def patch(count, **options):
        return hw.patch_heads(
            MODEL,
            INPUTS[:count],
            SOURCES[:count],
            metric=lambda logits, batch: logits[:, 10, 5] * (1 + 99 * batch["input_index"]),
            method="gradient",
            verify=2,
            batch_size=1,
            progress=False,
            **options,
        )

    first = patch(1, checkpoint=tmp_path / "kept")
    longer = patch(5, checkpoint=tmp_path / "kept")
    assert not first["exact"].isnull().equals(longer["exact"].isnull())
    assert_same(longer, patch(5))


WORKER = """
import os, pickle, sys
from run.studies import STUDIES, run
from run.test_every_study import Calls

rank, folder = int(os.environ["RANK"]), sys.argv[1]
found = {}
for name in STUDIES:
    calls, path = Calls(), f"{folder}/{name}"
    shared = run(name, distributed=True, forward=calls)
    try:
        run(name, distributed=True, forward=Calls(calls.count if rank else None), checkpoint=path)
    except KeyboardInterrupt:
        found[name] = calls.count, shared, run(name, distributed=True, forward=Calls(), checkpoint=path)
with open(f"{folder}/{rank}.pickle", "wb") as file:
    pickle.dump(found, file)
"""


@pytest.mark.slow
def test_two_processes_give_what_one_does_and_resume_when_one_is_stopped(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    subprocess.run([*TORCHRUN, tmp_path / "worker.py", tmp_path], env=LOOPBACK, check=True, timeout=600)
    by_rank = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]
    for name in STUDIES:
        calls = Calls()
        alone = run(name, forward=calls)
        assert sum(found[name][0] for found in by_rank) == calls.count, name
        for found in by_rank:
            for result in found[name][1:]:
                assert_same(result, alone, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("command", ["ablate", "patch"])
@pytest.mark.slow
def test_a_killed_command_resumes_to_the_same_result_and_torchrun_gives_it_too(command, tmp_path):
    MODEL.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    texts = [words(ids) for ids in token_lists(*[12] * 41)]
    rows = [f"{source},{text},w5,w6" for source, text in pairwise(texts)]
    file = tmp_path / ("texts.txt" if command == "ablate" else "pairs.csv")
    file.write_text("\n".join(texts if command == "ablate" else ["source,input,right,wrong", *rows]))
    out, checkpoint = tmp_path / "result.json", tmp_path / "result.json.checkpoint"
    arguments = ["-m", "headwalk", command, tmp_path / "model", file, "--batch-size=2", "--device=cpu", "-q"]
    arguments += ["--by=layer"] if command == "ablate" else []

    with subprocess.Popen([sys.executable, *arguments, "--checkpoint-seconds=0", "--out", out]) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.2)
        process.kill()
    assert checkpoint.exists() and not out.exists()
    subprocess.run([sys.executable, *arguments, "--out", out], check=True, timeout=600)
    subprocess.run(
        [*TORCHRUN, *arguments, "--out", tmp_path / "two.json"], env=LOOPBACK, check=True, timeout=600
    )
    assert not list(tmp_path.glob("*.checkpoint*"))

    options = {"batch_size": 2, "progress": False}
    if command == "ablate":
        whole = hw.sink_ablation(tmp_path / "model", texts, by="layer", **options)
    else:
        metric = hw.logit_diff([" w5"] * 40, [" w6"] * 40)
        whole = hw.patch_heads(tmp_path / "model", texts[1:], texts[:-1], metric=metric, **options)
    for path in (out, tmp_path / "two.json"):
        assert_same(hw.Result.load(path), whole, rtol=1e-5, atol=1e-6)
