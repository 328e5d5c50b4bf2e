"""From live models to what a Broadcaster takes. Each imports its framework only when called."""
