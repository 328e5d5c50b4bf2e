"""These tests share the helpers of the adapters' tests."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "adapters"))
os.environ.update(DS_ACCELERATOR="cpu", TQDM_DISABLE="1")
