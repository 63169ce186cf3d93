import torch

import kcompile
from kcompile.runtime import host_code


def graded(x):
    total = x.sum()
    if total > 0:
        y = x + 1
        if total > 10:
            y = y * 2 if total > 20 else y * 3
        elif total > 5:
            while y.sum() < 100:
                y = y * 2 if y[0] > 8 else y + 1
        y = y.sin()
    else:
        y = x[x < -1].sum() + x if total < -5 else x * 5
    return y


def test_branches_too_deep_to_indent_are_written_side_by_side(monkeypatch):
    monkeypatch.setattr(host_code, "_DEEPEST_BRANCH", 0)
    compiled = kcompile.compile(graded)
    for total in (-9.0, -1.0, 1.0, 7.0, 15.0, 25.0):
        x = torch.full((2,), total / 2)
        torch.testing.assert_close(compiled(x), graded(x))
