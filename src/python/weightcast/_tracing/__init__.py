"""Learns how code maps one set of tensors to another, by running it on tensors without data."""
