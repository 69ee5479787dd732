"""Inception with random weights; every download is a mock."""

import io
import urllib.error
from unittest.mock import Mock, patch

import pytest
import torch
from torch.testing import assert_close
from torch_fidelity import FeatureExtractorInceptionV3

from researchkit.groupdiff.metrics import Inception, WeightsUnavailable, fetch_inception_weights

FILE_NAME = "weights-inception-2015-12-05-6726825d.pth"


@pytest.fixture(autouse=True)
def urlopen(monkeypatch, tmp_path):
    mock = Mock(side_effect=urllib.error.URLError("no route"))
    monkeypatch.setattr("urllib.request.urlopen", mock)
    monkeypatch.setattr("torch.hub.get_dir", lambda: str(tmp_path / "hub"))
    return mock


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("inception") / "random.pth"
    torch.save({}, path)
    torch.manual_seed(0)
    with patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        network = FeatureExtractorInceptionV3("random", ["2048"], path)
    for parameter in network.parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_normal_(parameter)
    torch.save(network.state_dict(), path)
    return path


def test_outputs_are_those_of_the_port_in_any_mode(weights):
    images = torch.randint(256, (2, 20, 28, 3), dtype=torch.uint8)
    port, maps = FeatureExtractorInceptionV3("port", ["2048"], weights), []
    port.Mixed_6d.register_forward_hook(lambda _module, _inputs, output: maps.append(output))
    (features,) = port(images.permute(0, 3, 1, 2))

    random_state = torch.get_rng_state()
    inception = Inception(weights).train()
    assert torch.equal(torch.get_rng_state(), random_state)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = inception(images)
    assert_close(outputs["features"], features)
    assert_close(outputs["probabilities"], (features @ port.fc.weight.T).softmax(1))
    assert outputs["spatial"].std() > 0
    assert_close(outputs["spatial"].reshape(2, 17, 17, 7), maps[0][:, :7].movedim(1, 3))


def test_a_download_is_cached_and_used(urlopen, weights, tmp_path):
    urlopen.side_effect = [weights.open("rb")]
    assert fetch_inception_weights() == tmp_path / "hub" / "checkpoints" / FILE_NAME
    assert_close(Inception().network.fc.weight, torch.load(weights)["fc.weight"])
    assert urlopen.call_count == 1 and urlopen.call_args.kwargs["timeout"] <= 30


@pytest.mark.parametrize("outcome", [urllib.error.URLError("no route"), TimeoutError(), b"<html>", b"PK\x03\x04"])
def test_a_failed_download_names_the_file_and_leaves_nothing(urlopen, tmp_path, outcome):
    urlopen.side_effect = [io.BytesIO(outcome) if isinstance(outcome, bytes) else outcome]
    with pytest.raises(WeightsUnavailable, match=f"save it as .*{FILE_NAME}"):
        Inception()
    assert not list((tmp_path / "hub" / "checkpoints").iterdir())


@pytest.mark.parametrize("content", [None, {"fc.weight": torch.zeros(1000, 2048)}, torch.nn.Linear(1, 1)])
def test_a_given_file_that_is_not_the_weights(urlopen, tmp_path, content):
    if content is not None:
        torch.save(content, tmp_path / "given.pth")
    with pytest.raises(WeightsUnavailable, match="given.pth"):
        Inception(tmp_path / "given.pth")
    urlopen.assert_not_called()
