import json

import numpy as np
import pytest
import xarray as xr
from folders import FIXTURES
from models import tiny, token_lists

import headwalk as hw

MODEL, INPUTS = tiny("llama"), token_lists(12, 30, 10, 25, 11)


def profile(inputs=INPUTS, **options):
    stats = [hw.Sinks(), hw.Walk(), hw.Transport(max_edges=100)]
    return hw.profile(
        MODEL, inputs, **{"stats": stats, "per_input": True, "progress": False, "batch_size": 1, **options}
    )


def test_labels_errors_and_protocol():
    report = profile()
    assert report["sink_rate"].dims == ("layer",) and report["entropy"].dims == ("layer", "head")
    np.testing.assert_allclose(
        report.stderr("entropy"), report.per_input("entropy").std("input", ddof=1) / 5**0.5
    )
    assert report.count("walk_drift").values.tolist() == [0, 5]
    assert report.protocol["lengths"] == {"min": 10, "max": 30, "total": 88}
    assert (report.protocol["edges"], report.protocol["thresholds"]) == ("sampled", {"sink_rate": None})
    with pytest.raises(KeyError, match="Did you mean 'sink_rate'"):
        report["sinkrate"]
    with pytest.raises(hw.HeadwalkError, match="per_input=True"):
        profile(per_input=False).per_input("entropy")


def test_merging_equals_one_run():
    merged, whole = profile(INPUTS[:1]).merge(profile(INPUTS[1:3]), profile(INPUTS[3:])), profile()
    xr.testing.assert_allclose(merged.data, whole.data, rtol=1e-9)
    assert merged.protocol == whole.protocol


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"layers": [1]}, "layers"),
        ({"stats": [hw.Sinks(threshold=0.2)]}, "statistics"),
        ({"per_input": False}, "per-input"),
    ],
)
def test_unlike_reports_do_not_merge(options, cause):
    with pytest.raises(hw.InputError, match=cause):
        profile().merge(profile(**options))


def test_frame_and_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = profile()
    frame = report.to_frame()
    assert list(frame) == ["key", "layer", "module", "head", "mean", "stderr", "count"]
    assert (
        frame.query("key == 'entropy' and layer == 1 and head == 2")["mean"].item() == report["entropy"][1, 2]
    )
    assert f"{float(report['walk_norm'][1]):.3f}" in str(report)
    assert max(map(len, str(report).splitlines())) <= 80


def test_a_saved_report_comes_back_identical(tmp_path):
    report = profile()
    report.save(tmp_path / "r.json")
    xr.testing.assert_identical(hw.Report.load(str(tmp_path / "r.json")).data, report.data)
    json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(hw.HeadwalkError, match="No space"):
        profile().save(tmp_path / "r.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda d: json.dumps(d)[:900], "damaged"),
        (lambda d: "", "damaged"),
        (lambda d: "[1]", "not a headwalk"),
        (lambda d: json.dumps({**d, "version": 99}), "newer"),
        (lambda d: json.dumps({**d, "protocol": {}}), "damaged"),
        (lambda d: d["variables"].pop("entropy_count") and json.dumps(d), "damaged"),
        (lambda d: d["variables"]["entropy"]["data"].pop() and json.dumps(d), "damaged"),
    ],
)
def test_damaged_and_newer_files_are_named(tmp_path, damage, cause):
    (tmp_path / "r.json").write_text(damage(json.loads((FIXTURES / "report-v1.json").read_text())))
    with pytest.raises(hw.HeadwalkError, match=cause):
        hw.Report.load(tmp_path / "r.json")
