import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("detlab", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("detlab")

# The peers stay offline, and keep their settings out of the home folder.
peer_settings = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=peer_settings.name)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DETLAB_TEST_DATA")
    if not folder:
        pytest.skip("DETLAB_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()
