"""What goes wrong round a long run costs none of its work."""

import os
import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import reference
from models import TEMPLATE, tiny, tiny_tokenizer, token_lists, words

import headwalk as hw
from headwalk.data import processing

MODEL, INPUTS = tiny("llama"), token_lists(12, 14, 11, 13)


def run(checkpoint, inputs=INPUTS, model=MODEL, **options):
    return hw.profile(
        model, inputs, batch_size=1, progress=False, checkpoint=checkpoint, checkpoint_seconds=0, **options
    )


def with_actions(inputs, actions):
    """Each action is done before the input of its number."""
    for number, value in enumerate(inputs):
        actions.get(number, lambda: None)()
        yield value


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_run_goes_on_when_its_checkpoint_cannot_be_written(tmp_path, comes_back):
    folder = tmp_path / "scratch"
    folder.mkdir()
    actions = {1: lambda: shutil.rmtree(folder), **({3: folder.mkdir} if comes_back else {})}
    with pytest.warns(hw.HeadwalkWarning, match="could not be written") as warned:
        report = run(folder / "kept", with_actions(INPUTS, actions))
    reference.assert_matches(report, reference.statistics(MODEL, INPUTS))
    (note,) = (str(each.message) for each in warned if "checkpoint" in str(each.message))
    assert note in report.protocol["notes"] and str(tmp_path) not in note
    assert (folder / "kept").exists() == comes_back


def test_a_second_run_with_the_same_checkpoint_is_refused(tmp_path):
    def second():
        with pytest.raises(hw.FileError, match="Another run is writing"):
            run(tmp_path / "kept", model=tiny("llama"))

    first = run(tmp_path / "kept", with_actions(INPUTS, {0: second, 2: second}))
    reference.assert_matches(first, reference.statistics(MODEL, INPUTS))
    reference.assert_same(run(tmp_path / "kept"), first)
    assert os.listdir(tmp_path) == ["kept"]


def test_another_number_of_processes_does_not_silently_start_afresh(tmp_path):
    run(tmp_path / "kept.1-of-2", INPUTS[:1])
    with pytest.raises(hw.FileError, match="number of processes was 2"):
        run(tmp_path / "kept")
    (tmp_path / "kept.1-of-2").rename(tmp_path / "kept.old")
    assert run(tmp_path / "kept").protocol["inputs"] == 4


def test_a_template_that_prints_the_date_resumes_after_midnight(tmp_path, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "w{{ strftime_now('%d') | int + 10 }} " + TEMPLATE
    talks = [[{"role": "user", "content": words(ids)}] for ids in INPUTS]
    today = run(None, talks, tokenizer=tokenizer)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "kept", with_actions(talks, {2: ctrl_c}), tokenizer=tokenizer)
    for module in (processing, sys.modules["transformers.utils.chat_template_utils"]):
        monkeypatch.setattr(module, "datetime", Tomorrow)
    assert abs(run(None, talks, tokenizer=tokenizer)["entropy"] - today["entropy"]).max() > 1e-3
    reference.assert_same(run(tmp_path / "kept", talks, tokenizer=tokenizer), today)


def test_a_checkpoint_names_no_folder(tmp_path):
    MODEL.save_pretrained(tmp_path / "model")
    run(tmp_path / "kept", model=tmp_path / "model")
    assert tmp_path.name.encode() not in (tmp_path / "kept").read_bytes()


# Both ranks are forked from one import, and meet in a file. Each exits by itself, as no launcher kills it.
RANKS = """
import glob, os, sys
import torch.distributed as dist
from transformers import LlamaForCausalLM
from headwalk.cli import job, main

load = job.load_model


def rank(number, fault):
    sys.stderr = open(f"{fault}-{number}.txt", "w", buffering=1)
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/{fault}.store", rank=number, world_size=2)
    # In a list, since a hook's own numbers and strings would make it another run.
    calls, case = [], [fault, number]

    def spoil(module, args):
        calls.append(1)
        if len(calls) == 2 and case == ["death", 1]:
            os._exit(9)
        if len(calls) == 2 and case == ["save", 0]:
            os.mkdir("save.json")

    def spoilt(*args):
        model = load(*args)
        model.model.embed_tokens.register_forward_pre_hook(spoil)
        return model

    job.load_model = spoilt
    out = fault.removesuffix("-again")
    sys.argv = f"headwalk profile model ids.jsonl -q --batch-size 1 --checkpoint-seconds 0 --out {out}.json".split()
    try:
        main()
    except SystemExit as stop:
        os._exit(stop.code)


for fault in ("save", "save-again", "death", "death-again"):
    if fault == "save-again":
        os.rmdir("save.json")
    children = [os.fork() or rank(number, fault) for number in (0, 1)]
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    print("OUTCOME", fault, *statuses, len(glob.glob("*.checkpoint.*")), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.slow
def test_checkpoints_outlive_a_failed_save_and_a_dead_process(tmp_path):
    MODEL.save_pretrained(tmp_path / "model")
    Path(tmp_path, "ids.jsonl").write_text("\n".join(map(str, INPUTS)))
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, "-c", RANKS],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    outcomes = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("OUTCOME")]
    # Each rank's exit status, and how many checkpoints are left.
    assert outcomes == [
        ["save", "1", "1", "2"],
        ["save-again", "0", "0", "0"],
        ["death", "1", "9", "2"],
        ["death-again", "0", "0", "0"],
    ], done.stderr
    for name, cause in {
        "save-0": "Cannot write",
        "save-1": "Lost contact",
        "death-0": "Lost contact",
    }.items():
        lines = (tmp_path / f"{name}.txt").read_text().splitlines()
        (error,) = (line for line in lines if not line.startswith("warning:"))
        assert error.startswith("error:") and cause in error
    for name in ("save.json", "death.json"):
        reference.assert_matches(hw.Report.load(tmp_path / name), reference.statistics(MODEL, INPUTS))
