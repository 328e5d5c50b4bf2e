"""SGLang servers. Nothing here imports SGLang."""
