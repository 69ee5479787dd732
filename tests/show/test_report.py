import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from researchkit.show.report import Section, write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def page_with(path, text, pixels):
    write_report(path, text, [Section(text, text, [(text, pixels)], {text: text})])
    return Page(path)


@pytest.mark.parametrize("text", ["<script>1</script>", '"><img src=x>', "a &amp; b", "</title>猫"])
def test_text_stays_text(tmp_path, text):
    plain, marked = (page_with(tmp_path / "a.html", words, np.zeros((2, 2, 3), np.uint8)) for words in ("a", text))
    assert [(tag, list(attrs)) for tag, attrs in marked.tags] == [(tag, list(attrs)) for tag, attrs in plain.tags]
    assert marked.texts.count(text) == 7  # the title twice, heading, paragraph, fact name, fact and caption


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 700, 3)])
def test_pictures_are_embedded_exactly(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    page = page_with(tmp_path / "new/a.html", "caf\udce9", pixels)
    (source,) = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    embedded = Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/png;base64,"))))
    np.testing.assert_array_equal(embedded, pixels.squeeze())
