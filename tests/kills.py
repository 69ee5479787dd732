"""Callbacks that SIGKILL their own process at a chosen kind of moment, which chance makes exact."""

import os
import signal
import sys
import threading
import time
from collections import Counter

from fastai.callback.core import Callback

KINDS = ("step", "save", "prune", "step", "start", "save", "step", "prune", "save", "finish")
_CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_file_operation(number, trigger):
    """Die just before that file operation of a thread, counted from its first for which `trigger` holds."""
    seen = Counter()

    def count(event, arguments):
        thread = threading.get_ident()
        if event in _CHANGES and (seen[thread] or trigger(event, str(arguments[0]))):
            seen[thread] += 1
            if seen[thread] == number:
                die()

    sys.addaudithook(count)


class Killer(Callback):
    """From `step` on, die in a step, a save or a pruning; or die while a run starts or writes its model."""

    def __init__(self, kind, step, chance):
        self.kind, self.at, self.chance, self.began = kind, step, chance, None

    def after_create(self):
        if self.kind == "start":  # config.yaml, env.json and metrics.jsonl are being rewritten
            die_at_file_operation(2 + int(15 * self.chance), lambda _, path: path.endswith(".lock"))

    def after_fit(self):
        if self.kind == "finish":
            die_at_file_operation(2 + int(6 * self.chance), lambda e, path: e == "os.mkdir" and ".partial" in path)

    def before_batch(self):
        self.began = time.monotonic()

    def after_step(self):
        if self.at is None or self.learn.step < self.at:
            return
        self.at = None
        if self.kind == "step":  # somewhere in what follows: logging, validating, saving, loading or computing
            threading.Timer(2 * self.chance * (time.monotonic() - self.began), die).start()
        elif self.kind == "save":
            self.learn.checkpointing.wait()  # or the count could begin near the end of the save under way
            die_at_file_operation(2 + int(12 * self.chance), lambda _, path: "checkpoints/.partial" in path)
        elif self.kind == "prune":
            die_at_file_operation(2 + int(4 * self.chance), lambda e, path: e == "os.rename" and "/step_" in path)
