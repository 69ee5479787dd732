import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torchvision.utils import make_grid

from researchkit.show.grids import labelled_rows, loss_picture, plot_losses, short_text, show_images, smooth, tile

sides = st.integers(1, 7)
batches = arrays(np.uint8, st.tuples(st.integers(2, 9), sides, sides, st.sampled_from([1, 3])))


@pytest.fixture(autouse=True)
def no_open_figures():
    plt.close("all")
    yield
    plt.close("all")


@given(batches, st.integers(1, 10), st.integers(0, 3))
def test_tile_matches_torchvision_without_its_border(images, columns, gap):
    grid = make_grid(torch.tensor(images).permute(0, 3, 1, 2), columns, gap, pad_value=255).permute(1, 2, 0).numpy()
    expected = grid[gap : -gap or None, gap : -gap or None, : images.shape[3]]
    np.testing.assert_array_equal(tile(images, columns, gap), expected)


@given(st.text(), st.integers(1, 30))
def test_short_text_is_one_short_line(text, length):
    line = short_text(text + "\udcff", length)
    assert len(line) <= length and len(line.encode().splitlines()) == 1


@pytest.mark.filterwarnings("error")
def test_show_images_keeps_tones_and_plain_titles():
    images = np.full((3, 4, 4, 1), 60, np.uint8)
    figure = show_images(images, [r"$\nope{$", "x" * 500, "caf\udce9"], columns=2, title="$^^$")
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())
    x, y = figure.axes[0].transAxes.transform((0.5, 0.5)).astype(int)
    assert pixels[-y, x, :3] == pytest.approx([60] * 3, abs=1)
    assert [len(ax.get_title()) for ax in figure.axes] == [8, 16, 4]


@pytest.mark.parametrize(("side", "factor"), [(8, 7), (28, 2), (32, 2), (64, 1)])
def test_labelled_rows_enlarges_by_a_whole_factor(side, factor):
    images = np.random.default_rng(0).integers(0, 256, (2, side, side, 3), dtype=np.uint8)
    picture = labelled_rows([images, images[:1, ..., :1], images[:0]], ["a\nb", "caf\udce9", ""])
    size = side * factor
    np.testing.assert_array_equal(
        picture[2 : 2 + size, -2 - size : -2], images[1].repeat(factor, 0).repeat(factor, 1)
    )
    margin = picture[:, : -2 * size - 4]
    assert margin[:size].min() < 100 and margin[-50:].min() == 255
    assert not plt.get_fignums()


def test_plot_losses_draws_the_finite_values():
    records = [{"step": step, "loss": loss} for step, loss in enumerate([4, None, float("nan"), 2, float("inf")])]
    raw, _, val = plot_losses([*records, {"step": 3, "val/loss": 3}, {"step": 4, "val/loss": None}]).lines
    assert raw.get_xydata().tolist() == [[0, 4], [3, 2]] and val.get_xydata().tolist() == [[3, 3]]


@pytest.mark.parametrize(("last", "scale"), [(0.5, "linear"), (0.001, "log"), (-1, "linear")])
def test_the_scale_suits_the_losses(last, scale):
    assert plot_losses([{"step": 1, "loss": 1}, {"step": 2, "loss": last}]).get_yscale() == scale


def test_a_spike_does_not_spoil_the_later_trend():
    np.testing.assert_allclose(smooth(np.array([1e30] + [0.1] * 20), 2)[3:], 0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("records", [[], [{"step": 1, "loss": 1.0}], [{"step": 0, "val/loss": 1.0}]])
def test_loss_picture_of_a_run_that_has_hardly_begun(records):
    picture = loss_picture(records)
    assert picture.dtype == np.uint8 and picture.shape[2] == 3 and not plt.get_fignums()
    assert (np.ptp(picture, axis=2) > 100).any() == bool(records)  # only data is drawn in colour


def test_reading_and_drawing_load_neither_torch_nor_pyplot():
    code = """
import sys, numpy
import researchkit.media.folders, researchkit.show.report
from researchkit.show import grids as curves
from researchkit.show import grids
curves.loss_picture([])
grids.labelled_rows([numpy.zeros((1, 8, 8, 1), "uint8")], ["a"])
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
