"""Time to first token in real vLLM servers: one engine, kvxfer, and NixlConnector."""
