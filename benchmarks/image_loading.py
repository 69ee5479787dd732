"""Large JPEG files to training batches: the encoder's loader beside torchvision's ImageFolder and webdataset.

All read the same photos from the page cache in the timed process, crop them at random to 224 pixels, mirror half,
and stack bytes, leaving normalisation to the device. Ours also cuts them into patches. It would keep a set this
small decoded in memory, which is switched off. The peers are set up as their guides advise, with torchvision's v2
transforms, once on Pillow's images and once on tensors. Before the timing, all must give the same crop of one box.

The sizes are those of a phone's camera, of a photo on the web, and of ImageNet.
"""

import argparse
import tempfile
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import webdataset
from footage import jpeg
from resident import growth, report_growth
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2
from turns import report, seconds, take_turns

import researchkit as rk
from researchkit.encoder.model.patches import Tokens, pasted, random_box
from researchkit.engine.feeds import Row
from researchkit.media.shards import write_shard

SIDE, BATCH, PHOTOS = 224, 8, 4
SIZES = {"4000x3000": 8, "1920x1280": 16, "500x375": 64}  # with the images in a round
TRAINING = [v2.RandomResizedCrop(SIDE, (0.7, 1), (0.8, 1.25)), v2.RandomHorizontalFlip()]


def write_photos(folder: Path, size: str, count: int) -> None:
    """The same files in class folders and in a shard. Each class is one photo."""
    photos = [jpeg(*map(int, size.split("x")), seed) for seed in range(PHOTOS)]
    samples = [
        (f"{n % PHOTOS}/{n}", {"jpg": photos[n % PHOTOS], "cls": b"%d" % (n % PHOTOS)}) for n in range(count)
    ]
    for key, members in samples:
        (path := folder / "files" / f"{key}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(members["jpg"])
    write_shard(folder / "shard.tar", samples)
    print(f"\n{count} photos of {size}, {np.mean([len(photo) for photo in photos]) / 1e6:.2f} MB each")


def our_loader(data: Path, cache: Path):
    settings = {"image_size": SIDE, "crop_area": 0.7, "flip": True, "batch_size": BATCH, "val_share": 0}
    loader = rk.learner("encoder", data=data, cache_dir=cache, workers=0, device="cpu", **settings).dls.train
    loader.dataset.images["images"].room = 0
    return loader


def tensor_of(data: bytes) -> torch.Tensor:
    return decode_image(torch.frombuffer(data, dtype=torch.uint8), "RGB")


def folders(folder: Path, steps: list) -> dict[str, DataLoader]:
    sets = {
        "ImageFolder, Pillow": ImageFolder(folder / "files", v2.Compose([*steps, v2.PILToTensor()])),
        "ImageFolder, tensors": ImageFolder(folder / "files", v2.Compose(steps), loader=decode_image),
    }
    return {name: DataLoader(one, BATCH, shuffle=True) for name, one in sets.items()}


def shards(folder: Path, steps: list) -> dict[str, DataLoader]:
    def loader(decoder, steps):
        samples = webdataset.WebDataset(str(folder / "shard.tar"), shardshuffle=False).shuffle(100).decode(decoder)
        return DataLoader(samples.to_tuple("jpg", "cls").map_tuple(v2.Compose(steps)).batched(BATCH), None)

    return {
        "webdataset, Pillow": loader("pil", [*steps, v2.PILToTensor()]),
        "webdataset, tensors": loader(webdataset.handle_extension("jpg", tensor_of), steps),
    }


def difference(ours, peers: Callable[[list], dict[str, DataLoader]], size: str) -> float:
    """The largest mean difference between our training row and a peer's crop of its box, in levels of 255."""
    rng = Row("images", 0).rng("crop")
    left, top, right, bottom = map(round, random_box(tuple(map(int, size.split("x"))), (SIDE, SIDE), 0.7, rng))
    crop = partial(v2.functional.resized_crop, top=top, left=left, height=bottom - top, width=right - left)
    steps = [partial(crop, size=[SIDE, SIDE]), v2.RandomHorizontalFlip(float(rng.random() < 0.5))]
    rows = (ours.dataset.load(Row("images", index)) for index in range(len(ours.dataset)))
    crops = {int(row["labels"][0]): pasted(Tokens(row["patches"], row["positions"]))[0] for row in rows}
    return max(
        np.abs(image.permute(1, 2, 0).numpy().astype(int) - crops[int(label)]).mean()
        for peer in peers(steps).values()
        for image, label in zip(*next(iter(peer)), strict=True)
    )


def compare(size: str, count: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(folder := Path(scratch), size, count)
        for data, peers in [("files", folders), ("shard.tar", shards)]:
            ours = our_loader(folder / data, folder / "cache")
            gap = difference(ours, partial(peers, folder), size)
            assert gap < 2, f"the crops differ by {gap:.1f} levels"
            loaders = {"ours": ours} | peers(folder, TRAINING)
            passes = {name: partial(deque, loader, 0) for name, loader in loaders.items()}
            times = take_turns({name: partial(seconds, work) for name, work in passes.items()}, rounds)
            target = 1.1 if size == "500x375" else 1.5
            report(f"from {data} (target {target} ×); the crops agree to {gap:.2f} levels of 255", times)
            report_growth({name: growth(work) for name, work in passes.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    for size in options.sizes:
        compare(size, SIZES[size], options.rounds)


if __name__ == "__main__":
    main()
