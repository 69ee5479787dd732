"""Our own parsers, on generated files: what was written comes back, and damage raises only our error."""

import csv
import io
import json
import struct
import tarfile
from contextlib import suppress

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from messy import Style
from scipy.spatial.transform import Rotation

from researchkit.core.config import resolve_config
from researchkit.core.documents import read_json, read_yaml
from researchkit.core.errors import UserError
from researchkit.encoder.config import EncoderConfig
from researchkit.encoder.data.readers import read_list
from researchkit.media.recordio import RecordFile
from researchkit.media.shards import ShardIndex
from researchkit.media.tables import number_rows, read_table
from researchkit.motion.data.bvh import read_bvh, write_bvh
from researchkit.motion.data.index import caption_spans, read_captions
from researchkit.motion.data.readers import CaptureReader
from researchkit.motion.gaits import gait

few = settings(max_examples=15)
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def put(path, content):
    path.write_bytes(content)
    return path


EXPORTERS = [
    lambda text: text,
    lambda text: text.lower().replace("\n", "\r\n"),
    lambda text: text.replace("\n{", " {").replace(" ", "\t").replace(".", ","),
    lambda text: (
        "# exported\n" + text.replace("Frames: ", "Frames:").replace("Frame Time: ", "FrameTime:") + "\x1a"
    ),
    lambda text: (
        text.replace("CHANNELS 0\n", "").replace("End Site", "EndSite").replace(":", " :").replace("\n", "\n\n")
    ),
]


@few
@given(seeds, st.integers(1, 8), st.sampled_from(EXPORTERS))
def test_any_bvh_tree_gives_scipys_positions(folder, seed, joints, exporter):
    rng, lines, columns, expected, way = np.random.default_rng(seed), ["HIERARCHY"], [], [], []
    for joint in range(joints):
        for _ in range(rng.integers(len(way)) if way else 0):
            lines += ["End Site", "{", "OFFSET 0 1 0", "}", "}"]
            way.pop()
        offset, order = rng.normal(size=3), "".join(rng.permutation(list("XYZ"))[: rng.choice([0, 2, 3])])
        angles, shift = rng.uniform(-180, 180, (2, len(order))), rng.normal(size=(2, 3))
        channels = [f"{axis}rotation" for axis in order]
        columns.append(angles)
        if not joint or rng.random() < 0.5:
            channels += [f"{axis}position" for axis in "XYZ"]
            columns.append(shift := shift * (not joint or rng.random() < 0.5))
            place = shift if shift.any() else np.stack([offset] * 2)
        else:
            place = np.stack([offset] * 2)
        own = ["OFFSET " + " ".join(map(str, offset)), " ".join(["CHANNELS", str(len(channels)), *channels])]
        lines += [f"{'JOINT' if joint else 'ROOT'} bone {joint}", "{", *rng.permutation(own)]
        turn, origin = way[-1] if way else (Rotation.identity(2), 0)
        expected.append(origin + turn.apply(place))
        way.append((turn * Rotation.from_euler(order, angles, degrees=True) if order else turn, expected[-1]))
    lines += [*"}" * len(way), "MOTION", "Frames: 2", "Frame Time: 0.016667"]
    lines += [" ".join(map(str, row)) for row in np.hstack(columns)]
    rig = read_bvh(put(folder / "a.bvh", exporter("\n".join(lines)).encode()))
    found = rig.positions()[:, [rig.names.index(f"bone {joint}") for joint in range(joints)]]
    np.testing.assert_allclose(found, np.stack(expected, 1), atol=1e-9)
    assert rig.fps == 60


MAGIC = struct.pack("<I", 0xCED7230A)


def recordio(records):
    """A .rec file and its index, as MXNet writes them."""
    content, index = b"", ""
    for key, (labels, image) in enumerate(records):
        index += f"{key}\t{len(content)}\n"
        payload = struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0, key, 0, *labels) + image
        cuts = [place for place in range(0, len(payload), 4) if payload[place : place + 4] == MAGIC]
        for number, (start, end) in enumerate(zip([-4, *cuts], [*cuts, len(payload)], strict=True)):
            flag, part = 0 if not cuts else 1 if not number else 2 + (number == len(cuts)), payload[start + 4 : end]
            content += MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
    return content, index.encode()


images = st.lists(st.just(MAGIC) | st.binary(max_size=5), max_size=5).map(b"".join)


@few
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2**24), min_size=1, max_size=3), images), max_size=4), st.booleans()
)
def test_any_records_come_back(folder, records, indexed):
    content, index = recordio(records)
    put(folder / "indexed.IDX", index)
    file = RecordFile(put(folder / ("indexed.rec" if indexed else "bare.rec"), content))
    assert [(file[n].labels.tolist(), file[n].image) for n in range(len(file))] == records


def test_a_run_of_first_parts_is_refused_without_reading_to_its_end(folder):
    first_part = MAGIC + struct.pack("<I", 1 << 29)
    with pytest.raises(UserError, match="record 0: the record's parts are out of order"):
        RecordFile(put(folder / "firsts.rec", first_part * 3 + b"garbage!"))[0]


def tar(samples, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for key, members in samples.items():
            for extension, data in members.items():
                header = tarfile.TarInfo(f"{key}.{extension}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


def samples_in(path):
    index = ShardIndex.open([path], path.with_suffix(".rec") / "no cache")
    return {index.key(n): {kind: index.read(n, kind) for kind in index.extensions(n)} for n in range(len(index))}


keys = st.tuples(st.sampled_from(["", "a.b/", "é 1/" * 40]), st.text("ab é_7", min_size=1, max_size=5)).map("".join)
members = st.dictionaries(st.sampled_from(["jpg", "cls", "depth.png"]), st.binary(max_size=600), min_size=1)


@few
@given(st.dictionaries(keys, members, max_size=4), st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]))
def test_any_samples_come_back_from_a_tar(folder, samples, form):
    put(folder / "whole.rec", b"")  # a file in the cache folder's place, so that each shard is scanned
    assert samples_in(put(folder / "whole.tar", tar(samples, form))) == samples


