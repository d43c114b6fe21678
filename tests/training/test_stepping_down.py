"""A fast form that fails its comparison is given up, and the job ends with the plain path's result."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from arcray.core.fast_paths import Mismatch
from arcray.models import collectives
from arcray.models.acceleration import accelerate_training
from arcray.models.head import MarginHead
from arcray.recipes.schema import Stage
from arcray.training import comparison, step
from arcray.training.job import Activity, Note
from tests import faulty
from tests.models.tiny import CNN, VIT, make, pixels
from tests.tiny import WITH_BATCH_NORM, claimed, learnt, tiny_recipe, train_stages
from tests.workers import on_workers

pytest.importorskip("triton")

SHORT = "stages.one.epochs=1"


def train_on(forward, job, only_rank=None):
    """The forms that this worker tried, and its notes."""
    is_faulty = only_rank in (None, collectives.rank())
    with faulty.kernel(forward if is_faulty else faulty.sound), pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "compiled_forms", lambda *_, **__: ["kernels", "compile"])  # in fp32 too
        events = train_stages(job)
    forms = [event.kind for event in events if isinstance(event, Activity) and event.kind != "validation"]
    return list(dict.fromkeys(forms)), " ".join(event.message for event in events if isinstance(event, Note))


def compiled_job(photos, out, *overrides):
    return claimed(tiny_recipe(SHORT, "runtime.compile=always", *overrides), photos, out).job


@pytest.fixture(scope="module")
def plain(photos, tmp_path_factory):
    job = claimed(tiny_recipe(SHORT), photos, tmp_path_factory.mktemp("plain")).job
    train_stages(job)
    return learnt(job.folder.stage("one"))


def test_a_sound_kernel_is_kept(photos, tmp_path, plain):
    job = compiled_job(photos, tmp_path)
    forms, notes = train_on(faulty.sound, job)
    assert forms == ["kernels"]
    assert "runs on fused kernels" in notes and "steps down" not in notes
    torch.testing.assert_close(learnt(job.folder.stage("one")), plain, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (faulty.raises, "RuntimeError: no kernel image"),
        (faulty.wrong_output, "blocks.0, the output 0 is off"),
        (faulty.wrong_input_gradient, "blocks.0, the gradient at input 0 is off"),
        (faulty.wrong_weight_gradient, "blocks.0, the gradient of mlp.fc2.bias is off"),
    ],
)
def test_a_faulty_kernel_is_given_up(photos, tmp_path, plain, forward, cause):
    job = compiled_job(photos, tmp_path)
    forms, notes = train_on(forward, job)
    assert forms == ["kernels", "compile"]
    assert "steps down from fused kernels to compiled blocks" in notes and cause in notes
    torch.testing.assert_close(learnt(job.folder.stage("one")), plain, atol=0, rtol=0)


def test_a_wrong_gradient_shows_through_the_noise_of_bf16(photos, tmp_path):
    kept, _ = train_on(faulty.sound, compiled_job(photos, tmp_path / "a", "runtime.precision=bf16"))
    left, _ = train_on(faulty.wrong_weight_gradient, compiled_job(photos, tmp_path / "b", "runtime.precision=bf16"))
    assert (kept, left) == (["kernels"], ["kernels", "compile"])


@pytest.mark.parametrize("forward", [faulty.raises, faulty.wrong_output])
def test_all_workers_step_down_when_one_alone_disagrees(photos, tmp_path, plain, forward):
    job = compiled_job(photos, tmp_path)
    for forms, notes in on_workers(2, train_on, forward, job, 1):
        assert forms == ["kernels", "compile"]
        assert "on worker 1" in notes
    torch.testing.assert_close(learnt(job.folder.stage("one")), plain, atol=1e-5, rtol=0)


def test_a_miscompiled_head_ends_in_eager_with_no_trace_of_the_checks(photos, tmp_path, monkeypatch):
    def compile_badly(function, **_):
        is_head = isinstance(function.__self__, MarginHead)
        return (lambda unit, *rest: function(2 * unit - unit.detach(), *rest)) if is_head else function

    settings = [*WITH_BATCH_NORM, "model.dropout=0.3", "model.drop_path=0.3"]
    eager = claimed(tiny_recipe(SHORT, *settings), photos, tmp_path / "eager").job
    train_stages(eager)
    monkeypatch.setattr(torch, "compile", compile_badly)
    job = compiled_job(photos, tmp_path / "compiled", *settings)
    notes = [event.message for event in train_stages(job) if isinstance(event, Note)]
    assert len(notes) == 1 and "to eager PyTorch: in the margin head, the gradient at input 0" in notes[0]
    torch.testing.assert_close(learnt(job.folder.stage("one")), learnt(eager.folder.stage("one")), atol=0, rtol=0)


def test_a_stage_starts_no_faster_than_its_restart_allows(photos, tmp_path):
    job = replace(compiled_job(photos, tmp_path), fastest={"one": "compile"})
    assert train_on(faulty.raises, job)[0] == ["compile"]


def check_blocks(network, tamper=lambda fast: None):
    fast = accelerate_training(network, kernels=False)
    tamper(fast)
    with comparison.undisturbed(fast, torch.device("cpu")):
        pairs = comparison.block_pairs(fast, network, lambda: fast(pixels(count=8)), None)
        return [pair.check(tf32=False) for pair in pairs]


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def test_stochastic_depth_is_no_mismatch_and_is_on_again_afterwards(uncompiled):
    twins = []
    assert max(check_blocks(make(CNN, drop_path=0.5), twins.append)) < 0.01
    kept = [buffer.item() for name, buffer in twins[0].named_buffers() if name.endswith("kept")]
    assert kept and max(kept) < 1


def test_dropout_that_draws_other_numbers_is_no_mismatch(monkeypatch):
    def draws_first(function, **_):
        return lambda *args, **kwargs: (torch.rand(5), function(*args, **kwargs))[1]

    monkeypatch.setattr(torch, "compile", draws_first)
    network = make(VIT, pooling="token")
    for block in network.backbone.body.blocks:
        block.mlp.drop2.p = 0.3
    assert 0.1 < max(check_blocks(network)) < 1


def test_synchronised_batch_norm_gets_no_fast_form():
    network, settings = make(CNN), (Stage(), torch.device("cpu"), None)
    assert step._possible_forms(network, *settings) == ["compile"]
    assert step._possible_forms(nn.SyncBatchNorm.convert_sync_batchnorm(network), *settings) == []


def test_wrong_running_statistics_are_a_mismatch(uncompiled):
    def hurry(fast):
        fast.backbone.body.blocks[1][0].bn1.momentum = 0.5

    with pytest.raises(Mismatch, match=r"blocks.1.0, the change of bn1.running_"):
        check_blocks(make(CNN), hurry)


def test_a_buffer_that_a_twin_would_keep_to_itself_is_a_mismatch(uncompiled):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            return x

    network = make(CNN)
    network.neck.append(Counting())
    with pytest.raises(Mismatch, match=r"replaces its buffer neck.3.calls"):
        check_blocks(network)
