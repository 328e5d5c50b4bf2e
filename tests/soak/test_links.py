"""Faults on the simulated cluster, which needs iproute2, and root or user namespaces."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("control", ["mpi-tcp", "store"])
def test_a_link_is_cut_in_mid_transfer_and_comes_back(control, tmp_path):
    script = Path(__file__).with_name("cut_link.py")
    subprocess.run([sys.executable, "-B", script, control, tmp_path], check=True, timeout=300)