styles = st.builds(
    Style,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    separator=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    sep_line=st.booleans(),
    title=st.sampled_from(["", "Photos", "Export; May 2024, final"]),
    empty_rows=st.booleans(),
    other_header=st.booleans(),
)
words = st.text('ab é,;"', max_size=6).map("x{}y".format)
sixteenths = st.integers(-(10**5), 10**5).map(lambda number: number / 8 + 1 / 16)


@given(styles, st.lists(st.tuples(words.map("{}.jpg".format), words, sixteenths), min_size=1, max_size=4))
def test_any_table_in_any_style_comes_back(folder, style, rows):
    path = style.save(folder / "a.csv", rows, ["file", "label", "x"])
    assert [
        (row["file"], row["label"], row.number("x")) for row in read_table(path, ["x", "file", "label"])
    ] == rows
    assert [(entry.written, *entry.labels) for entry in read_list(path)] == [row[:2] for row in rows]


@few
@given(styles, st.integers(2, 5).flatmap(lambda n: st.lists(st.tuples(*[sixteenths] * n), min_size=1, max_size=3)))
def test_any_numbers_in_any_style_come_back(folder, style, rows):
    text = style.save(folder / "a.txt", rows).read_text(style.encoding)
    np.testing.assert_array_equal(number_rows(text, len(rows[0]), "a.txt")[1], rows)


names = st.text("a1 .é", max_size=8).map("x{}.mp4".format)


@few
@given(
    st.lists(st.tuples(names, st.integers(0, 10**6), st.sampled_from(["", "v1.0 a/b.npy"])), min_size=1, max_size=3)
)
def test_any_spaced_list_comes_back(folder, rows):
    entries = read_list(put(folder / "a.txt", "\n".join(" ".join(map(str, row)) for row in rows).encode()))
    expected = [(name, [str(label)], folder / index if index else None) for name, label, index in rows]
    assert [(entry.written, entry.labels, entry.indices) for entry in entries] == expected


leaves = st.none() | st.booleans() | st.integers() | st.text("no01_.e:~#\t\n \\é😀", max_size=5)
documents = st.dictionaries(st.text("ab1", max_size=2), st.recursive(leaves, st.lists, max_leaves=5), max_size=3)


@few
@given(documents)
def test_any_document_comes_back(folder, document):
    for text in (yaml.safe_dump(document), json.dumps(document, indent="\t")):
        assert read_yaml(put(folder / "a.yaml", text.encode()), as_typed=True) == document
    assert read_json(folder / "a.yaml") == document


def capture(folder):
    write_bvh(folder / "walk.bvh", gait("walk", 3), 20)
    return (folder / "walk.bvh").read_bytes()


def read_capture(path):
    assert np.isfinite(CaptureReader().encode(CaptureReader().read(path))).all()


def read_records(path):
    file = RecordFile(path)
    for number in range(len(file)):
        with suppress(UserError):
            file[number]


# For each file name, what a sound file holds and how to read it to the end.
PARSERS = {
    "a.bvh": (capture, read_capture),
    "a.rec": (lambda _: recordio([([1], b"abcd" + MAGIC + b"e"), ([2, 3], b"f")])[0], read_records),
    "a.tar": (lambda _: tar({"é" * 70: {"jpg": b"a", "cls": b"1"}, "b": {"jpg": b"c"}})[:5120], samples_in),
    "a.txt": (lambda _: b'Clips\na b.mp4 1 2 a.npy\n"c.jpg" 3 4\n', read_list),
    "a.tsv": (lambda _: b'sep=;\nClips\nfile;label;split\n"a b.mp4";1;val\nc.jpg;2;\n', read_list),
    "a.csv": (
        lambda _: b'file,x\n"a, b",1.5\nc,"2,5"\n',
        lambda path: [(row.path("file"), row.number("x")) for row in read_table(path, ["file", "x"])],
    ),
    "captions.txt": (
        lambda _: b"walks#walk/VERB#0.0#0.0\nsits##1.0#2.5\n",
        lambda path: caption_spans(read_captions(path, []), 60, 20, segments=True),
    ),
    "a.yaml": (
        lambda _: b'lr: 1e-4\nsteps: &n 5\nseed: *n\nout: "~/a"\ndatasets:\n  - {name: a, data: [b], classes: 3}\n',
        lambda path: resolve_config(EncoderConfig, {"tiny": {}}, path, {"preset": "tiny"}).check(),
    ),
}
SPLINTERS = [
    MAGIC,
    b"\xff\xff\xff\x7f",
    b"\xff\xfe",
    *b'1e308 -1 nan 0 \\0 " { } [ ] : , ; # ~ *n !!int'.split(),
    b"\n",
    b"\t",
]
edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(SPLINTERS) | st.binary(max_size=3)), max_size=3
)


@pytest.mark.parametrize("name", PARSERS)
@few
@given(edits=edits)
def test_damage_raises_only_our_error(folder, name, edits):
    sound, read = PARSERS[name]
    read(put(folder / name, content := sound(folder)))
    for place, length, splinter in edits:
        start = int(place * len(content))
        content = content[:start] + splinter + content[start + length :]
    try:
        read(put(folder / name, content))
    except UserError as error:
        assert name in str(error) or name == "a.yaml"  # settings that clash are named themselves
