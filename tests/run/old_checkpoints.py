"""The run that the checkpoints in fixtures/ began."""

import json

import numpy as np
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
