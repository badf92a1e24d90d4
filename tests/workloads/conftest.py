import os
from pathlib import Path

import pytest


@pytest.fixture
def conformance():
    if not os.environ.get("CONVTUNE_CONFORMANCE_DIR"):
        pytest.skip("CONVTUNE_CONFORMANCE_DIR is not set")
    return Path(os.environ["CONVTUNE_CONFORMANCE_DIR"])
