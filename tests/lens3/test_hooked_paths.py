"""`patch_paths` on a HookedTransformer, which needs no input for each head."""

import pytest
from models import hooked, tiny
from path_cases import assert_paths_match


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
def test_paths_match_the_reference(family, steps):
    model = tiny(family)
    assert_paths_match(model, hooked(model), steps, verify=2)
