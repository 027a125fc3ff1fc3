import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _products_in_one_order(monkeypatch):
    """The interpreter's `tl.dot` is BLAS, which sums a row by its place in the tile. A GPU's tensor
    cores treat all rows alike."""

    def matmul(left, right, dtype):
        return np.einsum("ik,kj->ij", left.astype(dtype), right.astype(dtype))

    monkeypatch.setattr(np, "matmul", matmul)
