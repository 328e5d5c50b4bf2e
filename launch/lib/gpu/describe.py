"""Prints what a reader of the logs needs to know of this machine. Fails if torch cannot use it."""

import os
import platform
import shutil
import subprocess

import torch

if __name__ == "__main__":
    print(platform.platform(), f"with {len(os.sched_getaffinity(0))} cores")
    print(f"/dev/shm has {shutil.disk_usage('/dev/shm').free >> 20} MiB free.")
    print(f"Python is {platform.python_version()}, and torch is {torch.__version__}.")
    for name, value in sorted(os.environ.items()):
        if name.startswith(("CUDA", "LD_", "NCCL_", "OMPI_", "PYTORCH_")):
            print(f"{name}={value}")
    subprocess.run(["nvidia-smi"], check=False)
    subprocess.run(["nvidia-smi", "nvlink", "--status"], check=False)
    print(f"{torch.ones(3, device='cuda').sum().item():.0f} ones were summed on the GPU.")
