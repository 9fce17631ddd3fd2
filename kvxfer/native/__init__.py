"""What takes a transfer to success without the GIL: the messenger, the handshake and the workers.

Native code applies rules whose parameters Python sets, in `transport/tuning.py`. It builds and
loads without CUDA, verbs or ZMQ.
"""
