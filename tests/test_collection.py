import os
import subprocess
import sys

import pytest

from tests.project import CHECKOUT

COLLECT = """
import sys, time
time.time = lambda: float(sys.argv[1])
import pytest
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider"]))
"""


def collected(hash_seed, clock):
    listing = subprocess.run(
        [sys.executable, "-c", COLLECT, str(clock)],
        cwd=CHECKOUT,
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
    )
    assert listing.returncode == 0, listing.stdout + listing.stderr
    return [line for line in listing.stdout.splitlines() if line.startswith("tests/") and "::" in line]


@pytest.mark.slow
def test_every_process_collects_the_same_tests():
    """Workers refuse to start if their lists differ, which a clock or a set in an id does only at times."""
    first = collected(hash_seed=1, clock=0x61616161)  # printable bytes, which no escape hides in a cut id
    assert len(first) > 1000
    assert collected(hash_seed=2, clock=0x72727272) == first
