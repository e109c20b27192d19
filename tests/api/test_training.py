"""`TrainingMonitor`, `series` and `CrossHeadRouting`, under transformers' own Trainer."""

import json
import math
import subprocess
import warnings

import head_reference
import numpy as np
import pytest
import reference
import torch
import transformers as tf
from folders import FIXTURES
from models import attachments, padded, tiny, token_lists
from processes import LOOPBACK, TORCHRUN

import headwalk as hw

INPUTS = token_lists(12, 20, 11, 25, 14, 10, 13, 16)
KEYS = [f"attention/{key}" for key in ("first_token_sink_rate", "sink_rate", "entropy", "max_logit")]
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


class Reporter(tf.TrainerCallback):
    """Stands where TensorBoard's callback does: before the user's."""

    def __init__(self):
        self.logs = {}

    def on_log(self, args, state, control, logs, **_):
        self.logs.setdefault(state.global_step, {}).update(logs)


def collate(rows):
    batch = padded([row["input_ids"] for row in rows])
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(model, folder, *callbacks, packs=False, resume=None, **options):
    """Every step takes all the inputs. Gives the logs by step."""
    settings = dict(
        max_steps=4, per_device_train_batch_size=8, learning_rate=1e-2, logging_steps=1, save_strategy="no",
        use_cpu=True, disable_tqdm=True, remove_unused_columns=False, report_to="none",
    )  # fmt: skip
    tf.Trainer(
        model,
        tf.TrainingArguments(str(folder), **settings | options),
        tf.DataCollatorWithFlattening() if packs else collate,
        [{"input_ids": ids} for ids in INPUTS],
        callbacks=[reporter := Reporter(), *callbacks],
    ).train(resume)
    return reporter.logs


def assert_logged(logs, model, rtol=1e-4):
    values = reference.statistics(model, INPUTS)
    highest = max(head_reference.of_input(model, ids, [[0]])["max_logit"].max() for ids in INPUTS)
    expected = [
        values["first_token_sink_rate"].mean(),
        values["sink_rate"].mean(0).max(),
        values["entropy"].mean(),
    ]
    # Rounding can tip a rate.
    kept = slice(None) if rtol == 1e-4 else slice(2, None)
    np.testing.assert_allclose([logs[key] for key in KEYS][kept], [*expected, highest][kept], rtol)


SETTINGS = {
    "plain": {},
    "accumulation": dict(per_device_train_batch_size=2, gradient_accumulation_steps=4),
    "checkpointing": dict(
        gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False}
    ),
    "reentrant": dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True}),
    "autocast": dict(bf16=True),
    "packing": dict(packs=True, per_device_train_batch_size=4, gradient_accumulation_steps=2),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("attention, dropout", [("sdpa", 0.0), ("sdpa", 0.2), ("eager", 0.2)])
def test_it_logs_the_steps_own_batches_and_leaves_the_weights_bit_identical(
    tmp_path, setting, attention, dropout
):
    plain, watched, earlier = (tiny("llama", attention, attention_dropout=dropout) for _ in range(3))
    monitor, options = hw.TrainingMonitor(2), dict(SETTINGS[setting], lr_scheduler_type="constant")
    unwatched, logs = train(plain, tmp_path, **options), train(watched, tmp_path, monitor, **options)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert [step for step in logs if KEYS[0] in logs[step]] == [2, 4] == list(monitor.reports)
    assert [logs[step]["loss"] for step in range(1, 5)] == [unwatched[step]["loss"] for step in range(1, 5)]
    assert monitor.reports[4].protocol["inputs"] == 8 and attachments(watched)[1] == attachments(plain)[1]
    assert not any(module._forward_pre_hooks for module in watched.modules())
    if not dropout:
        train(earlier, tmp_path, **options, max_steps=3)
        assert_logged(logs[4], earlier, 2**-3 if setting == "autocast" else 1e-4)


def test_nothing_is_attached_on_other_steps(tmp_path):
    model, hooked = tiny("llama"), []
    model.register_forward_hook(lambda *_: hooked.append(any(m._forward_pre_hooks for m in model.modules())))
    train(model, tmp_path, hw.TrainingMonitor(3), logging_first_step=True)
    assert hooked == [True, False, True, False]


@pytest.mark.parametrize("fault", ["one step", "for good"])
def test_a_step_that_is_not_finite_is_logged_as_nan(tmp_path, fault):
    model, monitor, calls = tiny("llama"), hw.TrainingMonitor(1), []

    def overflow(module, args, output):
        calls.append(None)
        return output * math.inf if len(calls) == 2 else output

    model.model.layers[0].self_attn.k_proj.register_forward_hook(overflow)
    if fault == "one step":
        # As a gradient scaler skips the step.
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    with pytest.warns(hw.HeadwalkWarning, match="NaN at step 2.*non-finite"):
        logs = train(model, tmp_path, monitor)
    is_nan = [False, True, *[fault == "for good"] * 2]
    assert [[math.isnan(logs[step][key]) for step in range(1, 5)] for key in KEYS] == [is_nan] * 4
    series = monitor.series()
    assert series["max_logit"].isnull().all(["layer", "head"]).values.tolist() == is_nan
    assert series.count("entropy").sel(layer=0, head=0).values.tolist() == [8 * (not nan) for nan in is_nan]


