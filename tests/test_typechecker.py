import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import jaxtyping
import pytest
import torch
import typechecker
from beartype.roar import BeartypeCallHintParamViolation, BeartypeCallHintReturnViolation
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.fused import spread_over


@jaxtyping.jaxtyped(typechecker=typechecker.check)
def joined(left: Float[Tensor, "n d"], right: Float[Tensor, "n d"], extra: int = 0) -> Float[Tensor, "n d"]:
    if len(left) > 1:
        joined(left[:1], right[:1])
    return torch.cat([left + right, left[:extra]])


def test_each_call_has_its_own_axes():
    assert joined(torch.ones(3, 2), torch.ones(3, 2)).shape == (3, 2)


@pytest.mark.parametrize("right", [torch.ones(1, 2), torch.ones(3, 2, dtype=torch.long), 1.0])
def test_an_argument_of_another_shape_dtype_or_type_is_caught(right):
    with pytest.raises(BeartypeCallHintParamViolation):
        joined(torch.ones(3, 2), right)


def test_a_result_must_share_the_arguments_axes():
    with pytest.raises(BeartypeCallHintReturnViolation):
        joined(torch.ones(3, 2), torch.ones(3, 2), extra=1)


@pytest.mark.parametrize("test", range(2))
def test_every_test_has_its_first_calls_checked(test):
    for _ in range(typechecker.FIRST_CALLS):
        with pytest.raises(BeartypeCallHintParamViolation):
            joined(torch.ones(1, 2), torch.ones(1, 3))


@pytest.mark.slow
def test_under_all_every_call_is_checked(pytestconfig):
    if not pytestconfig.getoption("all"):
        pytest.skip("needs --all")
    for _ in range(1000):
        joined(torch.ones(1, 2), torch.ones(1, 2))
    with pytest.raises(BeartypeCallHintReturnViolation):
        joined(torch.ones(1, 2), torch.ones(1, 2), extra=1)


@jaxtyping.jaxtyped(typechecker=typechecker.check)
def fall(depth: int) -> None:
    if depth == 0:
        raise ValueError
    fall(depth - 1)


def test_a_traceback_and_its_cause_show_none_of_the_checkers_frames():
    with pytest.raises(KeyError) as caught:
        try:
            fall(2)
        except ValueError as cause:
            raise KeyError from cause
    typechecker.hide_own_frames(caught.value)
    frames = traceback.extract_tb(caught.value.__cause__.__traceback__)
    assert [frame.name for frame in frames[1:]] == ["fall"] * 3


def test_a_dataclass_and_a_generator_are_checked():
    @jaxtyping.jaxtyped(typechecker=typechecker.check)
    @dataclass(frozen=True)
    class Pair:
        left: Float[Tensor, " n"]
        right: Float[Tensor, " n"]

    @jaxtyping.jaxtyped(typechecker=typechecker.check)
    def both(left: Float[Tensor, " n"], right: Float[Tensor, " n"]) -> Iterator[Tensor]:
        yield from (left, right)

    for checked in (Pair, both):
        checked(torch.ones(2), torch.ones(2))
        with pytest.raises(jaxtyping.TypeCheckError):
            checked(torch.ones(2), torch.ones(3))


def test_the_package_is_checked():
    with pytest.raises(BeartypeCallHintParamViolation, match="spread_over"):
        spread_over(torch.ones(2, 3))
