import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP")
@pytest.mark.parametrize(("own", "spins"), [({}, "3000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "30000000000")], ids=str)
def test_torchs_openmp_spins_briefly_unless_the_user_says_otherwise(own, spins):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GOMP_", "OMP_"))}
    environment |= own | {"OMP_DISPLAY_ENV": "VERBOSE"}
    done = subprocess.run([sys.executable, "-c", "import ptq, torch"], env=environment, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
