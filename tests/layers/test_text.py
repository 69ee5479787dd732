import copy

import pytest
import torch
import transformers

from researchkit.core.errors import UserError
from researchkit.layers.text import TextEncoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "person", "walks", "and", "sits"]
SIZES = {
    "vocab_size": 10,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


def t5():
    config = transformers.T5Config(vocab_size=10, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return (whole := transformers.T5ForConditionalGeneration(config)), whole.encoder


def clip():
    tokens = {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    config = transformers.CLIPConfig(text_config=SIZES | tokens, vision_config=SIZES | {"image_size": 32})
    return (whole := transformers.CLIPModel(config)), whole.text_model


def saved(family, folder):
    whole, tower = family()
    whole.eval().save_pretrained(folder)
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    tokenizer.save_pretrained(folder)
    return tokenizer, tower


@pytest.mark.parametrize("family", [t5, clip])
def test_features_are_the_text_towers_whatever_the_batch(tmp_path, family):
    tokenizer, tower = saved(family, tmp_path)
    encoder, texts = TextEncoder(str(tmp_path), max_tokens=6), ["a person", "a person walks and sits and walks"]
    with torch.autocast("cpu", torch.bfloat16):
        found = encoder(texts)
    assert found.mask.sum(1).tolist() == [4, 6] and encoder.count(texts[1]) == 9
    ids = tokenizer(texts[0], return_tensors="pt")["input_ids"]
    torch.testing.assert_close(found.tokens[:1, :4], tower(input_ids=ids).last_hidden_state)
    assert copy.deepcopy(encoder).cache is encoder.cache and not list(encoder.parameters())


def test_the_cache_is_bounded_and_a_trainable_encoder_has_none(tmp_path):
    saved(t5, tmp_path)
    encoder = TextEncoder(str(tmp_path), cache_bytes=2 * 3 * 8 * 4)
    encoder(["a"]), encoder(["walks"]), encoder(["a"]), encoder(["sits"])
    assert [encoder.cache.get(text) is not None for text in ("a", "walks", "sits")] == [True, False, True]
    trainable = TextEncoder(str(tmp_path), trainable=True)
    trainable(["a person", "sits"]).mean().square().sum().backward()
    assert all(parameter.grad is not None for parameter in trainable.parameters()) and trainable.state_dict()
    with pytest.raises(UserError, match="not a folder"):
        TextEncoder(str(tmp_path / "absent"))
