"""Parts that fit every recipe, or none. Configs name them as `own_parts:...`."""

import random

import numpy as np
import torch
from fastai.callback.core import Callback, CancelFitException

from researchkit.engine.recipe import find_recipe

LOSS_AXES = {"encoder": 2, "motion": 2}  # their losses have a value for each slot or token of a row


def network(description, recipe):
    """The recipe's own network, with a mark that only this function gives it."""
    model = find_recipe(recipe).build_model(description)
    inner = getattr(model, "denoiser", getattr(model, "network", model))
    inner.register_buffer("mark", torch.rand(3))
    return inner


class Narrow(torch.nn.Module):
    """An output of width 1, which would broadcast against the right one."""

    def __init__(self, description, recipe):
        super().__init__()
        self.inner = network(description, recipe)

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)

    def forward(self, *arguments):
        output = self.inner(*arguments)
        return (output if isinstance(output, torch.Tensor) else output[0])[..., :1]


def level(output, *_, value, axes=1):
    """A loss that is always `value`, and yet has a gradient."""
    square = output.square().reshape(*output.shape[:axes], -1).mean(-1)
    return square - square.detach() + value


def quarter(output, *_):
    return torch.full((len(output),), 0.25)


def batch_mean(output, *_):
    return output.float().mean()


def row_means(output, *_):
    return output.float().flatten(1).mean(1)


class Counting:
    """The samples in their order."""

    def __init__(self, samples, batch_size, stride=1):
        self.samples, self.batch_size, self.stride = samples, batch_size, stride
        self.steps_per_epoch = samples // batch_size

    def __call__(self, step):
        return (step * self.batch_size + np.arange(self.batch_size)) * self.stride % self.samples


class Plans(Callback):
    """Keep the samples and the rate of each training step."""

    run_valid = False

    def __init__(self):
        self.seen, self.rates = {}, {}

    def after_step(self):
        batch = self.learn.batch
        self.seen[batch.step] = [int(index) for rows in batch.plan.values() for index in rows.indices]
        self.rates[batch.step] = self.learn.optimizer.param_groups[-1]["lr"]


class Fail(Callback):
    def __init__(self, at):
        self.at = at

    def after_step(self):
        if self.learn.step == self.at:
            raise ConnectionError("the machine is gone")


class Stop(Callback):
    def __init__(self, at):
        self.at = at

    def after_step(self):
        if self.learn.step == self.at:
            raise CancelFitException


def two_levels(output, *_, axes=1):
    return {"mse": level(output, value=1.0, axes=axes), "second": level(output, value=2.0, axes=axes)}


def speckled(sample):
    """Draws from all three global generators, and works in place."""
    strength = 0.5 + 0.2 * random.random() + 0.2 * np.random.rand()
    return sample.copy_(sample * (strength + 0.1 * torch.rand(sample.shape)))
