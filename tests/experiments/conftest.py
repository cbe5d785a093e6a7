import multiprocessing.context
from multiprocessing.pool import ThreadPool

import pytest


@pytest.fixture(autouse=True)
def validate_in_threads(monkeypatch):
    """Each process that nnU-Net's validation spawns would import torch again."""
    monkeypatch.setattr(multiprocessing.context.SpawnContext, "Pool", lambda _, count: ThreadPool(count))
