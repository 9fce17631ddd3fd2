"""A plug-in by which tests stall, blank and inspect a scheduler. `servers.Engine` drives it.

Orders come by /set_internal_state, which every rank handles at the same step of its loop.
"""

import ctypes
import functools
import json
import os
import time
from pathlib import Path

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
ATTENTION = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
LATENT = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"
orders = {}


def register():
    if "RIG_FOLDER" not in os.environ:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from tests.sglang_rig import cpu_context, cpu_kernels, cpu_mamba2

    for kernels in (cpu_kernels, cpu_context, cpu_mamba2):
        kernels.install()
    for target, hook in {
        f"{ATTENTION}._run_sdpa_forward_extend": cpu_kernels.attend_in_window,
        f"{ATTENTION}._run_sdpa_forward_decode": cpu_kernels.attend_in_window,
        f"{ATTENTION}.forward_extend": cpu_context.attend,
        f"{ATTENTION}.forward_decode": cpu_context.attend,
        f"{LATENT}.run_mla_indexer": cpu_kernels.index,
        f"{SCHEDULER}.set_internal_state": obey,
        f"{SCHEDULER}.get_new_batch_prefill": stall_chunk,
        f"{SCHEDULER}.on_idle": rest,
        "sglang.srt.layers.radix_attention.RadixAttention.forward": stall_layer,
        "sglang.srt.disaggregation.decode.DecodeTransferQueue._commit_transfer_to_req": blank,
        # With no warm-up it calls the server before that listens, and logs a traceback.
        "sglang.srt.entrypoints.http_server._freeze_gc_after_server_warmup": lambda *_: None,
    }.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def file(name):
    return Path(os.environ["RIG_FOLDER"], name)


def obey(original, scheduler, request):
    from sglang.srt.managers.io_struct import SetInternalStateReqOutput

    if "rig" not in request.server_args:
        return original(scheduler, request)
    orders.update(request.server_args)
    if request.server_args.get("unfenced"):
        unfence(scheduler)
    if number := orders.pop("report", None):
        counts = received(scheduler) if orders["of_bytes"] else held(scheduler)
        (draft := file(f"draft-{os.getpid()}")).write_text(json.dumps(counts))
        draft.rename(file(f"report-{number}-{os.getpid()}"))
    return SetInternalStateReqOutput(updated=True)


def unfence(scheduler):
    """Fail the first rank's transfers, and make the others as slow to fence as a NIC may be."""
    from kvxfer.integrations.sglang import ranks

    def is_safe(receiver, truly):
        file("stalled").touch()
        return truly(receiver) and not orders["unfenced"]

    rank = scheduler.disagg_decode_prealloc_queue.kv_manager.rank
    for receiver in rank.rooms.values():
        kind = type(receiver)
        if ranks.index() == 0:
            receiver.abort()
        else:
            kind._is_safe = property(functools.partial(is_safe, truly=kind._is_safe.fget))


def held(scheduler):
    """What is neither free nor the prefix cache's to evict."""
    pools, rows = scheduler.pool_stats_observer.get_pool_stats(), scheduler.req_to_token_pool
    aux = getattr(scheduler, "req_to_metadata_buffer_idx_allocator", None)
    return {
        "requests": sum(map(len, scheduler.request_lists().values())),
        "pages": pools.full_num_used // scheduler.page_size,
        "window_tokens": sum(
            x.capacity - x.available_size - x.evictable_size for x in pools.windows
        ),
        "mamba_slots": pools.mamba_num_used or 0,
        "request_rows": rows.size + getattr(rows, "pre_alloc_size", 0) - rows.available_size(),
        "aux_rows": aux.size - aux.available_size() if aux else 0,
    }


def received(scheduler):
    registry = scheduler.disagg_decode_prealloc_queue.kv_manager.rank._reporter.registry
    samples = (sample for family in registry.collect() for sample in family.samples)
    return {"bytes": sum(each.value for each in samples if each.name == "kvxfer_bytes_total")}


def stall_chunk(original, scheduler, running_batch):
    from sglang.srt.managers.scheduler import NextBatchPlan

    if orders.get("stall") and scheduler.chunked_req is not None:
        file("stalled").touch()
        return NextBatchPlan(batch_to_run=None, running_batch=running_batch)
    return original(scheduler, running_batch)


def stall_layer(original, layer, *args, **kwargs):
    """A file ends this stall, since the scheduler takes no order during it."""
    order, deadline = file(f"stall-layer-{layer.layer_id}"), time.monotonic() + 300
    while order.exists() and time.monotonic() < deadline:
        file("stalled").touch()
        time.sleep(0.01)
    return original(layer, *args, **kwargs)


def rest(original, scheduler):
    """Despite --sleep-on-idle, a scheduler spins while a request waits for its peer."""
    original(scheduler)
    time.sleep(0.003)


def blank(original, queue, request):
    args = queue.scheduler.disagg_decode_prealloc_queue.kv_manager.kv_args
    if orders.get("blank_pages"):
        zero(args.kv_data_ptrs, args.kv_data_lens)
    if orders.get("blank_states"):
        for addresses, sizes in zip(args.state_data_ptrs, args.state_data_lens, strict=True):
            zero(addresses, sizes)
    return original(queue, request)


def zero(addresses, sizes):
    for address, size in zip(addresses, sizes, strict=True):
        ctypes.memset(address, 0, size)
