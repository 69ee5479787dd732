import pytest


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Ninety small images in three class folders."""
    from researchkit.groupdiff.demo import write_digits

    return write_digits(tmp_path_factory.mktemp("digits"), 90, classes=3)
