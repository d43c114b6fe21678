"""An embedder gives up a form that disagrees with fp32, and redoes in fp32 the rows that overflow."""

import numpy as np
import pytest
import torch
from torch import nn

import arcray
from arcray.inference.embedder import from_network
from tests import faulty
from tests.inference.stored import arrays, stored
from tests.models.tiny import VIT, make

CPU = torch.device("cpu")
IMAGES = arrays([32], count=5)


def prepared(network, precision, *, compiled=False):
    embedder, notices = from_network(network), []
    embedder.prepare(CPU, precision, compiled=compiled, tell=notices.append)
    return embedder, notices


def shifted(block, x):
    return faulty.sound(block, x).roll(1, -1)


@pytest.mark.parametrize(
    ("forward", "form", "cause"),
    [(faulty.sound, "kernels", None), (faulty.raises, "compile", "no kernel image"), (shifted, "compile", "from fp32")],
)
def test_a_kernel_is_kept_only_if_it_agrees(forward, form, cause):
    pytest.importorskip("triton")
    network = make(VIT, pooling="token")
    wanted = prepared(network, "bf16")[0].embed(IMAGES)
    with faulty.kernel(forward):
        embedder, notices = prepared(network, "bf16", compiled=True)
        np.testing.assert_array_equal(embedder.embed(IMAGES), wanted)
    assert embedder.runner.form == form
    assert [cause in notice for notice in notices] == [True] * bool(cause)


class Loud(nn.Module):
    """Bright images leave fp16's range in it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, pixels):
        images = self.inner(pixels)
        gain = torch.where(pixels.float().mean((1, 2, 3), keepdim=True) > 200, 1e6, 1.0)
        return gain * images


def overflowing():
    network = make(VIT, pooling="token")
    embedder = from_network(network)
    embedder.descriptor.network.normalise = Loud(network.normalise)
    return embedder


def test_rows_that_overflow_later_are_redone_in_fp32():
    bright = {32: IMAGES[32].copy()}
    bright[32][[1, 3]] |= 0b11100000
    exact, embedder, notices = overflowing().embed(bright), overflowing(), []
    embedder.prepare(CPU, "fp16", tell=notices.append)
    embedder.embed(IMAGES)
    assert not embedder.runner({32: torch.tensor(bright[32]).permute(0, 3, 1, 2)})[1].isfinite().any()
    found = embedder.embed(bright)
    np.testing.assert_allclose(found[[1, 3]], exact[[1, 3]], atol=1e-5)
    assert (found * exact).sum(1).min() > 0.999
    assert (embedder.runner.precision, notices) == ("fp16", [])


def test_a_model_that_overflows_at_once_embeds_in_fp32():
    bright, embedder, notices = {32: IMAGES[32] | 0b11100000}, overflowing(), []
    embedder.prepare(CPU, "fp16", tell=notices.append)
    np.testing.assert_allclose(embedder.embed(bright), overflowing().embed(bright), atol=1e-5)
    assert len(notices) == 1 and "from fp16 to fp32" in notices[0]


def test_load_takes_a_precision_and_the_switch_overrules_it(tmp_path, monkeypatch):
    model, image = stored(tmp_path / "model"), IMAGES[32][0]
    exact, half = (arcray.load(model, precision=precision).embed(image) for precision in ("fp32", "bf16"))
    assert 1e-4 < np.abs(exact - half).max() < 0.05
    monkeypatch.setenv("ARCRAY_FAST_PATHS", "off")
    np.testing.assert_array_equal(arcray.load(model, precision="bf16").embed(image), exact)
    with pytest.raises(arcray.UserError, match="Unknown precision 'half'"):
        arcray.load(model, precision="half")
