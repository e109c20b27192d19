"""What a saved file holds and leaves out, and which files open."""

import json
import re
import warnings

import numpy as np
import pytest
import reference
import safetensors
import safetensors.torch
import torch
from folders import FIXTURES
from models import tiny, token_lists
from transformers import AutoModelForCausalLM

import headwalk as hw
from headwalk.errors import warn

MODEL, INPUTS = tiny("llama"), token_lists(12, 9, 10)
QUIET = {"progress": False}


def captured(model):
    with hw.capture(model) as run:
        model(torch.tensor(INPUTS[:1]))
    return run


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*-v?.json")), ids=lambda path: path.stem)
def test_a_file_of_every_version_opens_whole(path, tmp_path):
    document, opened = json.loads(path.read_text()), hw.Result.load(path)
    opened.save(tmp_path / "again.json")
    for result in (opened, hw.Result.load(tmp_path / "again.json")):
        arrays = document["variables"] | document["coordinates"]
        assert set(result.data.variables) == set(arrays)
        for name, entry in arrays.items():
            assert list(result.data[name].dims) == entry["dims"]
            expected = np.array(entry["data"], dtype=float if entry["type"] == "float" else None)
            np.testing.assert_array_equal(result.data[name], expected)
        assert {name: result.protocol[name] for name in document["protocol"]} == document["protocol"]
    assert str(result) == str(opened) and document["protocol"]["model"] in str(opened)
    assert opened.findings() and "data:image/png" in opened.to_html()


def test_a_released_result_is_in_the_stored_basis():
    for name in ("report-v1", "report-v2", "comparison-v1"):
        result = hw.Result.load(FIXTURES / f"{name}.json")
        assert result.protocol["basis"] == "stored" and "basis: stored" in " ".join(str(result).split())


def test_the_facts_in_a_released_files_labels_are_read_as_data(tmp_path):
    document = json.loads((FIXTURES / "report-v1.json").read_text())
    document["protocol"]["statistics"][0] = "Sinks(threshold=0.3, prefix='late_', queries=slice(4, None, 1))"
    document["variables"] = {
        name.replace("entropy", "late_entropy"): array for name, array in document["variables"].items()
    }
    (tmp_path / "old.json").write_text(json.dumps(document))
    report, unchanged = hw.Report.load(tmp_path / "old.json"), hw.Report.load(FIXTURES / "report-v1.json")
    np.testing.assert_array_equal(report.interval("late_entropy"), unchanged.interval("entropy"))
    assert "Sinks covers only the rows that its queries= chose." in report.findings()
    assert not any("covers only" in line for line in unchanged.findings())


@pytest.fixture
def saved(tmp_path):
    hw.profile(MODEL, INPUTS, stats=hw.Sinks(), layers=0, **QUIET).save(tmp_path / "r.json")
    return tmp_path / "r.json"


def test_no_result_with_one_changed_digit_opens(saved):
    text = saved.read_text()
    digits = list(re.finditer(r"\d", text))
    assert len(digits) > 160
    for digit in digits:
        saved.write_text(f"{text[: digit.start()]}{(int(digit[0]) - 1) % 10}{text[digit.end() :]}")
        with pytest.raises(hw.FileError, match="damaged"):
            hw.Result.load(saved)


@pytest.mark.parametrize(
    "damage", [r"", r'"digesT": "\1", ', r'"digest": "", ', r'"digest": null, ', r'"digest": "\1\1", ']
)
def test_a_result_does_not_open_without_its_digest(saved, damage):
    saved.write_text(re.sub(r'"digest": "(\w+)", ', damage, saved.read_text()))
    with pytest.raises(hw.FileError, match="does not match its digest"):
        hw.Result.load(saved)


def test_a_result_may_be_indented_and_given_other_line_ends(saved):
    expected = hw.Result.load(saved)
    saved.write_text(json.dumps(json.loads(saved.read_text()), indent=2), newline="\r\n")
    assert hw.Result.load(saved).data.identical(expected.data)


