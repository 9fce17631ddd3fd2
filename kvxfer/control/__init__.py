"""Links between ends: msgpack messages over ZMQ, on one thread."""
