"""PEFT models: their weights with the adapters merged, or an adapter alone."""
