"""Patch selection on real encodings."""

import json
import math

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from researchkit.core.errors import Unreadable
from researchkit.encoder.model.codec import Inputs, codec_tokens, score_video, stored_changes
from researchkit.encoder.model.patches import Selection
from researchkit.media.video import Video

INPUTS = Inputs(patch_size=16, video_size=96, clip_frames=12, num_frames=2)


def encode(path, clip, codec, rotation=0, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options=options)
        stream.height, stream.width, stream.pix_fmt = (
            *clip.shape[1:3],
            "yuvj420p" if codec == "mjpeg" else "yuv420p",
        )
        stream.bit_rate = 2_000_000
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*(av.VideoFrame.from_ndarray(pixels.copy(), "rgb24") for pixels in clip), None]:
            container.mux(stream.encode(frame))
    return Video(path)


def texture(height, width):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(height, width, 3)), (2, 2, 0))
    return (100 + 30 * noise / noise.std()).clip(0, 200).astype(np.uint8)


def brief_event():
    """A white square crosses the top left of a wide still scene in frames 5 to 7."""
    clip = np.tile(texture(96, 192), (12, 1, 1, 1))
    for t in (5, 6, 7):
        clip[t, 16:32, 32 * (t - 5) : 32 * (t - 4)] = 255
    return clip


@pytest.mark.parametrize(
    "name, codec, options",
    [
        ("a.mp4", "libx264", {"bf": "0", "sc_threshold": "0"}),
        ("a.mp4", "libx264", {"bf": "3"}),
        ("a.mp4", "libx264", {"g": "1"}),
        ("a.mp4", "libx264", {"bf": "0", "sc_threshold": "0", "rotation": 90}),
        ("a.mp4", "libx264", {"bf": "3", "rotation": 270}),
        ("a.avi", "mpeg4", {}),
        ("a.avi", "mjpeg", {}),
        ("a.mp4", "libx265", {"x265-params": "log-level=none"}),
        ("a.webm", "libvpx-vp9", {"cpu-used": "8"}),
    ],
)
@pytest.mark.parametrize("fit", ["squash", "crop"])
def test_the_best_patches_are_the_event_whatever_the_encoding(tmp_path, name, codec, options, fit):
    video, inputs = encode(tmp_path / name, brief_event(), codec, **options), INPUTS.updated({"video_fit": fit})
    tokens = codec_tokens(video, inputs.updated({"tokens": 10, "leading_patches": 0, "static_frames": 0}))
    white = (tokens.patches.min(1) > 225).mean((1, 2)) > 0.4
    assert set(tokens.positions[white, 0].tolist()) == ({5, 6, 7} if fit == "squash" else {6, 7})


def test_stored_vectors_have_the_true_direction_and_length(tmp_path):
    scene = texture(160, 260)
    clip = np.stack([scene[20 - t : 116 - t, 4 * t : 4 * t + 192] for t in range(4)])
    (change,) = stored_changes(encode(tmp_path / "a.mp4", clip, "libx264", bf="0"), np.array([2]), (96, 96))
    np.testing.assert_allclose(np.median(change.vectors, (0, 1)), [2, -1], atol=0.2)
    plain = np.abs(clip[2].astype(float) - clip[1]).mean()
    assert np.abs(change.residual[8:-8, 8:-8]).mean() < plain / 5


def test_repeated_frames_of_a_short_video_score_once(tmp_path):
    scores = score_video(
        encode(tmp_path / "a.mp4", brief_event()[4:7], "libx264", bf="0", sc_threshold="0"), INPUTS
    )
    assert np.flatnonzero(scores.any((1, 2))).tolist() == [6, 11]
    assert not score_video(encode(tmp_path / "b.mp4", brief_event()[:1], "libx264"), INPUTS).any()


def test_every_sample_video_is_scored_or_refused(shared):
    inputs, scored = Inputs(patch_size=16, video_size=96, clip_frames=3, num_frames=1), 0
    entries = json.loads((shared / "data/encoder/videos.json").read_text())
    for entry in entries:
        try:
            tokens = codec_tokens(Video(shared / "data/encoder" / entry["file"]), inputs)
        except Unreadable:
            continue
        assert len(np.unique(tokens.positions, axis=0)) == 36
        scored += 1
    assert scored >= 0.8 * len(entries)


@given(st.tuples(*[st.integers(1, 6)] * 3), st.data())
def test_any_budget_gets_distinct_patches_and_the_leading_ones(shape, data):
    budget, leading = data.draw(st.integers(1, math.prod(shape))), data.draw(st.integers(0, 50))
    scores = np.random.default_rng(0).integers(
        data.draw(st.sampled_from([1, 500, 65_280])), size=shape, dtype=np.uint16
    )
    chosen = Selection(leading, data.draw(st.integers(0, 8)))(scores, budget)
    assert len(chosen) == budget and (np.diff(chosen) > 0).all() and chosen[-1] < scores.size
    assert chosen[: min(leading, budget)].tolist() == list(range(min(leading, budget)))
