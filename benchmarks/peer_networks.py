"""A training step of our DiT beside diffusers', and of our encoder beside timm's ViT with rotary positions.

Each pair has the same random weights, and must give the same output before it is timed. Both sides use fused
attention and fused AdamW, and neither is compiled. The encoders end at their last norm, as their pooling differs.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from diffusers import DiTTransformer2DModel
from kernel_shares import watch_kernels
from timm.models.eva import Eva
from torch import Tensor, nn
from turns import peak_megabytes, report, seconds, take_turns

from researchkit.encoder.model import network as encoder
from researchkit.encoder.model.rope import positions_of, rope_angles
from researchkit.engine.runtime.distributed import autocast, pick_device
from researchkit.groupdiff.model import network as dit


class Contender(NamedTuple):
    network: nn.Module
    forward: Callable[[], Tensor]


def copy(*pairs: tuple[nn.Module, nn.Module]) -> None:
    for source, target in pairs:
        target.load_state_dict(source.state_dict())


def copy_dit_block(ours: dit.GroupDiT, block: dit.Block, peer: nn.Module) -> None:
    conditions, attention = peer.norm1.emb, peer.attn1  # diffusers embeds the time and the class in every block
    conditions.time_proj.downscale_freq_shift = 0  # the paper's frequencies
    conditions.class_embedder.dropout_prob = 0  # our loader drops labels, not the network
    copy(
        (ours.t_embedder.mlp[0], conditions.timestep_embedder.linear_1),
        (ours.t_embedder.mlp[2], conditions.timestep_embedder.linear_2),
        (ours.y_embedder, conditions.class_embedder),
        (block.adaLN_modulation[1], peer.norm1.linear),
        (block.attn.proj, attention.to_out[0]),
        (block.mlp.fc1, peer.ff.net[0].proj),
        (block.mlp.fc2, peer.ff.net[2]),
    )
    thirds = zip(block.attn.qkv.weight.chunk(3), block.attn.qkv.bias.chunk(3), strict=True)
    for layer, (weight, bias) in zip((attention.to_q, attention.to_k, attention.to_v), thirds, strict=True):
        layer.load_state_dict({"weight": weight, "bias": bias})


def dits(size: str, batch: int) -> dict[str, Contender]:
    width, depth, heads = dit.SIZES[size]
    shape = {"input_size": 32, "patch_size": 2, "channels": 4, "width": width, "depth": depth, "heads": heads}
    ours = dit.GroupDiT(**shape, num_classes=1000, num_slots=1, learn_variance=True)
    for parameter in ours.parameters():  # a fresh DiT gives zeros, which would agree with anything
        nn.init.normal_(parameter, std=0.02)
    nn.init.zeros_(ours.sample_embedder.embedding_table.weight)
    peer = DiTTransformer2DModel(heads, width // heads, 4, 8, depth, norm_eps=1e-6)
    copy(
        (ours.x_embedder.proj, peer.pos_embed.proj),
        (ours.final_layer.adaLN_modulation[1], peer.proj_out_1),
        (ours.final_layer.linear, peer.proj_out_2),
    )
    for block, other in zip(ours.blocks, peer.transformer_blocks, strict=True):
        copy_dit_block(ours, block, other)
    x, t, y = torch.randn(batch, 4, 32, 32), torch.randint(1000, (batch,)), torch.randint(1000, (batch,))
    return {
        "ours": Contender(ours, lambda: ours(x, t, y, torch.zeros_like(y))),
        "diffusers": Contender(peer, lambda: peer(x, t, y).sample),
    }


def copy_vit_block(block: encoder.Block, peer: nn.Module) -> None:
    attention = block.self_attn
    layers = [layer.state_dict() for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    peer.attn.qkv.load_state_dict({name: torch.cat([layer[name] for layer in layers]) for name in layers[0]})
    copy(
        (block.layer_norm1, peer.norm1),
        (attention.out_proj, peer.attn.proj),
        (block.layer_norm2, peer.norm2),
        (block.mlp, peer.mlp),
    )


def vits(size: str, batch: int) -> dict[str, Contender]:
    config = encoder.SIZES[size]
    ours, width, heads = encoder.ViT(config), config.hidden_size, config.num_attention_heads
    ours.head = None
    peer = Eva(
        **{"patch_size": 14, "embed_dim": width, "depth": config.num_hidden_layers, "num_heads": heads},
        **{"attn_type": "rope", "use_rot_pos_emb": True, "use_abs_pos_emb": False, "class_token": False},
        **{"use_pre_transformer_norm": True, "use_post_transformer_norm": True, "num_classes": 0},
    )
    angles = rope_angles(positions_of(torch.arange(256), (16, 16)), width // heads).repeat_interleave(2, -1)
    peer.rope.pos_embed = torch.cat([angles.sin(), angles.cos()], -1)  # our frequencies, in timm's own table
    copy(
        (ours.embeddings.patch_embedding, peer.patch_embed.proj),
        (ours.layernorm_pre, peer.norm_pre),
        (ours.layernorm_post, peer.norm),
    )
    for block, other in zip(ours.encoder["layers"], peer.blocks, strict=True):
        copy_vit_block(block, other)
    pixels = torch.randn(batch, 3, 224, 224)
    return {
        "ours": Contender(ours, lambda: ours(pixels).last_hidden_state),
        "timm": Contender(peer, lambda: peer.forward_features(pixels)),
    }


def train_step(contender: Contender, optimizer: torch.optim.Optimizer, target: Tensor) -> None:
    with autocast("auto", target.device):
        output = contender.forward()
    nn.functional.mse_loss(output.float(), target).backward()
    optimizer.step()
    optimizer.zero_grad()


def compare(title: str, contenders: dict[str, Contender], rounds: int) -> None:
    with torch.no_grad():
        ours, theirs = (contender.forward() for contender in contenders.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 * float(theirs.std()))
    target = torch.randn_like(ours)
    steps = {
        name: partial(train_step, one, torch.optim.AdamW(one.network.parameters(), 1e-5, fused=True), target)
        for name, one in contenders.items()
    }
    report(title, take_turns({name: partial(seconds, step) for name, step in steps.items()}, rounds))
    peaks = [f"{name} {peak_megabytes(step, target.device):,.0f} MB" for name, step in steps.items()]
    print(f"  a step's peak beyond weights and moments: {', '.join(peaks)}")
    for name, step in steps.items() if target.is_cpu else ():
        summary = watch_kernels()
        step()
        print(f"  {name}, profiled, {summary()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dit", choices=dit.SIZES, default="base")
    parser.add_argument("--encoder", choices=encoder.SIZES, default="base")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # or the check of agreement would measure its rounding
    device = pick_device(options.device)
    for name, build, size in [("DiT", dits, options.dit), ("encoder", vits, options.encoder)]:
        with device:
            contenders = build(size, options.batch_size)
        for contender in contenders.values():
            contender.network.to(device)
        compare(f"{name} {size}, batch {options.batch_size}, on {device}", contenders, options.rounds)


if __name__ == "__main__":
    main()
