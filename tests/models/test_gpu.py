from unittest import mock

import pytest
import torch

from arcray.core.errors import UserError
from arcray.models import gpu
from arcray.models.precision import autocast_dtype
from tests.models.tiny import B0, CLIP, CNN, RESNET, SWIN, VIT, make

CUDA = torch.device("cuda")
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((7, 0), CUDA_13, False),
        ((7, 5), CUDA_13, True),
        ((8, 9), CUDA_13, True),
        ((10, 3), CUDA_13, True),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_80", "compute_90"], True),
    ],
)
def test_which_builds_have_code_for_a_gpu(capability, built, runs):
    assert gpu.has_code_for(capability, built) == runs


def pretend(monkeypatch, name, capability):
    answers = {"is_available": True, "get_device_name": name, "get_device_capability": capability}
    for function, answer in (answers | {"get_arch_list": CUDA_13}).items():
        monkeypatch.setattr(torch.cuda, function, mock.Mock(return_value=answer))
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_a_v100_is_refused_with_the_wheel_that_it_needs(monkeypatch):
    pretend(monkeypatch, "Tesla V100", (7, 0))
    with pytest.raises(UserError, match=r"Tesla V100 is sm_70, .*\+cu126.* --device cpu"):
        gpu.check_device(CUDA)


def test_a_gpu_that_cannot_add_is_refused(monkeypatch):
    pretend(monkeypatch, "A10G", (8, 6))
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: device busy")))
    with pytest.raises(UserError, match=r"sum on the A10G failed .*device busy"):
        gpu.check_device(CUDA)


def test_fp32_turns_off_tf32_in_convolutions_too_and_only_for_a_while():
    def settings():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark

    before = settings()
    with gpu.gpu_settings(CUDA, tf32=True, benchmark=True):
        with gpu.gpu_settings(CUDA, tf32=False):
            assert settings() == (False, False, False)
        assert settings() == (True, True, True)
    assert settings() == before


@pytest.mark.parametrize(
    ("settings", "batch_normalised"),
    [
        ({"backbone": CNN, "pooling": "dolg"}, True),
        ({"backbone": RESNET}, True),
        ({"backbone": VIT}, False),
        ({"backbone": CLIP}, False),
        ({"backbone": "timm:test_convnext"}, False),
        ({"backbone": "timm:test_nfnet"}, False),
        ({"backbone": "timm:test_efficientnet_gn"}, False),
        ({"backbone": SWIN, "cnn": B0, "cnn_level": 2, "size": 56}, False),
    ],
)
def test_only_batch_norm_earns_fp16(settings, batch_normalised, monkeypatch):
    network = make(**settings)
    for major, training_type in ((7, None), (9, torch.bfloat16)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", mock.Mock(return_value=(major, 5)))
        assert autocast_dtype(CUDA, network, training=True) == training_type
        assert autocast_dtype(CUDA, network, training=False) == (torch.float16 if batch_normalised else training_type)
