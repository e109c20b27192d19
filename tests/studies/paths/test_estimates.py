"""`patch_paths` beside the dense reference, which has a separate input for each receiver."""

import pytest
from models import HOSTS, in_host, tiny
from path_cases import FAMILIES, assert_paths_match


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_estimates_and_exact_values_match_the_reference(family, host, steps):
    model = tiny(family)
    assert_paths_match(model, in_host(model, host), steps, verify=0 if steps else 3)
