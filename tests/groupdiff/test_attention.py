import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from researchkit.core.errors import UserError
from researchkit.groupdiff.inference import attention_picture, group_attention
from researchkit.groupdiff.model.network import GroupDiT


def example(**changes):
    torch.manual_seed(0)
    shape = dict(input_size=6, patch_size=2, channels=3, width=16, depth=3, heads=2, num_classes=3, num_slots=4)
    network = GroupDiT(**shape, learn_variance=True, **changes).requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(std=0.4)
    return network, torch.randn(3, *network.input_shape), torch.full((3,), 400), torch.arange(3), torch.arange(3)


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("blocks", [None, [2], [0, 1]])
def test_maps_are_rows_of_the_attention_that_the_network_uses(monkeypatch, qk_norm, blocks):
    matrices = []

    def explicit(q, k, v):
        matrices.append((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1))
        return matrices[-1] @ v

    monkeypatch.setattr(F, "scaled_dot_product_attention", explicit)
    maps = group_attention(*example(qk_norm=qk_norm), 1, (2, 0), blocks)
    rows = torch.cat(matrices)[blocks or slice(None), :, 1 * 9 + 2 * 3 + 0]
    assert_close(maps, rows.mean((0, 1)).reshape(3, 3, 3))
    assert maps.sum() == pytest.approx(1)


@pytest.mark.parametrize("query", [(3, (0, 0)), (0, (3, 0)), (0, (0, -1)), (0, (0, 0), [0, 3]), (0, (0, 0), [])])
def test_bad_queries_are_refused_and_leave_no_hook(query):
    network, *inputs = example()
    with pytest.raises(UserError, match="choose"):
        group_attention(network, *inputs, *query)
    assert not any(module._forward_pre_hooks for module in network.modules())


def test_sequences_have_no_map():
    with pytest.raises(UserError, match="grid"):
        group_attention(*example(sequence_length=5), 0, (0, 0))


@pytest.mark.parametrize("channels", [1, 3])
def test_picture_outlines_the_query_and_lights_its_target(channels):
    maps = torch.zeros(2, 4, 4)
    maps[0, 3, 1] = 1
    picture = attention_picture(np.full((2, 8, 8, channels), 90, np.uint8), maps, 1, (0, 2))
    rows, columns = np.nonzero((picture[:128] == (0, 255, 255)).all(2))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (0, 31, 132 + 64, 132 + 95)
    assert (picture[:128, :128] == 90).all()
    assert (picture[132:260, :128].sum(2) > 300)[16::32, 16::32].tolist() == maps[0].bool().tolist()
