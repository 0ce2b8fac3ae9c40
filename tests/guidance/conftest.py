import pytest

from sb3_hybrid_grpo.guidance import cloning


@pytest.fixture(autouse=True)
def brief_fits(monkeypatch):
    """The rules here are simple."""
    monkeypatch.setattr(cloning, "LEAST_STEPS", 200)
    monkeypatch.setattr(cloning, "MOST_STEPS", 200)
