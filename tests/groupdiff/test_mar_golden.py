"""MAR against arrays from LTH14/mar."""

from functools import partial

import numpy as np
import pytest
import torch

from researchkit.groupdiff.model.mar import MAR, from_tokens, plan_rounds, to_tokens
from researchkit.groupdiff.original.weights import read_original

pytestmark = pytest.mark.golden

# The settings that the arrays were made with and that no array records.
HEADS, CFG = 4, 3.0
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def gold(shared):
    with np.load(shared / "golden" / "groupdiff" / "mar.npz") as file:
        return {key: torch.from_numpy(file[key]) for key in file}


@pytest.fixture(scope="module")
def network(shared, gold):
    patch_size = round(gold["x"].shape[-1] / gold["tokens"].shape[1] ** 0.5)
    imported = read_original(
        shared / "golden" / "groupdiff" / "mar.safetensors", heads=HEADS, patch_size=patch_size
    )
    assert (imported.source, imported.model) == ("mar", "mar")
    network = MAR(**imported.architecture)
    network.load_state_dict(imported.tensors)
    return network.eval()


@pytest.fixture
def masking(gold):
    """An order with the hidden tokens first, and how many those are."""
    (masked,) = gold["mask"].sum(1).unique().tolist()
    return gold["mask"].argsort(dim=1, descending=True, stable=True), int(masked)


def test_tokens(network, gold):
    close(to_tokens(gold["x"], network.patch_size), gold["tokens"])
    close(from_tokens(gold["tokens"], network.patch_size), gold["x"])


def test_encoder_and_decoder(network, gold, masking):
    order, masked = masking
    visible, null = order[:, masked:], torch.full_like(gold["y"], network.num_classes)
    encoded = network.encode(gold["tokens"], gold["y"], visible)
    close(encoded, gold["encoded"])
    close(network.decode(encoded, visible), gold["z"])
    close(network.decode(network.encode(gold["tokens"], null, visible), visible), gold["z_null"])


def test_head(network, gold):
    draws = len(gold["loss_t"]) // gold["mask"].numel()
    tokens, z = (gold[key].flatten(0, 1).repeat(draws, 1) for key in ("tokens", "z"))
    close(network.diffloss.process.add_noise(tokens, gold["loss_t"], gold["loss_noise"]), gold["head_in"])
    close(network.diffloss.net(gold["head_in"], gold["loss_t"], z), gold["head_out"])


def test_loss(network, gold, masking):
    order, masked = masking

    def of_hidden(rows):
        by_image = rows.unflatten(0, (-1, *order.shape)).transpose(0, 1)
        return torch.stack([image[:, places] for image, places in zip(by_image, order[:, :masked], strict=True)])

    terms = network(gold["x"], gold["y"], order, of_hidden(gold["loss_t"]), of_hidden(gold["loss_noise"]))
    close(sum(terms.values()).mean(), gold["loss"])


def test_rounds(gold):
    names = [key.removesuffix("_new") for key in gold if key.endswith("_new")]
    assert names
    for name in names:
        plan = plan_rounds(gold["tokens"].shape[1], int(name.removeprefix("rounds")), CFG)
        assert [stop - start for start, stop, _ in plan] == gold[f"{name}_new"].tolist()
        close(torch.tensor([scale for *_, scale in plan]), gold[f"{name}_cfg"])
