"""Reading other projects' checkpoints, and adapting weights to another network."""

from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from researchkit.core.errors import UserError
from researchkit.groupdiff.model.adapt import adapt_weights
from researchkit.groupdiff.model.mar import MAR
from researchkit.groupdiff.model.network import GroupDiT
from researchkit.groupdiff.original.weights import read_original

COMMON = dict(input_size=4, patch_size=2, channels=3, width=16, depth=1, heads=2, num_classes=3)
SETTINGS = {
    GroupDiT: COMMON | dict(num_slots=1, learn_variance=True, qk_norm=False, sequence_length=0),
    MAR: COMMON | dict(head_width=8, head_depth=2, class_copies=2),
}
SLOTS, NAMES = "sample_embedder.embedding_table.weight", ["cat", "dog", "emu"]


def build(kind=GroupDiT, **changes):
    network = kind(**SETTINGS[kind] | changes).requires_grad_(False).eval()
    for parameter in network.parameters():
        parameter.normal_(std=0.2)
    return network


def plain_state(**changes):
    return {key: value for key, value in build(**changes).state_dict().items() if key != SLOTS}


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="weights.pt"):
        (save_file if name.endswith(".safetensors") else torch.save)(content, tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("kind", "prefix"), [(GroupDiT, "module._orig_mod.denoiser."), (MAR, "module.")])
@pytest.mark.parametrize("section", ["ema", "model_ema"])
def test_average_by_default_and_raw_on_request(saved, kind, prefix, section, flat):
    ema, raw = build(kind).half().state_dict(), build(kind).state_dict()
    if flat:
        path = saved(prefixed(f"{section}.{prefix}", ema) | prefixed(f"model.{prefix}", raw), "both.safetensors")
    else:
        path = saved({section: prefixed(prefix, ema), "model": prefixed(prefix, raw), "epoch": 3})
    for asked, name, state in [(None, "ema", ema), ("raw", "raw", raw)]:
        imported = read_original(path, asked, heads=2)
        assert (imported.weights, imported.architecture) == (name, SETTINGS[kind])
        assert_close(imported.tensors, {key: value.float() for key, value in state.items()})


@pytest.mark.parametrize(
    ("name", "recorded", "given", "source", "note"),
    [
        ("0050000.pt", "SiT-B/2", None, "sit", None),
        ("SiT.pt", "DiT-B/2", None, "dit", None),
        ("SiT-XL-2-256.pt", None, None, "sit", "--source dit"),
        ("DiT-XL-2-256x256.pt", None, None, "dit", "--source sit"),
        ("visit.pt", None, None, "dit", "--source sit"),
        ("sit_from_dit.pt", None, None, "dit", "--source sit"),
        ("DiT.pt", None, "sit", "sit", None),
        ("last.pt", "DiT-B/2", "sit", "sit", "although"),
    ],
)
def test_dit_or_sit_is_never_guessed_silently(saved, name, recorded, given, source, note):
    content = {"model": plain_state(), "args": Namespace(model=recorded)}
    imported = read_original(saved(content, name), source=given, heads=2)
    assert imported.source == imported.model == source
    assert imported.architecture["learn_variance"] == (source == "dit")
    doubts = [line for line in imported.notes if line.startswith("taken as")]
    assert note in doubts[0] if note else not doubts


def test_a_variance_that_was_never_trained_means_sit(saved):
    state = plain_state()
    state["final_layer.linear.weight"].view(4, 2, 3, -1)[:, 1] = 0
    imported = read_original(saved(state, "DiT.pt"), heads=2)
    assert imported.source == "sit" and not any(note.startswith("taken as") for note in imported.notes)


@pytest.mark.parametrize("args", [{}, {"model": "SiT-XL/2"}])
def test_without_a_variance_the_direction_of_time_is_asked_for(saved, args):
    path = saved({"model": plain_state(learn_variance=False), "args": Namespace(**args)}, "SiT-XL-2.pt")
    with pytest.raises(UserError, match="--source sit or --source repa"):
        read_original(path, heads=2)
    with pytest.raises(UserError, match="try source 'sit'"):
        read_original(path, source="dit", heads=2)
    assert [read_original(path, source=source, heads=2).model for source in ("sit", "repa")] == ["sit", "sit"]


