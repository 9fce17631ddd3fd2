"""The `Endpoint` interface, and the endpoint that runs in this process.

`local` wires one up, and `driver` carries out what the protocol's machine decides.
"""
