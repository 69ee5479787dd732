import io
import json
import pickle
from contextlib import suppress
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from researchkit.core.errors import Unreadable, UserError
from researchkit.media import video as reading
from researchkit.media import video_index
from researchkit.media.video import VIDEO_SUFFIXES, Video, write_video


def drifting(count, height=48, width=64):
    y, x = np.mgrid[:height, :width]
    waves = [[np.sin((x + n) / 5), np.cos((y - n) / 7), np.sin((x + y + 2 * n) / 9)] for n in range(count)]
    return np.uint8(127 + 100 * np.array(waves).transpose(0, 2, 3, 1))


def encoded(container, codec, options=None, clip=None, stamps=None, pix_fmt="yuv420p", prepare=None, **convert):
    clip = drifting(40) if clip is None else clip
    with av.open(file := io.BytesIO(), "w", format=container) as out:
        stream = out.add_stream(codec, 25, {"g": "10", "threads": "1", **(options or {})})
        stream.height, stream.width, stream.pix_fmt = *clip.shape[1:3], pix_fmt
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(clip):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format=pix_fmt, **convert)
            frame.pts, frame.time_base = stamps[number] if stamps else number, Fraction(1, 25)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def plainly(data, **scaling):
    with av.open(io.BytesIO(data), metadata_errors="ignore") as container:
        return np.stack([frame.to_ndarray(format="rgb24", **scaling) for frame in container.decode(video=0)])


def planes(frame):
    return hash(frame.to_ndarray(format="yuv444p", width=64, height=48).tobytes())


def test_every_sample_is_exact_or_refused_with_its_reason(shared):
    folder, rng = shared / "data/encoder", np.random.default_rng(0)
    for entry in json.loads((folder / "videos.json").read_text()):
        path = folder / entry["file"]
        assert path.suffix.lower() in VIDEO_SUFFIXES
        if "error" in entry:
            with pytest.raises(Unreadable, match="no video stream" if "stream" in entry["error"] else "damaged"):
                Video(path).check()
            continue
        video = Video(path)
        assert (len(video), video.codec) == (entry["decoded_frames"], entry["codec"]), path
        assert video.times[0] == 0 and (np.diff(video.times) > 0).all(), path
        with av.open(path, metadata_errors="ignore") as container:
            aspect = container.streams.video[0].sample_aspect_ratio or 1
            frames = container.decode(video=0)
            first = next(frames)
            truth = [planes(first), *map(planes, frames)]
        near_keys = np.add.outer(entry["key_frames"][:4], [-1, 0, 1]).clip(0, len(video) - 1)
        for asked in [np.unique(near_keys), np.sort(rng.integers(len(video), size=4)), [len(video) - 1]]:
            assert [planes(frame) for frame in video.decoded(asked)] == [truth[n] for n in asked], path
        upright = first.to_image().resize((round(first.width * aspect), first.height))
        upright = np.asarray(upright.rotate(entry["rotation"], expand=True))
        assert upright.shape == (video.height, video.width, 3), path
        found = video.frames([0])[0].astype(int)
        if (
            first.color_trc == 18
        ):  # an iPhone's HLG; below the highlights, any tone mapping should agree with FFmpeg's
            theirs = video.upright(
                first.reformat(format="rgb24", dst_color_trc=13, dst_color_primaries=1).to_ndarray()
            )
            assert np.abs(found - theirs)[theirs.max(-1) < 190].mean() < 8 < np.abs(found - upright).mean()
        else:
            assert np.abs(found - upright).mean() <= (0 if aspect == 1 else 2), path


