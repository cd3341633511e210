"""What must not count as a cancel."""

import os
import subprocess
import sys

import pytest

FLOW = """
import os, sys
from prefect.logging import get_logger
from reprise.flows.runtime.cancellation import outlast_the_console
logger = get_logger("engine")
if sys.argv[1] == "True":
    outlast_the_console()
logger.warning("a line that nobody reads")
os._exit(7)
"""


@pytest.mark.parametrize("outlasts", [True, False])
def test_a_flow_goes_on_when_nothing_reads_its_output_any_more(tmp_path, outlasts):
    reading, writing = os.pipe()
    os.close(reading)
    variables = os.environ | {"PREFECT_HOME": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", FLOW, str(outlasts)], stdout=writing, stderr=writing, env=variables)
    os.close(writing)
    assert (ended.returncode == 7) == outlasts
