"""What an engine does around the kernels: graphs, torch.compile, streams, threads, huge pools."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvxfer import kernels

from .support import (
    Guarded,
    assert_attention,
    attended,
    ints,
    random,
    rope_table,
    same_bits,
)

NORESERVE = 0x4000  # for mmap


def layer(qkv, k_cache, v_cache, table, positions, slots, starts, blocks, contexts):
    q, k, v = qkv.split([4, 2, 2], dim=1)
    kernels.rope_store(q, k, v, k_cache, v_cache, table, positions, slots)
    return kernels.paged_attention(q, k_cache, v_cache, starts, blocks, contexts)


def layer_arguments(tokens, device):
    caches = [Guarded((4, 8, 2, 64), torch.float16, device).tensor for _ in "kv"]
    positions = torch.arange(tokens, device=device)
    blocks = [[1, 2] + [-1] * 62]  # so wide that attention splits its contexts
    batch = (ints(x, device) for x in ([0, tokens], blocks, [tokens]))
    qkv = torch.randn(tokens, 8, 64).to(device, torch.float16)
    return [qkv, *caches, rope_table(16, 64, device), positions, positions + 8, *batch]


def other_calls(k, stacked, flat, fp8, table, scale, starts, pages, last):
    tokens = k.shape[0]
    lengths = kernels.get_seq_lens(pages, last, 16)
    requests, _ = kernels.get_batch_indices_positions(starts, lengths, tokens)
    _, positions = kernels.get_append_positions(starts, pages, last, 16, tokens)
    q, rest = 2 * k, (pages, pages, last)
    kernels.rope(q, k, table, positions, False)
    kernels.append_paged_kv_cache(k, q, requests, positions, stacked, *rest)
    kernels.append_paged_kv_cache(q, k, requests, positions, stacked[1:].unbind(1), *rest)
    latent = stacked[2:, :, :, 0].unbind(1)
    kernels.append_paged_mla_kv_cache(k[:, 0], q[:, 1], requests, positions, *latent, *rest)
    kernels.store_cache(k, q, flat[0], flat[1], positions)
    kernels.rope_store(q, k, 3 * k, fp8[0], fp8[1], table, positions, positions, True, scale, 0.5)
    kernels.rope_store(q, k, 3 * k, fp8[2], fp8[3], table, positions, positions, True, 2.0, 0.5)
    return q


def other_arguments(tokens, device):
    return [
        random((tokens, 2, 16), torch.float32, device),
        torch.zeros(3, 2, 16, 2, 16, device=device),
        torch.zeros(2, 16, 32, device=device),
        torch.zeros(4, 16, 32, device=device).to(torch.float8_e4m3fn),
        rope_table(16, 16, device),
        torch.full((), 4.0, device=device),
        *(ints(x, device) for x in ([0, tokens], [0, 1], [tokens + 1])),
    ]


def fp8_layer(qkv, k_cache, v_cache, table, positions, slots, starts, blocks, contexts, scale):
    q, k, v = qkv.split([4, 2, 2], dim=1)
    kernels.rope_store(q, k, v, k_cache, v_cache, table, positions, slots, True, scale, 0.5)
    options = {"k_scale": scale, "v_scale": 0.5, "window": len(q) - 2, "return_lse": True}
    out, lse = kernels.paged_attention(q, k_cache, v_cache, starts, blocks, contexts, **options)
    return torch.cat([out.float(), lse[..., None]], dim=2)


def fp8_arguments(tokens, device):
    qkv, *caches, table, positions, slots, starts, blocks, contexts = layer_arguments(
        tokens, device
    )
    caches = [cache.to(torch.float8_e4m3fn) for cache in caches]
    scale = torch.tensor([0.25, 0.5], device=device)
    return [qkv, *caches, table, positions, slots, starts, blocks, contexts, scale]


CALLS = [(layer, layer_arguments), (fp8_layer, fp8_arguments), (other_calls, other_arguments)]


def assert_same_as_eager(function, run, arguments):
    copies = [x.clone() for x in arguments]
    assert same_bits(run(*arguments), function(*copies))
    assert all(same_bits(a.flatten(), b.flatten()) for a, b in zip(arguments, copies, strict=True))


@pytest.mark.parametrize(("function", "make_arguments"), CALLS)
def test_torch_compile_traces_every_call_without_a_break(device, function, make_arguments):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for tokens in 5, 9, 12:  # from the second on, the length is symbolic
        assert_same_as_eager(function, compiled, make_arguments(tokens, device))


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "make_arguments"), CALLS)
def test_every_call_can_be_captured_without_a_warm_up(function, make_arguments):
    arguments, graph = make_arguments(7, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # waiting for the device in here would raise
        out = function(*arguments)
    assert_same_as_eager(function, lambda *_: (graph.replay(), out)[1], arguments)


@pytest.mark.gpu
def test_a_graph_of_16_tokens_writes_only_the_live_rows():
    arguments, graph = layer_arguments(16, "cuda"), torch.cuda.CUDAGraph()
    qkv, k_cache, _, _, _, slots, starts, _, contexts = arguments
    with torch.cuda.graph(graph):
        out = layer(*arguments)
    for live in 16, 5, 0:
        k_cache.fill_(torch.nan)
        slots[live:], starts[1], contexts[0] = -1, live, live
        graph.replay()
        written = ~k_cache.flatten(0, 1).flatten(1).isnan().all(dim=1)
        assert written.nonzero().flatten().tolist() == list(range(8, 8 + live))
        assert_attention(out[:live], attended(*qkv[:live].split([4, 2, 2], dim=1), 64**-0.5))
        assert not out[live:].any()


@pytest.mark.gpu
def test_long_prompts_in_graphs_that_replay_side_by_side_with_new_lengths():
    """Each call has its own schedule and its own caches, though all share one plan."""
    runs = []
    for _ in range(2):
        q, k, v = torch.randn(3, 1024, 16, 128, device="cuda").half()
        starts, contexts = ints([0, 1024], "cuda"), ints([1024], "cuda")
        batch = starts, torch.arange(64, device="cuda")[None], contexts
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = kernels.paged_attention(q, *(x.unflatten(0, (64, 16)) for x in (k, v)), *batch)
        runs.append((graph, torch.cuda.Stream(), out, batch, (q, k, v)))
    for live in 1024, 601, 0:
        for *_, (starts, _, contexts), _ in runs:
            starts[1] = contexts[0] = live
        torch.cuda.synchronize()
        for graph, stream, *_ in runs * 3:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for _, _, out, _, qkv in runs:
            assert_attention(out[:live, -1:], attended(*(x[:live, -1:] for x in qkv), 128**-0.5))
            assert not out[live:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4096])
def test_each_launch_sees_what_the_one_before_wrote(rows):
    """Kernels start early, and a graph leaves no gaps between them."""
    chain = torch.zeros(50, 2, rows, 256, device="cuda")
    chain[0].normal_()
    order, graph = torch.randperm(rows, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(49):
            kernels.store_cache(*chain[i], *chain[i + 1], order)
    graph.replay()
    assert torch.equal(chain[1:, :, order], chain[:-1])


@pytest.mark.gpu
@pytest.mark.parametrize("changed", range(5))
def test_indices_that_the_kernel_just_before_writes_are_seen(changed):
    """Append and RoPE read their indices early, as a guess, and must notice a wrong one."""
    before = [[0, 0, 0, 0], [1, 1, 1, 1], [2, 3, 1, 0], [0, 2, 4, 4]]
    after = [list(row) for row in before]
    row, column, value = [(0, 0, 1), (1, 0, 6), (2, 0, 1), (3, 0, 1), (3, 1, 0)][changed]
    after[row][column] = value
    before, after, tables = (ints(x, "cuda") for x in (before, after, before))
    requests, positions, pages, starts = tables[0, :1], tables[1, :1], tables[2], tables[3, :3]
    slots, last, table = ints([0, 1, 2, 3], "cuda"), ints([4, 4], "cuda"), rope_table(8, 64, "cuda")

    def rewrite():
        kernels.store_cache(after, after, tables, spare, slots)

    def calls(rewrite, q, k, cache):
        tables.copy_(before)
        rewrite()
        kernels.append_paged_kv_cache(k, k, requests, positions, cache, pages, starts, last)
        tables.copy_(before)
        rewrite()
        kernels.rope(q, k, table, positions)

    spare, graph = torch.empty_like(tables), torch.cuda.CUDAGraph()
    actual = [*random((2, 1, 1, 64), torch.float32, "cuda"), torch.zeros(4, 2, 4, 1, 64).cuda()]
    expected = [x.clone() for x in actual]
    with torch.cuda.graph(graph):
        calls(rewrite, *actual)
    for _ in range(20):
        graph.replay()
        calls(lambda: tables.copy_(after), *expected)
    assert all(map(torch.equal, actual, expected))
    assert kernels.out_of_range_count("cuda", reset=True) == (40 if changed == 4 else 0)


@pytest.mark.gpu
def test_work_is_queued_on_the_current_stream():
    k, cache = torch.zeros(1, 64, device="cuda"), torch.zeros(2, 1, 64, device="cuda")
    slot = ints([0], "cuda")
    kernels.store_cache(k, k, *cache, slot)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        k.fill_(90)
        kernels.store_cache(k, k, *cache, slot)
        assert (cache == 90).all()


@pytest.mark.gpu
def test_an_empty_batch_launches_nothing(monkeypatch):
    monkeypatch.setattr(kernels._launch, "Launch", lambda *_: pytest.fail("a launch was prepared"))
    assert layer(*layer_arguments(0, "cuda")).shape == (0, 4, 64)


def test_threads_do_not_mix_their_arguments(device):
    rows, slots = random((4, 200, 1, 64), torch.float16, device), torch.arange(200, device=device)
    caches = torch.zeros(4, 2, 200, 64, dtype=torch.float16, device=device)

    def fill(thread):
        for i, k in enumerate(rows[thread]):
            kernels.store_cache(k, k, *caches[thread], slots[i : i + 1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    assert same_bits(caches[:, 1], rows[:, :, 0])


def test_inference_mode_and_tensors_that_need_gradients(device):
    arguments = layer_arguments(5, device)
    with torch.inference_mode():
        expected = layer(*(x.clone() for x in arguments))
    arguments[0].requires_grad_()
    assert same_bits(layer(*arguments), expected)


@pytest.mark.usefixtures("attention_kernel")
@pytest.mark.parametrize("page", [131_071, 131_072, 262_145])
def test_offsets_beyond_32_bits(device, page):
    """A page has 16,384 elements, so 131,072 starts at element 2^31. Untouched memory is free."""
    size = 262_146 * 16_384 * 2
    if device == "cpu":
        memory = torch.frombuffer(
            mmap.mmap(-1, size, mmap.MAP_PRIVATE | NORESERVE), dtype=torch.uint8
        )
    else:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    pool = memory.view(torch.float16).view(-1, 16, 8, 128)
    k_cache, v_cache = pool.chunk(2, dim=2)
    pool[:2] = 0
    q, k, v = torch.randn(3, 16, 4, 128).to(device, torch.float16)
    positions = torch.arange(16, dtype=torch.int32, device=device)
    slots, table = 16 * page + positions, rope_table(16, 128, device)
    pages, one_page, starts, length = (ints(x, device) for x in ([page], [0, 1], [0, 16], [16]))
    for write in (
        lambda: kernels.store_cache(k, v, k_cache, v_cache, slots),
        lambda: kernels.rope_store(q, k, v, k_cache, v_cache, table, positions, slots),
        lambda: kernels.append_paged_kv_cache(
            k, v, 0 * positions, positions, (k_cache, v_cache), pages, one_page, length
        ),
    ):
        pool[page] = torch.nan
        write()
        assert same_bits(pool[page], torch.cat([k, v], dim=1))
    for queries in q, q.mT.contiguous().mT:  # tensor cores, then the scalar kernel
        out = kernels.paged_attention(queries, k_cache, v_cache, starts, pages[None], length)
        assert_attention(out, attended(q, k, v, 128**-0.5))
    assert not pool[:2].any()
