"""Adapters that make a Trainer or a Rollout from a live model. Frameworks are imported lazily."""
