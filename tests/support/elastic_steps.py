"""Steps on an elastic buffer whose results show exactly which ranks took part."""

import time

import numpy as np

import commd

TOKENS, HIDDEN = 6, 64
LAYERS = [("batched", True), ("flat", False), ("grouped", False), ("balanced", False)]


def spec(world_size):
    sizes = {"max_tokens": 8, "hidden": HIDDEN, "dtype": "float32", "arena_bytes": 4 << 20}
    return sizes | {"num_experts": 2 * world_size, "top_k": world_size}


class Steps:
    """Every token chooses an expert of every rank, and that of rank r multiplies by 2^r. So a
    layer multiplies by its members, as bits. On a GPU, the whole step is a graph, captured once."""

    def __init__(self, ep):
        self.ep, self.count, self.replay = ep, 0, self.run_layers
        self.there, self.back = np.array, np.array
        if ep.device is not None:
            import torch

            self.there, self.back = lambda a: torch.tensor(a).cuda(), lambda t: t.cpu().numpy()
        experts = np.arange(2 * ep.world_size)
        self.ids = self.there(experts[::2] + np.arange(TOKENS)[:, None] % 2)
        self.factors = self.there(2.0 ** np.append(experts // 2, 0).astype("float32"))
        self.places = self.there(np.arange(8 * ep.world_size))
        self.x = self.there(np.zeros((TOKENS, HIDDEN), "float32"))
        self.tags = [self.there(np.full((TOKENS, 1), at, "float32")) for at in range(len(LAYERS))]
        self.out = self.there(np.zeros((len(LAYERS), TOKENS, HIDDEN), "float32"))
        self.wish = self.there(np.zeros(1, "float32"))
        self.results = ep.empty([8 * ep.world_size, HIDDEN], "float32")
        if ep.device is not None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.run_layers()
            self.replay = graph.replay

    def run_layers(self):
        ep = self.ep
        for index, (layout, hook) in enumerate(LAYERS):
            options = {"layout": layout, "max_tokens": 8, "hook": hook}
            got = ep.dispatch(self.x, self.ids, extras=[self.tags[index]], **options)
            if hook:
                got.hook()
            factor = 2.0**ep.rank
            if got.plan:
                experts = (self.places[: len(got.x), None] >= got.plan.cu_seqlens).sum(1)
                factor = self.factors[experts][:, None]
            with np.errstate(all="ignore"):
                rows = got.x * factor + (got.extras[0] - index)
            if layout == "flat":  # Peers read these in place.
                self.results[:] = rows
                rows = self.results
                rows[:, -1] = self.wish
            ep.combine(rows, got.handle, out=self.out[index])

    def step(self):
        """Each layer's members, or None where it was spoiled. `agreed` then has the ranks that all
        members saw waiting."""
        ep, self.count = self.ep, self.count + 1
        x = np.arange(TOKENS * HIDDEN, dtype="float32").reshape(TOKENS, HIDDEN)
        x += 1 + self.count % 997 + 1000 * ep.rank
        self.x[:] = self.there(x)
        wish = sum(16**rank for rank in ep.members.waiting if rank < 5)
        self.wish[:] = self.there(np.array([wish], "float32"))
        self.replay()
        out = self.back(self.out)
        seen = []
        for layer in out:
            spoiled = np.isnan(layer).all()
            bits = None if spoiled else int(layer[0, 0] / x[0, 0])
            assert spoiled or (layer == x * bits)[:, :-1].all(), f"a wrong sum: {layer / x}"
            seen.append(bits and [rank for rank in range(ep.world_size) if bits >> rank & 1])
        votes = int(out[1, 0, -1]) if seen[1] else 0
        self.agreed = [rank for rank in range(5) if votes >> 4 * rank & 15 == len(seen[1] or "x")]
        return seen

    def checked(self):
        """The members of a whole step, or else why it is none."""
        seen = self.step()
        try:
            self.ep.check()
        except commd.SpoiledError as error:
            return str(error)
        assert seen[0], f"a spoiled step was passed off as whole: {seen}"
        assert seen == [seen[0]] * len(seen), f"a mixed step was passed off as whole: {seen}"
        return seen[0]

    def run_until_without(self, rank):
        """What it was told meanwhile, and when the first step without the rank had ended."""
        told = []
        while True:
            seen = self.step()
            ended = time.monotonic()
            try:
                self.ep.check()
                assert None not in seen, f"a spoiled step was passed off as whole: {seen}"
            except commd.SpoiledError as error:
                told.append(str(error))
            # A layer that has succeeded without the rank has done so on all, so all stop here.
            if all(layer and rank not in layer for layer in seen):
                return [told, ended]
