import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "engines"))  # for the stand-in of vLLM
