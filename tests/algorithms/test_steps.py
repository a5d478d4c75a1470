"""The compiled kernels beside torch's."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from graphher_cli.algorithms.fast import kernels, steps
from graphher_cli.algorithms.fast.steps import adam, dots, lerp, matrices, product

WAYS = {
    "8 lanes": {"compiled": partial(kernels.compiled, 8)},
    "16 lanes": {"compiled": partial(kernels.compiled, 16)},
    "torch's threads": {"_suits_threads": lambda _: True},
}
sizes, flags = st.integers(1, 23), st.booleans()
quick = settings(max_examples=25, deadline=None, derandomize=True)


@pytest.mark.parametrize("way", WAYS)
@quick
@given(sizes, sizes, st.integers(1, 70), flags, flags, flags, flags, st.sampled_from([None, "apart", "out"]))
@example(13, 130, 70, False, True, False, True, None)  # So deep a product takes narrower tiles.
@example(13, 130, 70, True, False, True, False, "out")
def test_a_product_equals_torchs_and_writes_nowhere_else(way, rows, depth, batch, turned, biased, add, relu, gated):
    torch.manual_seed(0)
    left = torch.randn(depth, rows).t() if turned else torch.randn(rows, depth)
    right, around, bias = (
        matrices(1, depth, batch)[0].normal_(),
        matrices(3, rows, batch).normal_(),
        torch.randn(rows, 1),
    )
    out, gate = around[1], {None: None, "apart": around[2], "out": around[1]}[gated]
    expected = around._base.clone()
    result = left @ right + bias * biased + out * add
    expected[1, :, : out.shape[1]] = (result.relu() if relu else result) * (1 if gate is None else gate > 0)
    with mock.patch.multiple(steps, **WAYS[way]):
        product(left, right, out, bias=bias if biased else None, add=add, relu=relu, gate=gate)()
    torch.testing.assert_close(around._base, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@quick
@given(sizes, sizes, st.integers(1, 70))
def test_dots_equal_torchs_and_write_nowhere_else(way, rows, columns, batch):
    torch.manual_seed(0)
    left, right = (matrices(1, count, batch)[0].normal_() for count in (rows, columns))
    around = torch.randn(3, rows, columns)
    expected = torch.stack([around[0], left @ right.t(), around[2]])
    with mock.patch.multiple(steps, **WAYS[way]):
        dots(left, right, around[1])()
    torch.testing.assert_close(around, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("size", [1, 16, 43])
def test_adam_equals_torchs_and_writes_nowhere_else(lanes, size):
    torch.manual_seed(0)
    rows = torch.ones(4, size + 1)
    weights, gradients, means, squares = rows[:, :size].zero_()
    count = torch.zeros(())
    theirs = torch.optim.Adam([expected := torch.zeros(size)], lr=0.1, betas=(0.5, 0.9), eps=0.01)
    with mock.patch.multiple(steps, **WAYS[f"{lanes} lanes"]):
        take_step = adam([(weights, means, squares, gradients, count)])
    for _ in range(5):
        expected.grad = gradients.normal_(0, 0.1).clone()
        theirs.step()
        take_step(0.1, (0.5, 0.9), 0.01)
    state = theirs.state[expected]
    torch.testing.assert_close([weights, means, squares], [expected, state["exp_avg"], state["exp_avg_sq"]])
    assert (rows[:, size] == 1).all() and count == 5


@pytest.mark.parametrize("huge", [3e19, 1e22, 3e38])
def test_adam_takes_a_huge_gradient_as_torch_does(huge):
    weights, means, squares, gradients = torch.zeros(4, 17)
    take_step = adam([(weights, means, squares, gradients, torch.zeros(()))])
    theirs = torch.optim.Adam([expected := torch.zeros(17)], lr=0.1, fused=True)
    for gradient in (1.0, huge, 1.0, -1.0):
        expected.grad = gradients.fill_(gradient).clone()
        theirs.step()
        take_step(0.1, (0.9, 0.999), 1e-8)
    assert weights.isfinite().all()
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_lerp_equals_torchs_and_writes_nowhere_else(share):
    rows = torch.randn(2, 2, 40)
    expected = rows.clone()
    expected[0, 0, :37].lerp_(rows[1, 0, :37], share)
    expected[0, 1, :3].lerp_(rows[1, 1, :3], share)
    lerp(*([side[0, :37], side[1, :3]] for side in rows))(share)
    torch.testing.assert_close(rows, expected, atol=1e-6 * (share == 0.3), rtol=0)


def test_a_nan_passes_the_relu():
    right, out = matrices(2, 1, 1)
    product(torch.full((1, 1), torch.nan), right, out, relu=True)()
    assert out.isnan().all()


@pytest.mark.parametrize(
    "right", [torch.zeros(3, 32), torch.zeros(2, 31), torch.zeros(32, 2).t(), torch.zeros(2, 32, dtype=torch.float64)]
)
def test_operands_that_a_kernel_would_misread_are_refused(right):
    with pytest.raises(ValueError, match=r"needs operands|only float32"):
        product(torch.zeros(2, 2), right, torch.zeros(2, right.shape[1]))
