"""Several processes, and runs that are killed."""

import subprocess
import sys
import time

import numpy as np
import pytest
import reference
from models import tiny, token_lists
from processes import LOOPBACK, TORCHRUN

import headwalk as hw

INPUTS = token_lists(12, 30, 11, 25, 14, 10, 13)
WORKER = """
import os, sys
import headwalk as hw
from models import tiny, token_lists

rank, folder = int(os.environ["RANK"]), sys.argv[1]
model, inputs = tiny("llama"), token_lists(12, 30, 11, 25, 14, 10, 13)
options = dict(distributed=True, per_input=True, progress=False, batch_size=2)
for count in (7, 1):
    hw.profile(model, inputs[:count], **options).save(f"{folder}/{count}-{rank}.json")


def forward(model, batch):
    return model(**batch) if rank == 0 else 1 / 0


for name, more in [("sharded", dict(inputs=inputs[rank::2])), ("failed", dict(inputs=inputs, forward=forward))]:
    try:
        hw.profile(model, **options, **more)
    except Exception as error:
        open(f"{folder}/{name}-{rank}.txt", "w").write(str(error))
"""


def assert_equal_reports(a, b):
    assert a.protocol == b.protocol and list(a.data) == list(b.data)
    for name in a.data:
        np.testing.assert_allclose(a[name], b[name], rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.mark.slow
def test_two_processes_give_the_single_process_report(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    subprocess.run([*TORCHRUN, tmp_path / "worker.py", tmp_path], env=LOOPBACK, check=True, timeout=240)
    for rank in (0, 1):
        for count in (7, 1):
            merged = hw.Report.load(tmp_path / f"{count}-{rank}.json")
            alone = hw.profile(tiny("llama"), INPUTS[:count], per_input=True, progress=False, batch_size=2)
            assert merged.protocol == alone.protocol
            np.testing.assert_allclose(merged.stderr("entropy"), alone.stderr("entropy"), rtol=1e-4)
            reference.assert_matches(merged, reference.statistics(tiny("llama"), INPUTS[:count]))
        assert "different inputs" in (tmp_path / f"sharded-{rank}.txt").read_text()
        assert "division by zero" in (tmp_path / f"failed-{rank}.txt").read_text()


def stopping_after(batches, error=KeyboardInterrupt):
    ran = []

    def forward(model, batch):
        if len(ran) == batches:
            raise error
        ran.append(model(**batch))

    return forward


def run(checkpoint, inputs=INPUTS, model=None, **options):
    return hw.profile(
        model or tiny("llama"),
        inputs,
        **{"batch_size": 2, **options},
        per_input=True,
        progress=False,
        checkpoint=checkpoint,
    )


def test_a_resumed_run_does_only_what_was_left(tmp_path):
    with pytest.raises(MemoryError):
        run(tmp_path / "kept", forward=stopping_after(3, MemoryError))
    # The one batch that was left, and one finished batch to see that the model is the same.
    assert_equal_reports(run(tmp_path / "kept", iter(INPUTS), forward=stopping_after(2)), run(None))


def test_another_runs_checkpoint_is_refused_and_kept(tmp_path):
    path, tuned = tmp_path / "kept", tiny("llama")
    with pytest.raises(KeyboardInterrupt):
        run(path, forward=stopping_after(2))
    content = path.read_bytes()
    tuned.model.layers[1].self_attn.o_proj.weight.data *= 2
    for options in (
        dict(inputs=INPUTS[::-1]),
        dict(inputs=INPUTS[:2]),
        dict(layers=0),
        dict(model=tuned),
    ):
        with pytest.raises(hw.HeadwalkError, match="another run") as raised:
            run(path, **options)
        assert raised.value.partial_report is None
    model = tiny("llama")
    with pytest.raises(hw.HeadwalkError, match="its edits"), hw.intervene(model, hw.AblateSink()):
        run(path, model=model)
    assert path.read_bytes() == content
    for damaged, message in (
        (content[:-20], "damaged"),
        (b"notes", "damaged"),
        (content.replace(b'"version":"6"', b'"version":"7"'), "newer"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(hw.HeadwalkError, match=message):
            run(path)
        assert path.read_bytes() == damaged


@pytest.mark.slow
def test_the_command_resumes_after_a_kill_and_runs_under_torchrun(tmp_path):
    inputs = token_lists(*[20] * 301)
    tiny("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "ids.jsonl").write_text("\n".join(map(str, inputs)))
    out, checkpoint = tmp_path / "report.json", tmp_path / "report.json.checkpoint"
    command = [
        "-m",
        "headwalk",
        "profile",
        tmp_path / "model",
        tmp_path / "ids.jsonl",
        "--batch-size=1",
        "--device=cpu",
        "--checkpoint-seconds=0",
        "--out",
        out,
    ]
    with subprocess.Popen([sys.executable, *command]) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert checkpoint.exists() and not out.exists()
    whole = hw.profile(tmp_path / "model", inputs, progress=False)
    for launcher in ([sys.executable], TORCHRUN):
        subprocess.run(
            [*launcher, *command, "--checkpoint-seconds=60"], env=LOOPBACK, check=True, timeout=240
        )
        reference.assert_same(hw.Report.load(out), whole)
        assert hw.Report.load(out).protocol == whole.protocol
        assert not list(tmp_path.glob("*.checkpoint*"))
        out.unlink()


def test_a_checkpoint_notices_one_changed_weight_in_the_model_or_its_routing(tmp_path):
    model = tiny("llama")
    routing = hw.CrossHeadRouting(model)
    with hw.intervene(model, routing):
        run(tmp_path / "kept", model=model)
        for weight, what in ((routing.gates["1"].weight, "its edits"), (model.lm_head.weight, "its model")):
            weight.data[1, 2] += 0.5
            with pytest.raises(hw.HeadwalkError, match=what):
                run(tmp_path / "kept", model=model)
