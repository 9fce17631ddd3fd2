"""From a ragged batch's index pointers to each request's length and each token's place."""

import functools

import torch
from torch import Tensor

from kvxfer.kernels import _checks, _twins
from kvxfer.kernels._launch import in_order, index_types, prepare
from kvxfer.kernels._operator import Operator, Run, nothing, on_cpu

_THREADS = 128


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Return each request's length in tokens, as int32. A request without pages has length 0."""
    _checks.tensor("kv_last_page_len", kv_last_page_len)
    seq_lens = kv_last_page_len.new_empty(kv_last_page_len.shape, dtype=torch.int32)
    _seq_lens((kv_indptr, kv_last_page_len, seq_lens), (page_size,))
    return seq_lens


def get_batch_indices_positions(
    append_indptr: Tensor, seq_lens: Tensor, nnz: int
) -> tuple[Tensor, Tensor]:
    """Return, as int32, the request and the position in it of each of `nnz` new tokens.

    Request r brings the tokens from `append_indptr[r]` to `append_indptr[r + 1]`, and they are the
    last of its `seq_lens[r]`. Tokens of no request get -1 for both, which marks them as padding.
    """
    results = _new_results(append_indptr, nnz)
    _from_lengths((append_indptr, seq_lens, *results))
    return results


def get_append_positions(
    append_indptr: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int, nnz: int
) -> tuple[Tensor, Tensor]:
    """`get_seq_lens` and then `get_batch_indices_positions`, in one launch."""
    results = _new_results(append_indptr, nnz)
    _from_pages((append_indptr, kv_indptr, kv_last_page_len, *results), (page_size,))
    return results


def _new_results(append_indptr: Tensor, nnz: int) -> tuple[Tensor, Tensor]:
    _checks.tensor("append_indptr", append_indptr)
    if nnz < 0:
        raise ValueError(f"nnz must not be negative, but is {nnz}")
    batches = append_indptr.new_empty(nnz, dtype=torch.int32)
    return batches, torch.empty_like(batches)


def _check_pages(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> None:
    _checks.index("kv_last_page_len", kv_last_page_len, _checks.indptr("kv_indptr", kv_indptr))
    if not isinstance(page_size, int) or page_size < 1:
        raise ValueError(f"page_size must be a positive integer, not {page_size!r}")


def _plan_seq_lens(
    kv_indptr: Tensor, kv_last_page_len: Tensor, out: Tensor, page_size: int, *, alignment: int
) -> Run:
    _check_pages(kv_indptr, kv_last_page_len, page_size)
    if out.is_cpu:
        return on_cpu(functools.partial(_twins.seq_lens, page_size=page_size))
    return _launch([out], page_size, kv_indptr=kv_indptr, lengths=kv_last_page_len)


def _plan_from_lengths(
    append_indptr: Tensor, seq_lens: Tensor, batches: Tensor, positions: Tensor, *, alignment: int
) -> Run:
    _checks.index("seq_lens", seq_lens, _checks.indptr("append_indptr", append_indptr))
    if positions.is_cpu:
        return on_cpu(_twins.positions_from_lengths)
    return _launch([batches, positions], 0, append_indptr=append_indptr, lengths=seq_lens)


def _plan_from_pages(
    append_indptr: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    batches: Tensor,
    positions: Tensor,
    page_size: int,
    *,
    alignment: int,
) -> Run:
    _check_pages(kv_indptr, kv_last_page_len, page_size)
    _checks.index("append_indptr", append_indptr, len(kv_indptr))
    if positions.is_cpu:
        return on_cpu(functools.partial(_twins.positions_from_pages, page_size=page_size))
    indexes = {"append_indptr": append_indptr, "kv_indptr": kv_indptr, "lengths": kv_last_page_len}
    return _launch([batches, positions], page_size, **indexes)


def _launch(results: list[Tensor], page_size: int, **indexes: Tensor) -> Run:
    count, requests = len(results[0]), len(indexes["lengths"])
    if count == 0:
        return nothing
    return prepare(
        results[0].device,
        "positions",
        index_types(**indexes) | {"TOKENS": "append_indptr" in indexes, "PAGED": page_size > 0},
        blocks=-(-count // _THREADS),
        threads=_THREADS,
        addresses=in_order(len(indexes) + len(results)),
        constants=[*(index.stride(0) for index in indexes.values()), count, requests, page_size],
    )


_RESULTS = ["batches", "positions"]
_seq_lens = Operator("seq_lens", _plan_seq_lens, data_from="out", writes=["out"])
_from_lengths = Operator("positions", _plan_from_lengths, data_from="batches", writes=_RESULTS)
_from_pages = Operator("append_positions", _plan_from_pages, data_from="batches", writes=_RESULTS)
