import os
import subprocess
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Lightning asks torch_xla for the TPU's version, which would ask a metadata server.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")
os.environ["USE_TORCH_XLA"] = "0"  # or Trainer takes an installed torch_xla in place of the CPU


@pytest.fixture(autouse=True)
def private_count_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WDS_TFREC_CACHE", str(tmp_path_factory.mktemp("counts")))


@pytest.fixture(autouse=True)
def no_duplicate_requests(monkeypatch):
    """On a busy machine any request may straggle, and many tests count requests and bytes."""
    monkeypatch.setattr("wds_tfrec.storage.stragglers.MAX_SAVED_DUPLICATES", 0)


@pytest.fixture
def no_other_warnings():
    """Makes each an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture(scope="session")
def data():
    return ROOT / "tests" / "data"


@pytest.fixture(scope="session")
def public():
    """Shards that other projects wrote. They are read in place and never copied here."""
    folder = ROOT.parent / "shared" / "samples" / "public"
    if not folder.is_dir():
        pytest.skip("the public samples are absent")
    return folder


@pytest.fixture(scope="session")
def tensorflow():
    """Runs Python source where TensorFlow and TFDS are installed, and returns what it prints."""
    python = os.environ.get("WDS_TFREC_TENSORFLOW_PYTHON")
    if not python:
        skip_outside_ci("scripts/test installs TensorFlow and sets WDS_TFREC_TENSORFLOW_PYTHON")

    def run(source, *arguments):
        command = [python, "-c", source, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
