"""The public classes: views of an `Endpoint`, with their argument checks and contracts."""
