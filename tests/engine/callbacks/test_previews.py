import base64
import io
import re

import numpy as np
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import researchkit as rk
from researchkit.engine.synthetic import SineFit
from researchkit.show.grids import show_picture
from researchkit.show.report import Section, write_report

CLIP = np.arange(5 * 6 * 8, dtype=np.uint8).reshape(5, 6, 8, 1).repeat(3, axis=3)


class Filmed(SineFit):
    def preview(self, model):
        return {"broken": CLIP[:0], "film": CLIP, "still": CLIP[0]}


def frames_of(data):
    return np.stack(
        [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]
    )


def test_clips_reach_the_folder_and_both_dashboards(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    rk.learner(Filmed, out=tmp_path, steps=2, eval_every=2, tensorboard=True, wandb=True).run()
    gif = (tmp_path / "media/film_00000002.gif").read_bytes()
    np.testing.assert_array_equal(frames_of(gif), CLIP)
    assert EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("film")[-1].encoded_image_string == gif
    assert [path.read_bytes() for path in tmp_path.glob("wandb/offline*/**/*.gif")] == [gif]
    assert "cannot write the preview" in (tmp_path / "log.txt").read_text()
    assert (tmp_path / "media/still_00000002.png").exists() and (tmp_path / "model").exists()


def test_clips_in_reports_and_figures(tmp_path):
    write_report(tmp_path / "page.html", "A film", [Section("VideoScene", pictures=[("moving", CLIP)])])
    embedded = re.search(r'base64,([^"]+)', (tmp_path / "page.html").read_text())[1]
    np.testing.assert_array_equal(frames_of(base64.b64decode(embedded)), CLIP)
    np.testing.assert_array_equal(show_picture(CLIP).axes[0].images[0].get_array()[:, -8:], CLIP[-1])
