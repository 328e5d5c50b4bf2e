"""Sends a checkpoint from its files: `from_checkpoint`, and the command `weightcast push`."""
