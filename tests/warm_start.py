"""What the server in jobs.py does once, so that the processes forked from it need not."""

import gc

import pytest  # noqa: F401
import support  # noqa: F401
import torch._dynamo  # noqa: F401 (the first optimiser imports it)

import researchkit.cli.verbs
import researchkit.engine.runs.folder
import researchkit.engine.train.learner

researchkit.engine.runs.folder._libraries()
gc.freeze()
