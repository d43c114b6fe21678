import json

import torch
from typer.testing import CliRunner

from arcray import diagnosis, self_checks
from arcray.cli import app
from arcray.inference import forms


def test_a_fast_path_that_disagrees_is_named_and_fails_the_command(monkeypatch):
    usual = forms.accelerate_inference

    def spoil(*arguments):
        fast = usual(*arguments)
        fast.pooling.register_forward_hook(lambda layer, inputs, output: -output)
        return fast

    monkeypatch.setattr(forms, "accelerate_inference", spoil)
    monkeypatch.setattr(forms, "autocast_dtype", lambda *_, **__: torch.bfloat16)
    monkeypatch.setattr(diagnosis, "local_gpus", lambda: 0)
    chosen = {name: self_checks.CHECKS[name] for name in ("embedding ViT-Ti", "JPEG decoding", "search")}
    monkeypatch.setattr(self_checks, "CHECKS", chosen)
    done = CliRunner().invoke(app, ["doctor", "--json"])
    found = json.loads(done.stdout)
    assert (done.exit_code, found["ok"]) == (1, False)
    assert [check["status"] for check in found["checks"]] == ["failed", "not used", "passed"]
    assert "from bf16 to fp32" in found["checks"][0]["detail"]
    assert f"torch {torch.__version__.partition('+')[0]}" in found["machine"]["libraries"]
