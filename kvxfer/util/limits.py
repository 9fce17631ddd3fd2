"""Bounds on what a peer or a caller can ask for. Past one, the refusal is immediate."""

MAX_TOKENS = 1 << 24
MAX_PEERS = 1000
MAX_TRANSFERS = 1 << 15  # in flight at one endpoint, unexpected offers included
MAX_PREFIXES = 1 << 20  # that one engine offers
MAX_ID_CHARS = 256
MAX_TAG_BYTES = 1024
MIN_PRIORITY, MAX_PRIORITY = -(2**63), 2**63 - 1
MAX_PAYLOAD_BYTES = 64 << 10
MAX_MESSAGE_BYTES = 128 << 20  # the block table of MAX_TOKENS in blocks of one, twice
MAX_TABLE_ENTRIES = 32_000_000  # of all groups: at 4 bytes each, they leave room in one message
MAX_QUEUED_MESSAGES = 1 << 17  # to one peer
MAX_BLOCK_BYTES = 1 << 30  # of one layer
KEPT_PAYLOAD_BYTES = 64 << 20  # of ended transfers that only `finished` could still return
REMEMBERED = 1 << 16  # ended transfers: their ids, and those not yet fetched by `finished`
