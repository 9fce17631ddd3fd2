"""The `Endpoint` interface, and the endpoint that runs in this process."""
