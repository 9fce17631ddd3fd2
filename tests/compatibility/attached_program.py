"""Makes every call of a `Client`, at the two daemons whose sockets are its arguments."""

import sys
import time

import kvxfer


def reason(transfer):
    try:
        transfer.wait(60)
    except kvxfer.TransferError as error:
        return error.reason
    return "ok"


with kvxfer.attach(sys.argv[1], 120) as prefill, kvxfer.attach(sys.argv[2], 120) as decode:
    size, layers = prefill.cache.spec.block_size, prefill.cache.spec.held_layers
    source, target = prefill.allocate(2), decode.allocate(2, timeout=5)
    assert prefill.connect(decode.address)["transport"] == "shm"

    sent = prefill.send("a", decode.address, source, 2 * size, tag=7, upto=size, has_payload=True)
    deadline = time.monotonic() + 60
    while not (offers := decode.offers()):
        assert time.monotonic() < deadline
    assert offers == [("a", 2 * size, 7)]
    received = decode.expect("a", target, 2 * size, tag=7)
    received.renew(60)
    for chunk in 0, 1:
        if chunk:
            sent.extend(source, 2 * size)
        for layer in layers:
            prefill.cache.k[layer][source[chunk]] = 1 + layer + 10 * chunk
            sent.ready(layer)
    sent.set_payload(b"first token")
    assert (reason(sent), reason(received), received.payload) == ("ok", "ok", b"first token")
    assert sent.nbytes == received.nbytes == 2 * prefill.cache.spec.block_bytes
    for layer in layers:
        assert decode.cache.k[layer][target].equal(prefill.cache.k[layer][source])

    # Only the progress table can tell of layers that come after the job has begun.
    received, sent = (
        decode.expect("late", target, 1),
        prefill.send("late", decode.address, source, 1),
    )
    while "moving" not in str(decode.status()):
        assert time.monotonic() < deadline
    for layer in layers:
        sent.ready(layer)
    assert reason(sent) == reason(received) == "ok"

    received, sent = decode.expect("b", target, 1), prefill.send("b", decode.address, source, 1)
    sent.cancel()
    assert reason(sent) == reason(received) == "cancelled"
    decode.reject("c", "no room")
    assert reason(prefill.send("c", decode.address, source, 1)) == "rejected"

    prefill.free(source)
    print([program["blocks"] for end in (prefill, decode) for program in end.status()["programs"]])
