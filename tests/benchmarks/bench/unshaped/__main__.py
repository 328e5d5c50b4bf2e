"""Usage: launch/cluster --hosts 2 --unshaped python -m bench.unshaped MODEL STEPS MOVER...

In each step, every mover takes a turn to bring the model's weights from the first host to the
second, which then compares every byte. The first prints the seconds of each turn, a line a step.
"""

import sys

from bench.unshaped import turns

turns.main(turns.MOVERS, *sys.argv[1:])
