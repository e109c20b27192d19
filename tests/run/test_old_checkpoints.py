"""A run that a release began can be finished, under the definitions that it began with."""

import pytest
import reference
from run.old_checkpoints import AS_RELEASED, assert_finishes, place, run

import headwalk as hw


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
