"""Stand-ins for the fused kernels that run on CPUs, and can be made to fail."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch

from arcray.models.backbone import repeated_blocks


def sound(block, x):
    return type(block).forward(block, x)


def raises(block, x):
    raise RuntimeError("no kernel image is available")


def wrong_output(block, x):
    return 1.5 * sound(block, x)


def wrong_input_gradient(block, x):
    return sound(block, 0.5 * x + 0.5 * x.detach())


def wrong_weight_gradient(block, x):
    """The output and the input's gradient are right. Only the last bias learns at half its rate."""
    bias = block.mlp.fc2.bias
    return sound(block, x) - 0.5 * (bias - bias.detach())


@contextmanager
def kernel(forward):
    """A ViT's blocks are 'fused' into `forward`, in training and in embedding. Compiling changes nothing."""

    def fuse(blocks):
        for block in blocks:
            block.forward = partial(forward, block)
        return set(blocks)

    replaced = {
        "arcray.models.kernels.transformer.fuse_transformer": fuse,
        "arcray.models.kernels.mbconv_inference.fuse_for_inference": lambda net, _: fuse(repeated_blocks(net.backbone)),
        "arcray.models.acceleration.has_kernels": lambda device: True,
    }
    with ExitStack() as stack:
        for name, stand_in in replaced.items():
            stack.enter_context(mock.patch(name, stand_in))
        stack.enter_context(mock.patch.object(torch, "compile", lambda function, **_: function))
        yield
