"""What sharing prefixes gains in vLLM, and what a look-up costs in a fleet."""
