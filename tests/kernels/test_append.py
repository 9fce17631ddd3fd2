import pytest
import torch

from kvxfer import kernels

from .support import Guarded, indptr, ints, random

PAGES = 40


class Batch:
    """Requests with `old` tokens in scattered pages, which each get `new` more."""

    def __init__(self, old, new, page_size, device, index_type=torch.int32):
        self.lengths = [a + b for a, b in zip(old, new, strict=True)]
        counts = [-(-length // page_size) for length in self.lengths]
        pages, starts = torch.randperm(max(PAGES, sum(counts))).tolist(), indptr(counts)
        self.tokens = [(r, old[r] + i) for r, count in enumerate(new) for i in range(count)]
        self.places = [(pages[starts[r] + p // page_size], p % page_size) for r, p in self.tokens]
        last = [(length - 1) % page_size + 1 for length in self.lengths]
        self.append_indptr, self.requests, self.positions, *self.table = (
            ints(values, device, index_type)
            for values in (
                indptr(new),
                [r for r, _ in self.tokens],
                [p for _, p in self.tokens],
                pages[: starts[-1]],
                starts,
                last,
            )
        )


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(
    ("page_size", "heads", "dim", "dtype", "index_type"),
    [(16, 8, 128, torch.float16, torch.int32), (5, 3, 20, torch.float32, torch.int64)],
)
def test_ragged_batches_land_in_their_pages(
    device, layout, stacked, page_size, heads, dim, dtype, index_type
):
    batch = Batch([0, 15, 7, 32, 0], [45, 2, 0, 1, 0], page_size, device, index_type)
    k, v = random((48, 2, heads, dim), dtype, device).unbind(1)
    page = (page_size, heads, dim) if layout == "NHD" else (heads, page_size, dim)
    cache = Guarded((PAGES, 2, *page), dtype, device)
    argument = cache.tensor if stacked else cache.tensor.unbind(1)
    kernels.append_paged_kv_cache(
        k, v, batch.requests, batch.positions, argument, *batch.table, kv_layout=layout
    )
    expected = cache.blank()
    pool = expected.tensor if layout == "NHD" else expected.tensor.transpose(2, 3)
    for i, (page, token) in enumerate(batch.places):
        pool[page, 0, token], pool[page, 1, token] = k[i], v[i]
    assert cache == expected


def test_mla_appends_to_two_slices_of_one_cache(device):
    batch = Batch([3, 0], [14, 20], 8, device)
    ckv, kpe = (random((34, width), torch.bfloat16, device) for width in (512, 64))
    cache = Guarded((PAGES, 8, 576), torch.bfloat16, device)
    kernels.append_paged_mla_kv_cache(
        ckv, kpe, batch.requests, batch.positions, *cache.tensor.split([512, 64], 2), *batch.table
    )
    expected = cache.blank()
    for i, place in enumerate(batch.places):
        expected.tensor[place] = torch.cat([ckv[i], kpe[i]])
    assert cache == expected


def test_only_rows_with_a_real_place_are_written(device):
    rows = [
        (0, 5),  # page 2, token 1
        (-1, 10**9),  # padding
        (0, 8),  # would land in the next request's page
        (0, -1),
        (1, 4),  # its page does not exist
        (1, 8),  # its page is negative
        (2, 0),  # kv_indptr points beyond kv_indices
        (3, 0),  # no such request
    ]
    k = random((len(rows), 1, 16), torch.float16, device)
    cache = Guarded((4, 2, 4, 1, 16), torch.float16, device)
    table = (ints(x, device) for x in ([1, 2, 0, 4, -1], [0, 2, 5, 9], [4, 4, 4]))
    kernels.append_paged_kv_cache(k, k, *ints(rows, device).unbind(1), cache.tensor, *table)
    expected = cache.blank()
    expected.tensor[2, :, 1] = k[0]
    assert cache == expected
    assert kernels.out_of_range_count(device, reset=True) == 6


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([0, 15, 7, 32, 0], [300, 2, 0, 1, 0]),
        (list(range(200)), [i % 3 for i in range(200)]),
        ([4], [0]),
        ([], []),
    ],
)
def test_lengths_and_positions_follow_from_the_indptrs(device, index_type, old, new):
    batch = Batch(old, new, 16, device, index_type)
    lengths = kernels.get_seq_lens(*batch.table[1:], 16)
    assert lengths.tolist() == batch.lengths
    for padding in 0, 3:
        nnz = sum(new) + padding
        for requests, positions in (
            kernels.get_batch_indices_positions(batch.append_indptr, lengths, nnz),
            kernels.get_append_positions(batch.append_indptr, *batch.table[1:], 16, nnz),
        ):
            assert requests.dtype == positions.dtype == lengths.dtype == torch.int32
            found = list(zip(requests.tolist(), positions.tolist(), strict=True))
            assert found == batch.tokens + [(-1, -1)] * padding


def test_an_empty_batch_changes_nothing(device):
    batch = Batch([], [], 4, device)
    k = random((0, 2, 8), torch.float16, device)
    cache = Guarded((3, 2, 4, 2, 8), torch.float16, device)
    kernels.append_paged_kv_cache(k, k, batch.requests, batch.positions, cache.tensor, *batch.table)
    assert cache == cache.blank()