def test_what_cannot_work_fails_before_the_first_step(tmp_path):
    with pytest.raises(hw.InputError, match="Layer 7 is out of range"):
        train(tiny("llama"), tmp_path, hw.TrainingMonitor(1000, layers=7))
    with pytest.raises(hw.InputError, match="at least 1"):
        hw.TrainingMonitor(0)


WORKER = """
import json, os, sys, torch
import headwalk as hw
from models import tiny
from api.test_training import train

rank, folder = os.environ["RANK"], sys.argv[1]
options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, ddp_backend="gloo", max_steps=2)
plain, watched, broken, routed = (tiny("llama") for _ in range(4))
train(plain, folder, **options)
logs = train(watched, folder, hw.TrainingMonitor(1), **options)
assert all(map(torch.equal, plain.parameters(), watched.parameters()))
broken.model.embed_tokens.register_forward_hook(lambda m, a, output: output / (rank == "0"))
nan = train(broken, folder, hw.TrainingMonitor(1), **options)
routed.requires_grad_(False).routing = hw.CrossHeadRouting(routed)
with hw.intervene(routed, routed.routing):
    train(routed, folder, **options)
json.dump([logs[1], nan[1], routed.routing.gates["1"].bias.tolist()], open(f"{folder}/{rank}.json", "w"))
# One of gloo's threads aborts the process if it is still at work as Python exits.
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    subprocess.run([*TORCHRUN, tmp_path / "worker.py", tmp_path], env=LOOPBACK, check=True, timeout=300)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for logs, nan, routes in results:
        assert_logged(logs, tiny("llama"))
        assert math.isnan(nan["attention/entropy"]) and any(routes) and routes == results[0][2]


def checkpoints():
    stats = [hw.Sinks(), hw.MaxLogit()]
    return {
        step: hw.profile(tiny("llama", seed=step), INPUTS, stats=stats, progress=False)
        for step in (30, 0, 10)
    }


def test_a_series_of_checkpoints_plots_against_step(tmp_path):
    reports = checkpoints()
    hw.series(reports).save(tmp_path / "series.json")
    for series in map(hw.Result.load, (tmp_path / "series.json", FIXTURES / "series-v1.json")):
        for step, report in reports.items():
            np.testing.assert_allclose(series["entropy"].sel(step=step), report["entropy"], rtol=1e-4)
        line = series.plot("max_logit").lines[1]
        assert line.get_xdata().tolist() == [0, 10, 30] and len(series.plot()) == 3
        np.testing.assert_allclose(
            line.get_ydata(), [reports[n]["max_logit"][1].max() for n in (0, 10, 30)], 1e-4
        )
    assert "max_logit is the maximum" in series.to_html()
    for other, name in (
        (dict(), "statistics"),
        (dict(stats=[hw.Sinks(), hw.MaxLogit()], layers=0), "layers"),
    ):
        with pytest.raises(hw.InputError, match=f"differ in their {name}"):
            hw.series(reports | {5: hw.profile(tiny("llama"), INPUTS, **other, progress=False)})


@pytest.mark.parametrize("setting", SETTINGS)
def test_routing_trains_by_the_recipe(tmp_path, setting):
    model = tiny("llama").requires_grad_(False)
    model.routing = hw.CrossHeadRouting(model)
    with warnings.catch_warnings(), hw.intervene(model, model.routing):
        warnings.simplefilter("error", hw.HeadwalkWarning)
        logs = train(model, tmp_path, hw.TrainingMonitor(2), **SETTINGS[setting], max_steps=6)
    assert logs[6]["loss"] < logs[1]["loss"] and math.isfinite(logs[6]["attention/entropy"])
    model.routing.save(tmp_path / "routes.safetensors")
    loaded = hw.CrossHeadRouting.load(tmp_path / "routes.safetensors", tiny("llama"))
    assert all(
        torch.equal(a, b) and a.any()
        for a, b in zip(loaded.parameters(), model.routing.parameters(), strict=True)
    )


def test_routing_resumes_from_the_trainers_checkpoint(tmp_path):
    def trained(**options):
        model = tiny("llama").requires_grad_(False)
        model.routing = hw.CrossHeadRouting(model)
        with hw.intervene(model, model.routing):
            train(model, tmp_path, save_strategy="steps", save_steps=2, **options)
        return model.routing

    whole, resumed = trained(), trained(resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(list(resumed.parameters()), list(whole.parameters()))
    with pytest.raises(hw.FileError, match="CrossHeadRouting"):
        hw.profile(tmp_path / "checkpoint-2", INPUTS, stats=hw.MaxLogit(), progress=False)


def test_with_lora_a_checkpoint_is_loaded_by_peft(tmp_path):
    import peft

    tiny("llama").save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    model.routing = hw.CrossHeadRouting(model)
    with hw.intervene(model, model.routing):
        logs = train(model, tmp_path, hw.TrainingMonitor(4), save_strategy="steps", save_steps=4)
    assert model.routing.gates["0"].bias.any() and math.isfinite(logs[4]["attention/entropy"])
    with pytest.raises(hw.FileError, match="AutoPeftModelForCausalLM"):
        hw.profile(tmp_path / "checkpoint-4", INPUTS)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "checkpoint-4"))
    assert hw.profile(loaded, INPUTS, stats=hw.MaxLogit(), progress=False).protocol["inputs"] == 8
