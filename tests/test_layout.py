"""Each folder imports only from those beneath it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BELOW = {
    "core": set(),
    "recipes": {"core"},
    "tune_spaces": {"core", "recipes"},
    "datasets": {"core", "recipes"},
    "models": {"core", "recipes"},
    "retrieval": {"core", "recipes"},
    "inference": {"core", "recipes", "datasets", "models", "retrieval"},
    "training": {"core", "recipes", "datasets", "models", "retrieval", "inference"},
    "web": {"core", "recipes", "datasets", "models", "retrieval", "inference"},
    "ray_jobs": {"core", "recipes", "datasets", "models", "retrieval", "inference", "training", "tune_spaces", "web"},
}
NEED_TORCH = {"gpu_index", "gpu_kernels", "cpu_engine"}


def imports(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", BELOW)
def test_imports_follow_the_arrows(folder):
    found = list(imports(folder))
    assert {parts[1] for parts in found if parts[0] == "arcray"} <= BELOW[folder] | {folder}
    assert any(parts[0] == "ray" for parts in found) == (folder == "ray_jobs")
    assert not (ROOT / folder / "__init__.py").exists()  # with one, `datasets` would shadow Hugging Face's


@pytest.mark.parametrize("folder", ["core", "recipes", "datasets"])
def test_the_feed_starts_without_torch(folder):
    assert not any(parts[0] in ("torch", "timm") for parts in imports(folder))


def test_the_search_and_the_report_start_without_torch():
    names = [
        f"arcray.retrieval.{file.stem}" for file in (ROOT / "retrieval").rglob("*.py") if file.stem not in NEED_TORCH
    ]
    names.append("arcray.reports")
    code = f"import sys, {', '.join(names)}; sys.exit('torch' in sys.modules or 'triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
