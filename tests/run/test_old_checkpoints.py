"""A run that a release began can be finished, under the definitions that it began with."""

import json

import numpy as np
import pytest
import reference
import safetensors
from folders import FIXTURES
from models import tiny, token_lists

import headwalk as hw
from headwalk.files import sealed
from headwalk.hosts.fingerprints import weights_checksum

MODEL, INPUTS = tiny("llama"), token_lists(12, 30, 11, 25, 14, 10, 13)
AS_RELEASED = [hw.Sinks(threshold=0.3), hw.Walk(), hw.Transport(basis="stored"), hw.Energy(basis="stored")]


def place(version, path, claimed_version=None, **changes):
    """Copy a fixture, which holds the first four inputs. Random weights differ in their last bit between machines."""
    with safetensors.safe_open(FIXTURES / f"checkpoint-v{version}.safetensors", "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
    fields = json.loads(metadata["fields"])
    if "model" in fields["run"]:
        fields["run"]["model"][2] = weights_checksum(MODEL)
    else:
        fields["run"]["weights"] = weights_checksum(MODEL)
    if "facts" in changes:
        fields["facts"] += changes.pop("facts")
    fields["run"] |= changes
    metadata |= {"fields": json.dumps(fields), "version": str(claimed_version or version)}
    path.write_bytes(sealed(tensors, metadata))


def run(checkpoint, **options):
    return hw.profile(
        MODEL, INPUTS, batch_size=2, per_input=True, progress=False, checkpoint=checkpoint, **options
    )


def assert_finishes(report):
    whole = run(None, stats=AS_RELEASED)
    assert report.keys() == whole.keys()
    for key in whole:
        expected = whole.per_input(key).copy()
        if key == "isometry_chance":
            expected[:4] = np.nan
        np.testing.assert_allclose(report.per_input(key), expected, rtol=1e-4, atol=1e-6, err_msg=key)
        np.testing.assert_allclose(report[key], expected.mean("input"), rtol=1e-4, atol=1e-6, err_msg=key)
    assert (report.count("isometry_chance") == 3).all()
    assert any("only the later inputs" in note for note in report.protocol["notes"])


@pytest.mark.parametrize("version", [1, 4])
def test_a_released_checkpoint_resumes_with_what_its_refusal_asks_for(tmp_path, version):
    place(version, tmp_path / "kept")
    with pytest.raises(hw.FileError, match="differs in its statistics") as refusal:
        run(tmp_path / "kept")
    assert f"stats=[{', '.join(f'hw.{stat}' for stat in AS_RELEASED)}]" in str(refusal.value)
    calls = []
    report = run(
        tmp_path / "kept", stats=AS_RELEASED, forward=lambda model, batch: calls.append(model(**batch))
    )
    # Two batches are left, and after version 1 a finished one is run again.
    assert len(calls) == (2 if version == 1 else 3)
    assert_finishes(report)
    assert_finishes(run(tmp_path / "kept", stats=AS_RELEASED))


def test_todays_version_resumes(tmp_path):
    place(6, tmp_path / "kept")
    reference.assert_same(run(tmp_path / "kept"), run(None))


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"statistics": ["AttentionTo({'a': 0})"]}, "since been corrected"),
        ({"edits": ["Knockout(matching('end'), 0)"]}, "since been corrected"),
        ({"max_rows": 8, "facts": [["sampled rows", "", -1]]}, "since been corrected"),
        ({"claimed_version": 3}, "no release wrote version 3"),
    ],
)
def test_what_cannot_be_finished_is_refused(tmp_path, changes, cause):
    place(4, tmp_path / "kept", **changes)
    with pytest.raises(hw.FileError, match=cause):
        run(tmp_path / "kept", stats=AS_RELEASED)