REPA_ARGS = {"model": "SiT-XL/2", "path_type": "linear", "prediction": "v", "encoder_depth": 2}
PROJECTORS = {f"projectors.0.{n}.{kind}": torch.ones(4) for n in (0, 2, 4) for kind in ("weight", "bias")}


@pytest.mark.parametrize("form", ["released", "training", "old", "stripped"])
def test_repa_keeps_its_direction_of_time(saved, form):
    network = build(learn_variance=False, depth=3)
    network.sample_embedder.embedding_table.weight.zero_()
    state = {key: value for key, value in network.state_dict().items() if key != SLOTS}
    content = {
        "released": state | PROJECTORS,
        "training": {"ema": state | PROJECTORS, "opt": {}, "steps": 9, "args": Namespace(**REPA_ARGS)},
        "old": {key.replace("blocks.2.", "decoder_blocks.0."): value for key, value in state.items()} | PROJECTORS,
        "stripped": {"ema": state, "args": Namespace(**REPA_ARGS)},
    }[form]
    imported = read_original(path := saved(content, "last.pt"), heads=2)
    assert (imported.source, imported.model) == ("repa", "sit")
    assert_close(imported.tensors, dict(network.state_dict()), rtol=0, atol=0)
    with pytest.raises(UserError, match="source 'repa'|path_type 'linear'"):
        read_original(path, source="sit", heads=2)


def test_repa_on_a_cosine_path_is_refused(saved):
    args = Namespace(**REPA_ARGS | {"path_type": "cosine"})
    with pytest.raises(UserError, match="path_type 'cosine'"):
        read_original(saved({"ema": plain_state(learn_variance=False) | PROJECTORS, "args": args}), heads=2)


def test_a_groupdiff_that_kept_repas_projectors_is_not_changed(saved):
    state = build(learn_variance=False, num_slots=4).state_dict()
    imported = read_original(saved({"model_ema": prefixed("denoiser.", state | PROJECTORS)}), heads=2)
    assert imported.source == "groupdiff"
    assert_close(imported.tensors, dict(state), rtol=0, atol=0)


def test_heads_come_from_the_caller_then_the_file_then_the_width(saved):
    state = plain_state(width=384)
    assert read_original(saved(state)).architecture["heads"] == 6
    path = saved({"model": state, "args": Namespace(num_heads=4)})
    assert [read_original(path, heads=heads).architecture["heads"] for heads in (None, 8)] == [4, 8]


def test_mar_patch_size_is_recorded_or_noted(saved):
    state = build(MAR, channels=4).state_dict()
    known = read_original(saved({"model": state, "args": Namespace(model="mar_base", patch_size=2)}), heads=2)
    assert known.architecture == SETTINGS[MAR] | {"channels": 4} and not known.notes
    guessed = read_original(saved({"model": state}), heads=2)
    assert guessed.architecture["channels"] == 16 and "--patch-size" in guessed.notes[0]


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ({}, {"heads": None}, "--heads"),
        ({}, {"heads": 3}, "--heads"),
        ({}, {"weights": "ema"}, "--weights raw"),
        ({}, {"source": "mar"}, "try source 'dit' or 'sit'"),
        ({}, {"source": "sitt"}, "did you mean 'sit'"),
        ({"model": "SiT-B/2", "path_type": "GVP"}, {}, "GVP"),
        ({"model": "SiT-B/2", "prediction": "score"}, {}, "score"),
    ],
)
def test_refusals_name_the_file(saved, args, options, message):
    with pytest.raises(UserError, match=f"weights.pt.*{message}"):
        read_original(saved({"model": plain_state(), "args": Namespace(**args)}), **{"heads": 2} | options)


@pytest.mark.parametrize("source", ["sit", "groupdiff", "mar"])
def test_any_missing_or_misshapen_tensor_is_a_user_error(saved, source):
    state = plain_state() if source == "sit" else build(MAR if source == "mar" else GroupDiT).state_dict()
    for key, value in state.items():
        if "_blocks." in key and not key.endswith(("qkv.weight", "in_ln.weight")):
            continue  # MAR has many, and the architecture is not read from them
        rest = {other: tensor for other, tensor in state.items() if other != key}
        for damage in ({}, {key: value[..., :-1]}, {key: torch.tensor(1.0)}):
            with pytest.raises(UserError, match="cannot import .*weights.pt"):
                read_original(saved(rest | damage), source=source, heads=2)


