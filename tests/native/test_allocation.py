"""Host memory that eager steps free is reused without page faults."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.backends("numpy"),
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator"),
]

PROGRAM = """
import resource, anygrad
x = anygrad.ones(2**19)
for _ in range(3):
    start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    results = [x + x for _ in range(50)]
    del results
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start)
"""


def count_page_faults(**environment):
    command = [sys.executable, "-c", PROGRAM]
    return int(subprocess.check_output(command, env=os.environ | environment))


def test_freed_results_stay_mapped_unless_the_environment_sets_a_threshold():
    assert 10 * count_page_faults() < count_page_faults(MALLOC_TRIM_THRESHOLD_="0")
