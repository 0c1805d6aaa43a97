"""A slow, obvious KV cache: an object for each block, and a key that spells out its prefix."""

import math
from dataclasses import dataclass


@dataclass(eq=False)
class Block:
    key: tuple | None = None
    holders: int = 0


class BlockPool:
    def __init__(self, blocks, block_tokens, caching, unkeyed_first):
        self.free, self.cached = [Block() for _ in range(blocks)], {}
        self.block_tokens, self.caching, self.unkeyed_first = block_tokens, caching, unkeyed_first
        self.evictions = 0

    def look_up(self, request, most_tokens):
        hit = []
        while len(hit) < most_tokens // self.block_tokens:
            if not (copies := self.cached.get(self._key(request, len(hit)))):
                break
            hit.append(copies[0])
        return hit

    def fits(self, request, tokens, hit=()):
        """Whether the request can grow to `tokens` in all."""
        held = len(request.blocks) + sum(block.holders > 0 for block in hit)
        return math.ceil(tokens / self.block_tokens) - held <= len(self.free)

    def take(self, request, hit):
        for block in hit:
            if block.holders == 0:
                self.free.remove(block)
            block.holders += 1
        request.blocks = hit

    def grow(self, request, tokens):
        while len(request.blocks) * self.block_tokens < tokens:
            block = self.free.pop(0)
            if block.key:
                self.cached[block.key].remove(block)
                self.evictions += 1
            block.key, block.holders = None, 1
            request.blocks.append(block)

    def publish(self, request, tokens):
        for place, block in enumerate(request.blocks[: tokens // self.block_tokens]):
            if self.caching and not block.key:
                block.key = self._key(request, place)
                self.cached.setdefault(block.key, []).append(block)

    def release(self, request):
        for block in reversed(request.blocks):
            block.holders -= 1
            if block.holders == 0:
                self.free.insert(
                    0 if self.unkeyed_first and not block.key else len(self.free), block
                )
        request.blocks = []

    def _key(self, request, place):
        tokens = (place + 1) * self.block_tokens
        shared = request.shared[:tokens]
        return (request.adapter, tokens, shared, request.number if len(shared) < tokens else None)
