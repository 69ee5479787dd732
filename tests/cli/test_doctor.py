"""`researchkit doctor` on a sound machine, and with one thing broken at a time."""

import json
import re
import subprocess
import sys
import time
from importlib import metadata

import psutil
import pytest
import torch
from support import cli

from researchkit.cli import doctor


@pytest.mark.slow
def test_a_sound_machine_has_no_problems():
    report = cli("doctor", "--json").json()
    assert report["problems"] == [] and report["communication"]["gloo"] is True
    assert torch.__version__.startswith(report["versions"]["torch"]) and "cpu" in report["devices"]
    assert report["codecs"]["h264 writing"] is True


@pytest.mark.parametrize(
    ("rank", "timeout", "said"),
    [
        ("import time; time.sleep(600)", 0.2, "no answer within 0.2 seconds"),
        (
            "import sys, time; time.sleep(600 * (sys.argv[3] == '0')); raise OSError('no route')",
            500,
            "OSError: no route",
        ),
    ],
    ids=["both hang", "one dies"],
)
def test_processes_that_cannot_talk_are_reported_and_ended(rank, timeout, said, monkeypatch):
    monkeypatch.setattr(doctor, "_RANK", rank)
    before, started = set(psutil.Process().children()), time.monotonic()
    done = cli("doctor", "--timeout", timeout)
    assert done.status == 1 and f"problem: two processes cannot communicate over gloo: {said}" in done.out
    assert time.monotonic() - started < 120 and set(psutil.Process().children()) <= before


def test_a_missing_or_broken_library_does_not_stop_the_other_checks(monkeypatch):
    monkeypatch.setattr(doctor, "_RANK", "")
    monkeypatch.setattr(metadata, "requires", lambda name: ["absent-library>=2", "numpy", 'other; extra == "dev"'])
    monkeypatch.setitem(sys.modules, "av", None)
    done = cli("doctor", "--json")
    missing, broken = (report := json.loads(done.out))["problems"]
    assert done.status == 1 and missing.endswith("pip install absent-library") and broken.startswith("codecs")
    assert "cpu" in report["devices"]


def test_help_and_the_doctor_load_without_torch():
    code = "import sys, researchkit.cli.doctor, researchkit.cli.main as it; it.main(['--help'])"
    code += "; sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "doctor" in done.stdout and "translate" in done.stdout


def test_the_short_help_needs_no_torch_and_names_real_flags():
    code = "import sys, researchkit.cli.main as it; it.main(['grasp', 'train', '--help'])"
    code += "; assert 'torch' not in sys.modules"
    short = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    flags = set(re.findall(r"--[a-z-]+", short)) - {"--help-all"}
    assert len(flags) > 10 and flags < set(re.findall(r"--[a-z-]+", cli("grasp", "train", "--help-all").out))
