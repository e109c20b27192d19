"""A norm is read from what it does, whatever its class calls its parameters."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from headwalk.hosts.finding.norms import read_norm

WIDTH = 12


class OwnNorm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.eps = function, 1e-3
        self.shift, self.scale = (nn.Parameter(torch.empty(WIDTH)) for _ in range(2))

    def forward(self, x):
        return self.function(self, x)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "no parameters": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    "no stated epsilon": lambda: nn.RMSNorm(WIDTH),
    "gain plus one": lambda: OwnNorm(lambda m, x: F.rms_norm(x, (WIDTH,), 1 + m.scale, m.eps)),
    "bias first": lambda: OwnNorm(lambda m, x: F.layer_norm(x, (WIDTH,), m.scale, m.shift, m.eps)),
}
OTHERS = {
    "another function": lambda: OwnNorm(lambda m, x: (m.scale * x).tanh()),
    "a factor": lambda: OwnNorm(lambda m, x: 2 * F.rms_norm(x, (WIDTH,), m.scale, m.eps)),
    "another width": lambda: nn.LayerNorm(WIDTH + 1),
}


@pytest.mark.parametrize("name", NORMS)
@torch.no_grad()
def test_a_norm_that_was_read_gives_what_its_module_does_on_other_states(name):
    module = randomised(NORMS[name]())
    states = 0.05 * torch.randn(5, WIDTH)
    torch.testing.assert_close(read_norm(module, states).whole(states), module(states))


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_usual_norm_is_not_read(name):
    assert read_norm(randomised(OTHERS[name]()), torch.zeros(WIDTH)) is None
