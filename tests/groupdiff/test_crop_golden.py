import numpy as np
import pytest
from PIL import Image

from researchkit.media.images import center_crop, read_image, to_array


@pytest.mark.golden
def test_crops_match_the_reference(shared, tmp_path):
    golden = np.load(shared / "golden/groupdiff/crop.npz")
    crops = [key for key in golden if "/crop" in key]
    assert crops
    for key in crops:
        expected = golden[key]
        Image.fromarray(golden[key.split("/")[0] + "/image"]).save(tmp_path / "image.png")
        crop = center_crop(read_image(tmp_path / "image.png"), len(expected))
        # Pillow versions differ by one level.
        np.testing.assert_allclose(to_array(crop, 3).astype(int), expected, rtol=0, atol=1, err_msg=key)
