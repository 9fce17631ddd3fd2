"""A real vLLM decode's time between tokens, while caches arrive in its process over tcp."""
