"""Inference servers, which the trainer drives through each update."""
