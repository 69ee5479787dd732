"""No recipe's network fixes the size of its batch when it is traced, as for ONNX."""

import pytest
import torch
from torch.export import Dim

from researchkit.encoder.model.network import ViT, ViTConfig
from researchkit.grasp.config import GraspConfig
from researchkit.grasp.model.encoders import Words
from researchkit.grasp.model.network import GraspNetwork
from researchkit.groupdiff.model.mar import MAR
from researchkit.groupdiff.model.network import GroupDiT
from researchkit.motion.model.network import Text, random_denoiser
from researchkit.views.model.network import ViewNetwork


def encoder():
    return ViT(ViTConfig(32, 1, 1, 32)), lambda net, x: net(x).pooler_output, (3, 28, 28)


def groupdiff():
    def call(net, x):
        zeros = x[:, 0, 0, 0].long() * 0
        return net(x, zeros, zeros, zeros)

    sizes = {"width": 16, "depth": 1, "heads": 1, "num_classes": 2, "num_slots": 1, "learn_variance": True}
    return GroupDiT(input_size=4, patch_size=2, channels=3, **sizes), call, (3, 4, 4)


def mar():
    def call(net, x):
        labels = x[:, 0, 0].long() * 0
        visible = labels[:, None] + torch.arange(2)
        return net.decode(net.encode(x, labels, visible), visible)

    sizes = {"width": 16, "depth": 1, "heads": 1, "head_width": 16, "head_depth": 1}
    return MAR(input_size=2, patch_size=1, channels=3, num_classes=2, **sizes), call, (4, 3)


def grasp():
    settings = GraspConfig(outputs="both", head_norm="batch").updated(GraspConfig.small_network).to_dict()
    network = GraspNetwork(settings | {"head_norm": "batch"}).eval()
    with torch.no_grad():
        read = network.backbone.read(["the mug"])

    def call(net, x):
        words = Words(*(part.expand(x.shape[0], *part.shape[1:]) for part in read))
        return net(x, words, torch.arange(x.shape[0]))

    return network, call, (3, 64, 64)


def motion():
    def call(net, x):
        sentence = x[..., 0].long() * 0
        text = net.read(Text(x, sentence))
        return net(x, x[..., 0], torch.arange(4)[None], torch.ones(1, 4, 4, dtype=torch.bool), text, sentence)

    return random_denoiser(text_width=6), call, (4, 6)


def views():
    def call(net, x):
        return net(x[:, :1], net.estimate(x)[0])

    return ViewNetwork(64, 1, ((64, 1, 4),)), call, (2, 8, 8, 3)


class Calling(torch.nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, x):
        return self.call(self.network, x)


@pytest.mark.parametrize(
    "make",
    [encoder, *(pytest.param(make, marks=pytest.mark.slow) for make in (groupdiff, mar, grasp, motion, views))],
)
def test_the_batch_stays_free(make):
    network, call, shape = make()
    model = Calling(network, call).eval()
    traced = torch.export.export(model, (torch.randn(3, *shape),), dynamic_shapes=({0: Dim.DYNAMIC},)).module()
    for size in (2, 5):
        batch = torch.randn(size, *shape)
        torch.testing.assert_close(traced(batch), model(batch))