def test_diverged_weights_are_refused(saved):
    state = plain_state()
    state["blocks.0.mlp.fc1.bias"][0] = torch.nan
    with pytest.raises(UserError, match="fc1.bias' holds NaN"):
        read_original(saved(state), heads=2)


def output(network, labels, slot=0):
    x, y = torch.linspace(-1, 1, 48).reshape(1, 3, 4, 4).expand(len(labels), -1, -1, -1), torch.tensor(labels)
    if isinstance(network, GroupDiT):
        return network(x, torch.full_like(y, 300), y, torch.full_like(y, slot))
    visible = torch.tensor([[2]]).expand(len(y), -1)
    return network.decode(network.encode(x.reshape(-1, 4, 12), y, visible), visible)


def adapted(stored, stored_classes, classes, **changes):
    with torch.device("meta"):
        network = type(stored)(**SETTINGS[type(stored)] | changes | {"num_classes": len(classes)})
    state, notes = adapt_weights(stored.state_dict(), network, stored_classes, classes)
    network.load_state_dict(state, assign=True)
    return network.eval(), notes


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize(
    ("stored_classes", "classes", "origins", "lines"),
    [
        (NAMES, NAMES, [0, 1, 2], 0),
        (NAMES, ["emu", "fox", "cat", "gnu"], [2, 3, 0, 3], 1),
        (NAMES, ["dog"], [1], 0),
        (["0", "1", "2"], NAMES, [0, 1, 2], 1),
        (["0", "1", "2"], ["2", "cat"], [2, 3], 1),
    ],
)
def test_classes_keep_their_outputs(kind, stored_classes, classes, origins, lines):
    stored = build(kind)
    network, notes = adapted(stored, stored_classes, classes)
    assert_close(output(network, range(len(classes) + 1)), output(stored, [*origins, 3]))
    assert len(notes) == lines


@pytest.mark.parametrize(("before", "after", "origins"), [(1, 4, [0, 0, 0, 0]), (2, 4, [0, 1]), (4, 2, [0, 1])])
def test_slots_keep_their_outputs(before, after, origins):
    stored = build(num_slots=before)
    network, notes = adapted(stored, NAMES, NAMES, num_slots=after)
    for slot, origin in enumerate(origins):
        assert_close(output(network, [0, 3], slot), output(stored, [0, 3], origin))
    assert len(notes) == 1


@pytest.mark.parametrize(
    ("before", "after"), [({}, {"input_size": 8}), ({"sequence_length": 4}, {"sequence_length": 6})]
)
def test_fixed_positions_are_those_of_the_new_size(before, after):
    network, notes = adapted(build(**before), NAMES, NAMES, **after)
    assert_close(network.pos_embed, build(**after).pos_embed)
    assert len(notes) == 1


def test_learned_positions_are_resized_as_timm_does():
    from timm.layers import resample_abs_pos_embed

    stored = build(MAR)
    network, _ = adapted(stored, NAMES, NAMES, input_size=10)
    for part, leading in {"encoder": 2, "decoder": 2, "diffusion": 0}.items():
        key = f"{part}_pos_embed_learned"
        expected = resample_abs_pos_embed(stored.get_parameter(key), [5, 5], num_prefix_tokens=leading)
        assert_close(network.get_parameter(key), expected)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        *[(kind, {"width": 32}, "width is 16, not 32") for kind in SETTINGS],
        *[(kind, {"depth": 2}, "depth is 1, not 2") for kind in SETTINGS],
        *[(kind, {"patch_size": 1}, "patch size") for kind in SETTINGS],
        *[(kind, {"channels": 1}, "channel") for kind in SETTINGS],
        (GroupDiT, {"learn_variance": False}, "DiT, not SiT"),
        (GroupDiT, {"qk_norm": True}, "off, not on"),
        (MAR, {"class_copies": 4}, "2 class copies, not 4"),
    ],
)
def test_other_differences_are_refused(kind, change, message):
    with pytest.raises(UserError, match=message):
        adapted(build(kind), NAMES, NAMES, **change)


def test_a_mar_cannot_start_a_dit():
    with pytest.raises(UserError, match="MAR, not DiT"):
        adapt_weights(build(MAR).state_dict(), build(), NAMES, NAMES)
