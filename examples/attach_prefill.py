"""Computes prompts with transformers, and has a prefill daemon send each layer as it is made."""

import argparse
import uuid

import torch
import transformers

import kvxfer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--socket", required=True)
parser.add_argument("--to", default="127.0.0.1:9882")
parser.add_argument("prompts", nargs="+")
args = parser.parse_args()

client = kvxfer.attach(args.socket, timeout=60)
pool, size = client.cache, client.cache.spec.block_size
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=pool.k[0].dtype)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
prompts = [torch.tensor(ids) for ids in tokenizer(args.prompts).input_ids]

tables = [client.allocate(-(-len(prompt) // size), timeout=60) for prompt in prompts]
transfers = [
    client.send(uuid.uuid4().hex, args.to, table, len(prompt), timeout=300, has_payload=True)
    for table, prompt in zip(tables, prompts, strict=True)
]


class SendingCache(transformers.DynamicCache):
    def update(self, k, v, layer, *more, **options):  # k and v are [batch, heads, tokens, dim]
        for row, (table, prompt) in enumerate(zip(tables, prompts, strict=True)):
            at = torch.arange(len(prompt))
            slots = torch.tensor(table)[at // size], at % size
            pool.k[layer][slots] = k[row, :, : len(prompt)].transpose(0, 1)
            pool.v[layer][slots] = v[row, :, : len(prompt)].transpose(0, 1)
        client.ready(layer, transfers)
        return super().update(k, v, layer, *more, **options)


batch = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True).to(pool.device)
with torch.no_grad():
    logits = model.to(pool.device)(batch, past_key_values=SendingCache()).logits

for row, transfer in enumerate(transfers):  # the first new token travels with the cache
    transfer.set_payload(b"%d" % logits[row, len(prompts[row]) - 1].argmax().item())
for table, transfer in zip(tables, transfers, strict=True):
    transfer.wait()
    client.free(table)
client.close()
