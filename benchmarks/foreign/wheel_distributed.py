"""torch's distributed_test.py, from the installed wheel, on 2 ranks of gloo."""

import os
import tempfile

# The suite reads these as it is imported. It makes a TEMP_DIR of its own for each test.
os.environ.setdefault("BACKEND", "gloo")
os.environ.setdefault("WORLD_SIZE", "2")
os.environ.setdefault("TEMP_DIR", tempfile.gettempdir())

from torch.testing._internal.distributed import distributed_test as suite


class TestGloo(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
