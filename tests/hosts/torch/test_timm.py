import numpy as np
import pytest
import torch
from media import pictures

import headwalk as hw

pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
IMAGES = pictures(3, size=(40, 56))


def vit(**options):
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", embed_dim=24, depth=2, num_heads=3, **options).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def entropies(model, batch):
    """[input, layer, head], from each layer's input in float64."""
    x, found = model.double().norm_pre(model._pos_embed(model.patch_embed(batch.double()))), []
    for block in model.blocks:
        q, k, _ = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, 3, 8)).permute(2, 0, 3, 1, 4)
        pattern = (q @ k.mT / 8**0.5).softmax(-1)
        found.append(-(pattern * pattern.log()).sum(-1).mean(-1))
        x = block(x)
    return torch.stack(found, 1).detach()


@pytest.mark.parametrize(("size", "channels"), [(224, 3), (32, 3), (32, 1)])
def test_images_go_through_timms_own_transform(size, channels):
    model = vit(img_size=size, in_chans=channels)
    report = hw.profile(model, IMAGES, per_input=True, progress=False)
    halves = (0.5,) * channels
    transform = timm.data.create_transform(
        size, interpolation="bicubic", crop_pct=0.9, mean=halves, std=halves
    )
    batch = torch.stack([transform(image.convert("L" if channels == 1 else "RGB")) for image in IMAGES])
    np.testing.assert_allclose(report.per_input("entropy"), entropies(model, batch), rtol=1e-4)
    assert report.protocol["processor"].startswith("timm's transform") and not report.protocol["skipped"]


def test_a_timm_model_is_edited_and_ablated():
    model, batch = vit(img_size=32), torch.randn(2, 3, 32, 32)
    result = hw.sink_ablation(model, IMAGES, metric=lambda logits, batch: logits[:, 0], progress=False)
    assert result.protocol["inputs"] == 3
    with torch.no_grad():
        with hw.intervene(model, hw.AblateHeads([(0, 1)])):
            edited = model(batch)
        model.blocks[0].attn.proj.weight[:, 8:16] = 0
        torch.testing.assert_close(edited, model(batch), atol=1e-4, rtol=1e-4)
