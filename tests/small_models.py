"""Untrained stand-ins for published models, saved in their libraries' own formats."""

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
