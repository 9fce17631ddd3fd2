"""Which bytes of one pool go where in another. Nothing here has state or does I/O."""
