"""A patch of q or k acts ahead of TransformerLens's hooks on them."""

import pytest
import torch
from models import bridge, tiny, token_lists

import headwalk as hw

CLEAN, OTHER = (torch.tensor(token_lists(7, 7, seed=seed)) for seed in (0, 1))


def doubled(tensor, hook):
    return 2 * tensor


def source_of(lens):
    with hw.capture(lens) as source:
        _, cache = lens.run_with_cache(OTHER)
    return source, cache


@pytest.mark.parametrize(
    ("family", "site", "point"),
    [
        ("gpt2", "q", "hook_q"),
        ("gpt2", "k", "hook_k"),
        ("llama", "q", "hook_rot_q"),
        ("llama", "k", "hook_rot_k"),
    ],
)
@torch.no_grad()
def test_a_hook_gets_the_patched_tensor_once_and_its_change_counts(family, site, point):
    lens, name, seen = bridge(tiny(family)), f"blocks.1.attn.{point}", []
    source, cache = source_of(lens)
    heads = [2] if family == "gpt2" or site == "q" else None

    def patched(tensor, hook):
        own = tensor.clone()
        own[:, :, heads or slice(None)] = cache[name][:, :, heads or slice(None)]
        return own

    def note(tensor, hook):
        seen.append(tensor.clone())

    expected = lens.run_with_hooks(CLEAN, fwd_hooks=[(name, patched), (name, note), (name, doubled)])
    with hw.intervene(lens, hw.Patch(source, site, layers=1, heads=heads)):
        found = lens.run_with_hooks(CLEAN, fwd_hooks=[(name, note), (name, doubled)], use_cache=False)
        unhooked, shown = lens.run_with_cache(CLEAN, use_cache=False)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(seen) == 2 and not torch.allclose(found, unhooked, atol=1e-2)
    torch.testing.assert_close(seen[1], seen[0])
    torch.testing.assert_close(shown[name], seen[0])


@torch.no_grad()
def test_a_hook_before_the_rotation_is_not_silently_undone():
    lens = bridge(tiny("llama"))
    source, cache = source_of(lens)

    def first_head(tensor, hook):
        return tensor * torch.tensor([2.0, 1, 1, 1])[:, None]

    def last_head_patched(tensor, hook):
        return torch.cat([tensor[:, :, :3], cache["blocks.1.attn.hook_q"][:, :, 3:]], 2)

    hooks = [("blocks.1.attn.hook_q", first_head)]
    expected = lens.run_with_hooks(CLEAN, fwd_hooks=[*hooks, ("blocks.1.attn.hook_q", last_head_patched)])
    with hw.intervene(lens, hw.Patch(source, "q", layers=1, heads=[3])):
        torch.testing.assert_close(
            lens.run_with_hooks(CLEAN, fwd_hooks=hooks), expected, rtol=1e-4, atol=1e-4
        )
    with (
        pytest.raises(hw.UnsupportedModelError, match="hook_rot_q"),
        hw.intervene(lens, hw.Patch(source, "q")),
    ):
        lens.run_with_hooks(CLEAN, fwd_hooks=hooks)
