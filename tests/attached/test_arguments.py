"""What an embedded endpoint accepts reaches a daemon too."""

import numpy as np
import torch

import kvxfer
from kvxfer.api.view import endpoint_of
from tests.attached.services import announce, failure, new_id, start_expect, start_send
from tests.harness.jobs import started_jobs


def test_scalars_and_a_full_hits_payload_pass_through_the_daemons(each_pair):
    prefill, decode = each_pair.attach_both()
    id, to, seconds = np.str_(new_id()), np.str_(decode.address), np.float32(60)
    prefill.connect(to, seconds)
    prefill.free(torch.tensor(prefill.allocate(np.int64(2), torch.tensor(0.5))))
    options = {"timeout": seconds, "tag": torch.tensor(5)}
    received, _ = start_expect(decode, id, np.int32(20), skip_tokens=torch.tensor(20), **options)
    sent, _ = start_send(prefill, id, to, np.int32(20), has_payload=np.True_, **options)
    sent.renew(torch.tensor(60.0))
    sent.set_payload(np.bytes_(b"first token"))
    sent.wait(seconds), received.wait(seconds)
    assert (received.payload, received.nbytes) == (b"first token", 0)

    received, _ = start_expect(decode, id := new_id(), 20, skip_tokens=20, tag=np.int64(1))
    sent, _ = start_send(prefill, id, to, 20, tag=np.int64(2))
    assert failure(sent).reason == failure(received).reason == "mismatch"


def test_a_programs_priority_reaches_the_workers_of_its_daemons_peer(each_pair):
    prefill, decode = each_pair.attach_both()
    cache, first, second = kvxfer.KVCache.allocate(decode.cache.spec, 2), new_id(), new_id()
    # With checksums, the sender has a job on every transport.
    with kvxfer.Receiver(cache) as receiver, kvxfer.Sender(cache, checksum=True) as sender:
        receiving, sending = (started_jobs(endpoint_of(each)) for each in (receiver, sender))
        announce(start_send(prefill, first, receiver.address, 8, priority=-(2**63))[0])
        receiver.expect(first, [0], 8).wait(30)
        announce(sender.send(second, decode.address, [0], 8, priority=1))
        start_expect(decode, second, 8, priority=2**63 - 1)[0].wait(30)
    assert [job.priority for job in receiving + sending] == [-(2**63), 2**63 - 1]
