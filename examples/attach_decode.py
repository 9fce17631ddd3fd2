"""Continues, with transformers, the prompts whose caches a decode daemon receives."""

import argparse
import json
import time

import torch
import transformers

import kvxfer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--socket", required=True)
parser.add_argument("--prompts", type=int, default=1, help="how many to wait for")
parser.add_argument("--max-new-tokens", type=int, default=32)
args = parser.parse_args()

client = kvxfer.attach(args.socket, timeout=60)
pool, size = client.cache, client.cache.spec.block_size
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=pool.k[0].dtype)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

requests = []
while len(requests) < args.prompts:
    if not client.healthy:
        raise SystemExit("the daemon has gone")
    for offer in client.offers():
        table = client.allocate(-(-offer.num_tokens // size), timeout=60)
        transfer = client.expect(offer.id, table, offer.num_tokens, timeout=300)
        requests.append((transfer, table, offer.num_tokens))
    time.sleep(0.01)

# One batch, padded on the left. Of a prompt, `generate` needs only the cache and the next token.
longest = max(length for _, _, length in requests)
ids = torch.zeros(len(requests), longest + 1, dtype=torch.long, device=pool.device)
mask, slots = torch.zeros_like(ids), torch.zeros_like(ids[:, 1:])
for row, (transfer, table, length) in enumerate(requests):
    transfer.wait()
    ids[row, -1], mask[row, -length - 1 :] = int(transfer.payload), 1
    at = (torch.arange(longest) - longest + length).clamp(min=0)
    slots[row] = torch.tensor(table)[at // size] * size + at % size

cache = transformers.DynamicCache()
for layer, parts in enumerate(zip(pool.k, pool.v, strict=True)):
    cache.update(*(part.flatten(0, 1)[slots].transpose(1, 2) for part in parts), layer)
client.close()  # frees the blocks

output = model.to(pool.device).generate(
    ids,
    attention_mask=mask,
    past_key_values=cache,
    max_new_tokens=args.max_new_tokens - 1,
    do_sample=False,
)
for tokens in output[:, longest:].tolist():
    if tokenizer.eos_token_id in tokens:
        tokens = tokens[: tokens.index(tokenizer.eos_token_id) + 1]
    print(json.dumps({"token_ids": tokens, "text": tokenizer.decode(tokens)}))
