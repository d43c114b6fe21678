"""The photos that ship with arcray."""

from pathlib import Path

DEMO_PHOTOS = Path(__file__).resolve().parent / "grocery-demo"
