import pytest
import torch

from arcray.models.backbone import repeated_blocks
from arcray.models.cpu_attention import wide_attention
from tests.models.tiny import CLIP, VIT, make, pixels


def gradients(network, images, *, half):
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        features = network.features(images).float()
    parameters = list(network.backbone.parameters())
    found = torch.autograd.grad(features[:, ::2].sum(), parameters, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("backbone", "size"), [(VIT, 64), (CLIP, 72)])
def test_attention_learns_in_float32_and_no_worse(backbone, size, checkpointing):
    network, images = make(backbone=backbone, pooling="token", size=size, drop_path=0.0).train(), pixels(size, 4)
    network.set_checkpointing(checkpointing)
    blocks, on_cpu = repeated_blocks(network.backbone), [torch.profiler.ProfilerActivity.CPU]
    with wide_attention(blocks), torch.profiler.profile(activities=on_cpu, record_shapes=True) as profile:
        found = gradients(network, images, half=True)
    assert {event.input_dtypes[0] for event in profile.events() if "for_cpu_backward" in event.name} == {"float"}
    exact = gradients(network, images, half=False)
    assert (found - exact).norm() < 1.2 * (gradients(network, images, half=True) - exact).norm()
    assert not any("forward" in vars(block) for block in blocks)
