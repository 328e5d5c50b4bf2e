"""The parts of launch/benchmark."""
