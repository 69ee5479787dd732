"""Feature statistics and the Fréchet distance against pytorch-fid."""

import numpy as np
import pytest

from researchkit.layers.frechet import Moments, frechet_distance

pytestmark = pytest.mark.golden


@pytest.mark.parametrize(("case", "tolerance"), [("near", 1e-6), ("far", 1e-6), ("singular", 1e-4)])
def test_fid(shared, case, tolerance):
    with np.load(shared / "golden" / "groupdiff" / "fid.npz") as file:
        gold = {key.removeprefix(f"{case}/"): file[key] for key in file}
    statistics = []
    for side in "12":
        moments = Moments.zeros(len(gold[f"mu{side}"]))
        for batch in np.array_split(gold[f"features{side}"], 3):
            moments.update(batch)
        np.testing.assert_allclose(moments.mean, gold[f"mu{side}"], atol=1e-8)
        np.testing.assert_allclose(moments.covariance, gold[f"sigma{side}"], atol=1e-8)
        statistics += [moments.mean, moments.covariance]
    assert frechet_distance(*statistics) == pytest.approx(gold["fid"], abs=tolerance)
