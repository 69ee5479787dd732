import ctypes
import gc
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from servers import Hub, serving

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def heap_given_back(request):
    """glibc keeps the gigabytes of a full-size step, and the other worker may need them for its own."""
    yield
    if request.node.get_closest_marker("slow") and sys.platform == "linux":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="session")
def unavailable():
    """Skip for want of outside material; in CI, where all of it should exist, fail instead."""
    return pytest.fail if os.environ.get("CI") == "true" else pytest.skip


@pytest.fixture(scope="session")
def shared(unavailable):
    """The folder of goldens and real samples."""
    folder = Path(os.environ.get("RESEARCHKIT_TEST_DATA", ROOT.parent / "shared")).resolve()
    if not (folder / "golden").is_dir():
        unavailable(f"no test data in {folder}; set RESEARCHKIT_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    """`unpacked("groupdiff/clothing")` is the folder inside that sample archive."""
    root = tmp_path_factory.mktemp("unpacked")

    def unpack(name):
        folder = root / Path(name).name
        if not folder.exists():
            with tarfile.open(shared / "data" / f"{name}.tar.gz") as archive:
                archive.extractall(root, filter="data")
        return folder

    return unpack


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RESEARCHKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def typeset():
    """`typeset(file)` compiles a page that inputs the file, and returns the characters that TeX put on it."""

    def compile_page(file):
        if not shutil.which("pdflatex"):
            pytest.skip("pdflatex is not installed")
        page = r"\documentclass{article}\showoutput\begin{document}\input{%s}\end{document}" % file.name  # noqa: UP031
        (file.parent / "page.tex").write_text(page)
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "page.tex"]
        done = subprocess.run(
            command, cwd=file.parent, capture_output=True, text=True, errors="replace", timeout=120
        )
        assert done.returncode == 0 and (file.parent / "page.pdf").exists(), done.stdout[-2000:]
        return "".join(re.findall(r"^\.+\\\w+/\S+ (.)$", (file.parent / "page.log").read_text("latin-1"), re.M))

    return compile_page


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hugging Face Hub, which this process talks to."""
    from huggingface_hub import constants

    hub = Hub()
    hub.down = False
    with serving(lambda *request: (503, {}, {}) if hub.down else hub(*request)) as address:
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", hub.token)
        monkeypatch.chdir(tmp_path)
        torch.manual_seed(0)
        yield hub


@pytest.fixture(scope="session")
def elsewhere(tmp_path_factory):
    """`elsewhere(*packages)` runs Python in a new environment with just those, or all but researchkit."""

    def environment(*packages):
        folder = tmp_path_factory.mktemp("elsewhere")
        python = folder / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        if packages:
            subprocess.run(
                [sys.executable, "-m", "pip", "--python", python, "install", "-q", *packages], check=True
            )
        else:
            (next(folder.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))

        def run(*arguments, cwd=folder):
            done = subprocess.run([python, "-E", *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-3000:]
            return done.stdout

        run("-c", "from importlib.util import find_spec; assert not find_spec('researchkit')")
        return run

    return environment
