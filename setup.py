"""Packaging. The values live in settings.ini, which nbdev reads too."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

root = Path(__file__).parent
parser = ConfigParser()
parser.read(root / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=(root / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["researchkit", "researchkit.*"]),
    package_data={"researchkit.show": ["static/*"]},
    install_requires=settings["requirements"].split(),
    extras_require={
        "dev": [name for extra in ("dev", "faiss", "onnx") for name in settings[f"{extra}_requirements"].split()],
        "bench": settings["bench_requirements"].split(),
        "onnx": settings["onnx_requirements"].split(),
        "faiss": settings["faiss_requirements"].split(),
    },
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "researchkit.recipes": settings["recipes"].split(),
        "nbdev": ["researchkit=researchkit._modidx:d"],
    },
)
