"""UMT5 as it is published: in one file, or with a config.json that does not state its type."""

import json
import shutil

import pytest
import torch
from small_models import save_text_encoder, save_umt5_file, save_umt5_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from researchkit.core.errors import UserError
from researchkit.layers.text import TextEncoder

TEXT = "a person é" + " walks" * 150  # longer than the largest relative distance
IDS = torch.tensor([[5, 6, 4, 8, 9, *[7] * 150, 1]])


@torch.no_grad()
def assert_same_features(encoder, model):
    expected = model(input_ids=IDS, attention_mask=torch.ones_like(IDS)).last_hidden_state
    torch.testing.assert_close(encoder([TEXT]).tokens, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_file_gives_what_transformers_computes(tmp_path, dtype):
    file, model = save_umt5_file(tmp_path)
    for name in (file, tmp_path):
        assert_same_features(TextEncoder(str(name), 512, dtype=dtype), model.to(dtype))


def save_untyped(model, folder):
    model.save_pretrained(folder)
    save_umt5_tokenizer(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["UMT5ForConditionalGeneration"]}))
    return folder


def test_a_config_without_a_model_type(tmp_path):
    model = save_umt5_file(tmp_path / "file")[1].float()
    assert_same_features(TextEncoder(str(save_untyped(model, tmp_path / "folder")), 512), model)


class Float32Matrices(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.count += result.dtype == torch.float32 and result.ndim == 2
        return result


def test_bfloat16_weights_never_pass_through_float32(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the mode sees only its own thread
    file, model = save_umt5_file(tmp_path / "file")
    for name in (file, save_untyped(model, tmp_path / "folder")):
        for dtype in (torch.bfloat16, torch.float32):
            with Float32Matrices() as seen:
                TextEncoder(str(name), dtype=dtype)
            assert bool(seen.count) == (dtype == torch.float32)


def test_the_tokenizer_may_lie_elsewhere_but_must_fit(tmp_path):
    file, model = save_umt5_file(tmp_path)
    moved = shutil.move(tmp_path / "google" / "umt5-xxl", tmp_path / "words")
    with pytest.raises(UserError, match="no tokenizer beside it"):
        TextEncoder(str(file))
    assert_same_features(TextEncoder(str(file), 512, tokenizer=str(moved)), model.float())
    weights = torch.load(file)
    torch.save(
        weights | {"token_embedding.weight": weights["token_embedding.weight"][:9]}, small := tmp_path / "s.pth"
    )
    with pytest.raises(UserError, match="knows 9"):
        TextEncoder(str(small), tokenizer=str(save_text_encoder(tmp_path / "bert")))


def test_other_files_are_refused_by_name(tmp_path):
    file, _ = save_umt5_file(tmp_path)
    weights = torch.load(file)
    del weights["blocks.1.ffn.fc2.weight"]
    torch.save(weights, tmp_path / "partial.pth")
    torch.save({"a": torch.ones(1)}, tmp_path / "other.pth")
    (tmp_path / "short.pth").write_bytes(file.read_bytes()[:500])
    causes = {"partial": "not a UMT5", "other": "not a UMT5", "short": "cut short", "absent": "does not exist"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}.pth .*{cause}"):
            TextEncoder(str(tmp_path / f"{name}.pth"))
