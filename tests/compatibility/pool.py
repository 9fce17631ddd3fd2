"""A pool whose every value can be checked, by the public API and the documented shapes alone."""

import numpy as np

import kvxfer

POISON = -1.0
PARTS = ("k", "v", "k_scale", "v_scale")
NUM_BLOCKS = 32


class Pool:
    """`shape` has the arguments of a float32 CacheSpec, with those of each group as a dict.

    A pool that kvxfer allocates is reached through torch. A wrapped one needs only numpy.
    """

    def __init__(self, shape, wrapped):
        groups = shape.get("groups", ())
        made = [kvxfer.CacheGroup(**group) for group in groups]
        spec = kvxfer.CacheSpec(**shape | {"groups": made})
        self.layers = range(spec.num_layers)
        self._settings = dict.fromkeys(self.layers, shape)
        self._settings |= {layer: shape | group for group in groups for layer in group["layers"]}
        first = spec.tp_rank * spec.num_kv_heads // spec.tp_size
        self._heads = range(first, first + max(spec.num_kv_heads // spec.tp_size, 1))

        if wrapped:
            arrays = {part: [self._empty(n, part) for n in self.layers] for part in PARTS}
            given = {p: each for p, each in arrays.items() if any(a is not None for a in each)}
            self.cache = kvxfer.KVCache.wrap(spec, **given)
        else:
            self.cache = kvxfer.KVCache.allocate(spec, NUM_BLOCKS)
        self._views = {
            (layer, part): self._by_token(layer, np.asarray(tensor))
            for part in PARTS
            for layer, tensor in enumerate(getattr(self.cache, part))
            if tensor is not None
        }
        self.poison()

    def poison(self):
        for view in self._views.values():
            view[:] = POISON

    def fill(self, blocks, num_tokens, seed):
        for key, view in self._views.items():
            place, values = self._request(*key, blocks, num_tokens, seed)
            view[place] = values

    def holds(self, layers, *request):
        """Whether these layers of a request are right, whatever else the pool holds."""
        wanted = {key: self._request(*key, *request) for key in self._views if key[0] in layers}
        return all(
            np.array_equal(self._views[key][place], values)
            for key, (place, values) in wanted.items()
        )

    def holds_only(self, *request):
        """Whether a poisoned pool has this request, and no other change."""
        for key, view in self._views.items():
            place, values = self._request(*key, *request)
            expected = np.full_like(view, POISON)
            expected[place] = values
            if not np.array_equal(view, expected):
                return False
        return True

    def _request(self, layer, part, blocks, num_tokens, seed, skip=0, upto=None):
        """Return where a request's tokens lie, and their values, which no pool's shape changes."""
        settings = self._settings[layer]
        state, size = settings.get("state"), settings["block_size"]
        kept = 1 if state else settings.get("window", num_tokens)
        tokens = np.arange(max(skip, num_tokens - kept), upto or num_tokens)
        table = np.array(blocks[settings["name"]] if "name" in settings else blocks)
        rng = np.random.default_rng([seed, layer, PARTS.index(part)])
        width = self._views[layer, part].shape[-1]
        model = rng.random((num_tokens, settings["num_kv_heads"], width), np.float32)
        return (table[tokens // size], 0 if state else tokens % size), model[tokens][:, self._heads]

    def _empty(self, layer, part):
        settings, heads = self._settings[layer], len(self._heads)
        if settings.get("state"):
            shape = (NUM_BLOCKS, heads, settings["head_dim"])
            return np.empty(shape, settings["dtype"]) if part == "k" else None
        size = settings["block_size"]
        shape = (NUM_BLOCKS, *((heads, size) if settings["layout"] == "HND" else (size, heads)))
        if part.endswith("_scale"):
            return np.empty(shape, np.float32) if settings.get("scales") else None
        return np.empty((*shape, settings["head_dim"]), settings["dtype"])

    def _by_token(self, layer, array):
        """Return a view of [blocks, tokens, heads, width]."""
        settings = self._settings[layer]
        if settings.get("state"):
            return array[:, None]
        array = array if array.ndim == 4 else array[..., None]
        return array.swapaxes(1, 2) if settings["layout"] == "HND" else array