OPEN_GOP = {"x264-params": "open-gop=1:scenecut=0:bframes=3:b-adapt=0"}
KINDS = {
    "open groups": ("mp4", "libx264", OPEN_GOP),
    "matroska": ("matroska", "libx264", OPEN_GOP),
    "transport stream": ("mpegts", "libx264", {}),
    "H.264 in AVI": ("avi", "libx264", {}),
    "no container": ("h264", "libx264", {}),
    "intra refresh": ("mp4", "libx264", {"x264-params": "intra-refresh=1"}),
    "interlaced": ("mp4", "libx264", {"x264-params": "interlaced=1"}),
    "HEVC": ("mp4", "libx265", {"x265-params": "log-level=none:keyint=10:pools=none"}),
    "MPEG-4": ("avi", "mpeg4", {"bf": "2"}),
    "MPEG-2": ("mpeg", "mpeg2video", {"bf": "2"}),
    "VP8": ("webm", "libvpx", {}),
    "VP9": ("webm", "libvpx-vp9", {"cpu-used": "8"}),
    "Windows Media": ("asf", "wmv2", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_alone_equals_sequential_decoding(kind):
    data = encoded(*KINDS[kind])
    video, truth = Video(data), plainly(data)
    assert len(video) == 40 and video.fps == 25
    np.testing.assert_allclose(video.times, np.arange(40) / 25, atol=1e-3)
    for number in range(40):
        np.testing.assert_array_equal(video.frames([number])[0], truth[number], err_msg=str(number))
    np.testing.assert_array_equal(video.frames(range(40)), truth)


@pytest.fixture(scope="module")
def film():
    data = encoded(*KINDS["open groups"])
    return pickle.loads(pickle.dumps(Video(data))), plainly(data)


@given(st.lists(st.integers(0, 39), max_size=12))
def test_any_order_with_repeats(film, asked):
    np.testing.assert_array_equal(film[0].frames(asked), film[1][asked])


@pytest.mark.parametrize("kind", ["open groups", "matroska", "transport stream", "MPEG-4", "VP9", "HEVC"])
def test_a_late_frame_costs_only_its_group(kind, monkeypatch):
    video, fed, decode = Video(encoded(*KINDS[kind])), [], reading.decode_numbered
    monkeypatch.setattr(reading, "decode_numbered", lambda *given: fed.append(given[2]) or decode(*given))
    video.frames([35])
    assert 0 < len(fed) <= 13


def remuxed(data, options, shift=0, sound=False):
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", "mp4", options) as out:
        if sound:
            track = out.add_stream("aac", 8000, layout="mono")
        stream = out.add_stream_from_template(source.streams.video[0])
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            out.mux([*track.encode(silence), *track.encode()])
        for packet in filter(lambda packet: packet.size, source.demux()):
            ticks = int(Fraction(shift, 25) / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
            out.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    "kind, options, changes, from_header",
    [
        ("open groups", {}, {}, True),
        ("HEVC", {}, {}, True),
        ("open groups", {}, {"sound": True}, True),
        ("open groups", {}, {"shift": 7}, True),
        ("open groups", {"movflags": "negative_cts_offsets"}, {}, True),
        ("open groups", {}, {"shift": -3}, False),  # an edit list cuts the first frames away
        ("open groups", {"movflags": "frag_keyframe"}, {}, False),
    ],
)
def test_a_plain_mp4_is_indexed_from_its_header_alone(kind, options, changes, from_header, monkeypatch):
    data, seen = remuxed(encoded(*KINDS[kind]), options, **changes), []
    monkeypatch.setattr(video_index, "_is_hidden", lambda *_: seen.append(1))
    quick = Video(data)
    assert (len(seen) < 20) == from_header
    monkeypatch.setattr(video_index, "_listed", lambda *_: None)
    assert list(quick.index.packets) == list(Video(data).index.packets)
    np.testing.assert_array_equal(quick.frames([33, 12]), plainly(data)[[33, 12]])


def test_packets_come_back_as_they_went_in():
    entries = [
        video_index.PacketEntry(None, -2, None, 9, True, False),
        video_index.PacketEntry(0, None, 4, 1, False, True),
    ]
    packets = pickle.loads(pickle.dumps(video_index.Packets.of(entries)))
    assert (list(packets), packets[-1], packets[1:]) == (entries, entries[-1], entries[1:])


def test_a_header_that_promises_more_than_the_file_holds(tmp_path):
    write_video(tmp_path / "good.mp4", drifting(40), 25)
    with pytest.raises(Unreadable, match="cut short"):
        Video((tmp_path / "good.mp4").read_bytes()[:-9])


@given(st.integers(0, 2**32))
def test_a_damaged_header_raises_only_our_error(film, seed):
    rng, data = np.random.default_rng(seed), np.frombuffer(film[0].source, np.uint8).copy()
    data[rng.integers(film[0].source.rindex(b"moov"), len(data), size=2)] = rng.integers(256, size=2)
    with suppress(Unreadable):
        video = Video(data.tobytes())
        video.frames([len(video) - 1], (8, 8))


def test_a_seek_reads_no_earlier_group(film):
    (video, _), read = film, []
    with video_index.open_stream(video.source, "film") as (container, stream):
        noting = SimpleNamespace(
            seek=container.seek, demux=lambda s: (read.append(p) or p for p in container.demux(s))
        )
        next(reading._packets_from(noting, stream, video.index, int(video.index.start_of[35])))
    assert len(read) == 1


def test_a_recording_that_begins_between_key_frames():
    data = encoded("mpegts", "libx264")
    late = data[188 * (len(data) // 188 // 3) :]
    video = Video(late)
    assert len(video) in (10, 20, 30)
    np.testing.assert_array_equal(video.frames(range(len(video))), plainly(data)[-len(video) :])


def test_two_recordings_joined():
    first, second = encoded("mpegts", "libx264"), encoded("mpegts", "libx264", clip=drifting(40)[::-1].copy())
    video = Video(first + second)
    assert (np.diff(video.times) > 0).all()
    np.testing.assert_array_equal(video.frames([15, 55, 79]), plainly(first + second)[[15, 55, 79]])


def test_variable_rate():
    video = Video(encoded("matroska", "libx264", clip=drifting(5), stamps=[5, 6, 15, 16, 30]))
    np.testing.assert_allclose(video.times, [0, 0.04, 0.4, 0.44, 1])
    assert video.fps == 4
    np.testing.assert_array_equal(video.frames_at([-1, 0.39, 0.4, 0.9, 7]), video.frames([0, 1, 2, 3, 4]))


@pytest.mark.parametrize("matrix, tag", [("ITU709", "bt709"), ("ITU601", "smpte170m"), ("BT2020", "bt2020nc")])
@pytest.mark.parametrize("levels, name", [("MPEG", "tv"), ("JPEG", "pc")])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
def test_colours(matrix, tag, levels, name, pix_fmt):
    clip = np.full((2, 32, 32, 3), (220, 40, 90), np.uint8)
    options = {"colorspace": tag, "color_range": name, "qp": "0"}
    data = encoded("mp4", "libx264", options, clip, pix_fmt=pix_fmt, dst_colorspace=matrix, dst_color_range=levels)
    for size in (None, (8, 12)):
        assert np.abs(Video(data).frames([1], size).astype(int) - (220, 40, 90)).max() <= 3


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirror", [False, True])
def test_turned_and_mirrored(degrees, mirror):
    grey = drifting(2)[..., 2:].repeat(3, axis=3)  # colour, at half resolution, is scaled differently by Pillow
    data = encoded("mp4", "libx264", clip=grey, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirror))
    truth = np.rot90(plainly(data), degrees // 90, axes=(1, 2))[:, :, :: -1 if mirror else 1]
    video = Video(data)
    np.testing.assert_array_equal(video.frames([0, 1]), truth)
    small = np.asarray(Image.fromarray(truth[0]).resize((20, 12)))
    assert np.abs(video.frames([0], (12, 20))[0].astype(int) - small).mean() < 3


def test_motion_vectors_only_when_asked(film):
    for asked in (True, False):
        [frame] = film[0].decoded([24], export_motion=asked)
        assert (frame.side_data.get("MOTION_VECTORS") is not None) == asked


def test_bad_files_name_their_fault(tmp_path):
    write_video(tmp_path / "good.mp4", drifting(10), 25)
    good = (tmp_path / "good.mp4").read_bytes()
    playlist = b"ffconcat version 1.0\nfile good.mp4\n"
    for content, reason in [
        (b"", "empty"),
        (b"text", "not a video"),
        (good[:-9], "cut short"),
        (playlist, "not a video"),
    ]:
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(Unreadable, match=f"bad.mp4: .*{reason}"):
            Video(tmp_path / "bad.mp4")
    with pytest.raises(Unreadable, match="does not exist"):
        Video(tmp_path / "absent.mp4")


@given(st.sampled_from(["open groups", "matroska", "transport stream", "MPEG-4"]), st.integers(0, 2**32))
def test_damage_raises_only_our_error(kind, seed):
    rng, data = (
        np.random.default_rng(seed),
        np.frombuffer(encoded(*KINDS[kind], drifting(12, 16, 16)), np.uint8).copy(),
    )
    data[rng.integers(len(data), size=8)] = rng.integers(256, size=8)
    try:
        video = Video(data.tobytes())
        assert len(video.frames(range(len(video)), (8, 8))) == len(video)
    except Unreadable as error:
        assert error.reason


def test_awkward_names_and_replaced_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for count in (3, 5):
        write_video("take:1 %d é.MP4", drifting(count), 30000 / 1001)
        with Video("take:1 %d é.MP4") as video:
            assert (len(video), video.fps) == (count, 30000 / 1001)


@pytest.mark.parametrize("size", [(1, 1), (33, 47), (48, 64)])
def test_mp4_for_browsers(tmp_path, size):
    clip = drifting(6, *size)
    write_video(tmp_path / "a.mp4", clip, 12)
    data = (tmp_path / "a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(tmp_path / "a.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.name, stream.pix_fmt, stream.average_rate, stream.colorspace) == ("h264", "yuv420p", 12, 1)
    assert np.abs(plainly(data)[:, : size[0], : size[1]].astype(int) - clip).mean() < 8


def test_gif_keeps_time(tmp_path):
    write_video(tmp_path / "a.gif", iter(drifting(30)[..., :1]), 30)
    with Image.open(tmp_path / "a.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 1000
    np.testing.assert_array_equal(Video(tmp_path / "a.gif").frames([17])[0, ..., 0], drifting(30)[17, ..., 0])
    write_video(tmp_path / "one.gif", drifting(1), 30)
    with pytest.raises(UserError, match="use .mp4 or .gif"):
        write_video(tmp_path / "a.avi", drifting(1), 30)
