import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from researchkit.layers.rotations import angle_between, slerp, twist_to_pose

angles = st.sampled_from([0, 1e-9, 1e-4, 0.0999, 0.1001, math.pi - 1e-6, math.pi]) | st.floats(0, math.pi)
precisions = pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-9), (torch.float32, 1e-5)])


@precisions
@given(angles, st.integers(0, 1000))
def test_a_twist_gives_its_matrix_exponential(dtype, tolerance, angle, seed):
    axis, velocity = np.random.default_rng(seed).normal(size=(2, 3))
    omega, generator = angle * axis / np.linalg.norm(axis), np.zeros((4, 4))
    generator[:3, :3], generator[:3, 3] = np.cross(np.eye(3), omega), velocity
    twist = torch.tensor([*omega, *velocity], dtype=dtype, requires_grad=True)
    pose = torch.column_stack(twist_to_pose(twist))
    np.testing.assert_allclose(pose.detach(), expm(generator)[:3], atol=tolerance)
    assert torch.autograd.grad(pose.sum(), twist)[0].isfinite().all()


@precisions
@given(angles, st.floats(0, 1), st.integers(0, 1000))
def test_slerp_takes_the_shortest_way_at_constant_speed(dtype, tolerance, angle, share, seed):
    start, axis = Rotation.random(random_state=seed), Rotation.random(random_state=seed + 1).apply([1, 0, 0])
    first, second = (
        torch.tensor(r.as_matrix(), dtype=dtype) for r in (start, start * Rotation.from_rotvec(angle * axis))
    )
    between = slerp(first, second, torch.tensor(share, dtype=dtype))
    found = [angle_between(first, between), angle_between(between, second)]
    np.testing.assert_allclose(found, [share * angle, (1 - share) * angle], atol=tolerance)
