"""The load generator, and the checker of what it sends."""
