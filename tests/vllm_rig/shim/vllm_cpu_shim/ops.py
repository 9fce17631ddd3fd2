"""Plain-torch stand-ins for the torch.ops._C CPU kernels the official wheel lacks.

The ops, their arguments and the cache layout are defined by vLLM (Apache-2.0).
Dense causal decoder models only. K and V are stored as vLLM's AVX2 kernel stores them.
"""

import torch
import torch.nn.functional as F


def _views(kc, vc):
    """Logical [block, head, token, dim] views of K, which is kept transposed, and V."""
    b, h, n, d = kc.shape
    return kc.as_strided((b, h, n, d), (kc.stride(0), kc.stride(1), 1, n)), vc


def attend(q, k, v, scale, window):
    """`q` is [tokens, heads, dim], for the last tokens of `k` and `v`: [heads, tokens, dim]."""
    before = k.shape[1] - len(q)
    mask = torch.ones(len(q), k.shape[1], dtype=torch.bool).tril(before)
    if window != -1:
        mask = mask.triu(before - window + 1)
    q, k, v = q.transpose(0, 1)[None], k[None].contiguous(), v[None].contiguous()
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def init_cpu_memory_env(nodes):
    pass


def get_scheduler_metadata(*args):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, kc, vc, slots, *rest):
    k, v = _views(kc, vc)
    keep = (slots >= 0).nonzero().flatten()
    blk, off = slots[keep] // kc.shape[2], slots[keep] % kc.shape[2]
    k[blk, :, off], v[blk, :, off] = key[keep], value[keep]


def cpu_attention_with_kv_cache(
    q, kc, vc, out, starts, lens, scale, causal, alibi, window, table, softcap, meta, sinks, *rest
):
    assert causal and alibi is None and sinks is None and not softcap
    k, v = _views(kc, vc)
    starts = starts.tolist()
    for i, n in enumerate(lens.tolist()):
        a, b = starts[i], starts[i + 1]
        if a == b:
            continue
        ids = table[i, : -(-n // kc.shape[2])].long()
        kk, vv = (t[ids].transpose(0, 1).flatten(1, 2)[:, :n] for t in (k, v))
        out[a:b] = attend(q[a:b], kk, vv, scale, window)


def _rows(idx, starts):
    s = starts.tolist()
    return [(i, r, s[i], s[i + 1]) for i, r in enumerate(idx.tolist())]


def gather_block_table_cpu(table, out, idx, num_blocks, padded):
    out[: len(idx)] = table[idx]
    out[len(idx) : padded] = 0


def compute_slot_mapping_cpu(table, slots, idx, starts, pos, bs, enabled, pad):
    from . import context  # vLLM is still loading when this module is

    slots.fill_(pad)
    for _, r, a, b in _rows(idx, starts):
        if enabled and r >= 0:
            slots[a:b] = context.slots(table[r], pos[a:b], bs)


def prepare_prefill_inputs_cpu(ids, nxt, idx, starts, tokens, plen, done):
    for _, r, a, b in _rows(idx, starts):
        c, p = int(done[r]), int(plen[r])
        if c < p:
            ids[a:b] = tokens[r, c : c + b - a]
            for j in range(len(nxt)):
                at = c + b - a + j
                nxt[j, r] = tokens[r, at] if at < p else 0


def prepare_pos_seq_lens_cpu(idx, starts, done, pos, lens):
    lens[len(idx) :] = 0
    for i, r, a, b in _rows(idx, starts):
        c = int(done[r])
        lens[i], pos[a:b] = c + b - a, torch.arange(c, c + b - a)


def combine_sampled_and_draft_tokens_cpu(ids, idx, last, starts, lens, plen, draft, cu, n, new):
    assert n == len(idx), "no speculative decoding"
    for i, r, _, b in _rows(idx, starts):
        if lens[i] > plen[r]:
            ids[b - 1] = int(last[r])
    return starts[1 : n + 1].long() - 1


def post_update_cpu(idx, done, last, counts, sampled, n_sampled, n_rejected, starts, tokens, total):
    for i, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        for t in sampled[i, : int(n_sampled[i])].tolist():
            tokens[r, int(total[r])] = last[r] = t
            total[r] += 1
            if counts is not None:
                counts[r, t] += 1
        done[r] += (0 if starts is None else starts[i + 1] - starts[i]) - n_rejected[i]


def gumbel_sample_cpu(logits, idx, temp, seeds, pos, apply_temp, drafting, fp64):
    out = logits.argmax(-1)
    for i, r in enumerate(idx.tolist()):
        if r >= 0 and temp[r] != 0:
            g = torch.Generator().manual_seed(hash((int(seeds[r]), int(pos[i]))) % 2**63)
            row = logits[i].float() / (temp[r] if apply_temp else 1)
            out[i] = torch.multinomial(row.softmax(-1), 1, generator=g)[0]
    return out


def apply_logit_bias_cpu(logits, idx, pos, n_allowed, _, n_bias, __, ___, min_lens, n_stop, *rest):
    stop_ids = rest[1]
    for i, r in enumerate(idx.tolist()):
        assert not n_allowed[r] and not n_bias[r], "only min_tokens"
        if pos[i] + 1 < min_lens[r]:
            logits[i, stop_ids[r, : n_stop[r]].long()] = -torch.inf


def get_prompt_logprobs_token_ids_cpu(count, starts, idx, done, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for _, r, a, b in _rows(idx, starts):
        out[a:b] = tokens[r, int(done[r]) + 1 :][: b - a]
    return out


def install():
    for name, fn in globals().items():
        if name.endswith("_cpu") or name.startswith(("cpu_att", "init_cpu", "get_sched")):
            setattr(torch.ops._C, name, fn)
