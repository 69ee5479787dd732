"""Untrained stand-ins for published models, saved in their libraries' own formats."""

import json

import torch


def save_autoencoder(folder, seed=0):
    from diffusers import AutoencoderKL

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, latent_channels=4, **blocks).save_pretrained(folder)
    return folder


def save_image_encoder(folder):
    import timm

    torch.manual_seed(0)
    overlay = {"input_size": (3, 32, 32)}
    network = timm.create_model("test_resnet", zero_init_last=False, pretrained_cfg_overlay=overlay)
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return folder


def save_text_encoder(folder, width=8, seed=0):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "red", "hammer", "person", "walks"]
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def save_umt5_tokenizer(folder):
    """As UMT5 has it: no config.json, and T5's class named for a tokenizer that falls back on bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁", "▁a", "▁person", "▁walks", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "T5Tokenizer"}))


def save_umt5_file(folder):
    """A UMT5 encoder in bfloat16, laid out as FloodDiffusion 2 ships it. Returns the file and the model."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "d_model": 8, "d_kv": 6, "d_ff": 10, "num_layers": 2, "num_heads": 3}
    model = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval()
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter).bfloat16()
    layers = {"token_embedding": model.shared, "norm": model.encoder.final_layer_norm}
    for number, block in enumerate(model.encoder.block):
        attention, feed = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
        own = {f"attn.{name}": getattr(attention, name) for name in "qkvo"}
        own |= {"norm1": block.layer[0].layer_norm, "norm2": block.layer[1].layer_norm}
        own |= {"ffn.gate.0": feed.wi_0, "ffn.fc1": feed.wi_1, "ffn.fc2": feed.wo}
        own["pos_embedding.embedding"] = attention.relative_attention_bias
        layers |= {f"blocks.{number}.{name}": layer for name, layer in own.items()}
    save_umt5_tokenizer(folder / "google" / "umt5-xxl")
    file = folder / "models_t5_umt5-xxl-enc-bf16.pth"
    torch.save({f"{name}.weight": layer.weight.data for name, layer in layers.items()}, file)
    return file, model