@pytest.mark.parametrize("kind", ["capture", "routing"])
def test_a_changed_capture_or_routing_is_refused(kind, tmp_path):
    path = tmp_path / "file.safetensors"
    (captured(MODEL) if kind == "capture" else hw.CrossHeadRouting(MODEL)).save(path)
    load = hw.load_capture if kind == "capture" else lambda path: hw.CrossHeadRouting.load(path, MODEL)
    load(path)
    content, tensors = path.read_bytes(), safetensors.torch.load_file(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    without_digest = {name: text for name, text in metadata.items() if name != "digest"}
    for damaged in (
        content[:-1] + bytes([content[-1] ^ 1]),
        safetensors.torch.save(tensors, without_digest),
        safetensors.torch.save(tensors, metadata | {"digest": ""}),
        safetensors.torch.save(tensors, metadata | {"version": "1"}),
    ):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(hw.FileError, match="does not match its digest"):
            load(tmp_path / "damaged")


def test_a_models_folder_is_in_no_output(tmp_path):
    folder, out = tmp_path / "private-project" / "my-model", tmp_path / "out"
    MODEL.save_pretrained(folder)
    out.mkdir()
    model = AutoModelForCausalLM.from_pretrained(folder)
    report = hw.profile(str(folder), INPUTS, stats=hw.Walk(), checkpoint=out / "checkpoint", **QUIET)
    report.save(out / "report")
    report.to_html(out / "page")
    hw.compare(str(folder), model, INPUTS, **QUIET).save(out / "comparison")
    run = captured(model)
    run.save(out / "capture")
    run.explore().save(out / "explorer")
    hw.CrossHeadRouting(model).save(out / "routing")
    files = {path.name: path.read_bytes() for path in out.iterdir() if path.suffix != ".lock"}
    assert len(files) == 7 and report.protocol["model"] == "my-model"
    assert [name for name, content in files.items() if b"private-project" in content] == []
    # A checkpoint knows its model by the weights alone.
    assert [name for name, content in files.items() if b"my-model" not in content] == ["checkpoint"]


def warning_inputs(error=None):
    warn("A reader's warning about /home/someone/My Texts/corpus.txt, and not 1/2 or openai/gpt2.")
    yield from INPUTS
    if error is not None:
        raise error


NOTE = "A reader's warning about corpus.txt, and not 1/2 or openai/gpt2."


@pytest.mark.parametrize(
    "run",
    [
        hw.profile,
        hw.norm_sweep,
        lambda *given, **options: hw.compare(MODEL, *given, **options),
        lambda *given, **options: hw.sink_ablation(*given, min_length=4, **options),
        lambda *given, **options: hw.length_sweep(*given, lengths=[4, 8], **options),
        lambda *given, **options: hw.edge_effects(*given, metric=hw.logit_diff(7, 11), top=2, **options),
    ],
)
def test_whatever_a_run_is_warned_of_is_saved(run, tmp_path):
    with pytest.warns(hw.HeadwalkWarning, match="/home/someone") as warned:
        run(MODEL, warning_inputs(), **QUIET).save(tmp_path / "r.json")
    others = {str(each.message) for each in warned if each.category is hw.HeadwalkWarning}
    notes = hw.Result.load(tmp_path / "r.json").protocol["notes"]
    assert notes.count(NOTE) == 1 and {text for text in others if "someone" not in text} <= set(notes)


def test_a_partial_result_and_a_watch_keep_their_own_warnings_and_no_others():
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(OSError, match="unplugged") as raised:
            hw.profile(MODEL, warning_inputs(OSError("unplugged")), batch_size=1, **QUIET)
        with hw.watch(MODEL, stats=hw.Walk()) as probe:
            MODEL(torch.tensor([next(warning_inputs())]))
        warn("After the block.")
    assert NOTE in raised.value.partial_report.protocol["notes"]
    assert probe.report().protocol["notes"] == [NOTE]
    assert hw.profile(MODEL, INPUTS, stats=hw.Walk(), **QUIET).protocol["notes"] == []


def test_the_fixtures_of_todays_versions_hold_todays_values():
    report = hw.Report.load(FIXTURES / "report-v3.json")
    reference.assert_same(report, fresh := hw.profile(MODEL, INPUTS, **QUIET))
    assert report._input_digests == fresh._input_digests and len(report._input_digests) == len(INPUTS)
    layers = hw.load_capture(FIXTURES / "capture-v2.safetensors")
    torch.testing.assert_close(layers[1].energy(), captured(MODEL)[1].energy())
    routing = hw.CrossHeadRouting.load(FIXTURES / "routing-v2.safetensors", MODEL)
    assert routing.strength == 0.7 and all((weights == 0.25).all() for weights in routing.parameters())


def test_a_released_capture_gives_its_energy_only_in_the_stored_basis():
    layer = hw.load_capture(FIXTURES / "capture-v1.safetensors")[0]
    with pytest.raises(hw.HeadwalkError, match="basis='stored'"):
        layer.energy()
    assert layer.energy(basis="stored").sum(-1).tolist() == pytest.approx([0.55496, 0.57517], rel=1e-4)
