import pytest
import torch

from researchkit.engine.runs.models import StoredModel
from researchkit.views.config import ViewsConfig
from researchkit.views.inference import Synthesizer, describe


@pytest.fixture(scope="session")
def shaken():
    """A small model in which no layer is zero."""
    torch.manual_seed(0)
    config = ViewsConfig(
        width=64, depth=2, levels=((64, 1, 4),), state_width=8, image_size=(16,), num_frames=3, fps=4
    )
    model = Synthesizer(describe(config)).eval()
    for weight in model.parameters():
        weight.data += 0.04 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="session")
def model_folder(shaken, tmp_path_factory):
    folder = tmp_path_factory.mktemp("views") / "model"
    StoredModel("views", shaken.description, shaken.state_dict(), 0, "raw").write(folder)
    return folder
