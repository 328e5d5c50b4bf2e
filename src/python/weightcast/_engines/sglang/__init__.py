"""SGLang servers. Only code that runs inside a worker imports SGLang, when it needs to."""
