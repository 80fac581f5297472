"""Hands a request's KV cache from a prefill rank to a decode rank, one layer at a time.

    torchrun --nproc-per-node 2 python/examples/kv_cache.py

Both ranks keep a paged cache in an ordinary tensor. As soon as the prefill rank has computed a layer, it puts
that layer's pages straight into the pages that the decode rank has set aside. On a GPU, neither host waits.
"""

import torch

import gin_rt

LAYERS = 4
PAGES = 64
PAGE_TOKENS = 16
HEADS = 8
HEAD_SIZE = 64
PROMPT_PAGES = 5

PREFILL = 0
DECODE = 1
# The signals.
PAGES_CHOSEN = 0
LAYER_ARRIVED = 1


def keys_and_values(layer: int, device: str) -> torch.Tensor:
    """Stands in for a model's prefill of one layer. It returns the prompt's pages."""
    generator = torch.Generator().manual_seed(layer)
    pages = torch.randn(PROMPT_PAGES, 2, PAGE_TOKENS, HEADS, HEAD_SIZE, generator=generator)
    return pages.to(device, torch.bfloat16)


def attend(query: torch.Tensor, pages: torch.Tensor) -> torch.Tensor:
    """One token's attention over some pages."""
    keys, values = pages.permute(1, 3, 0, 2, 4).flatten(2, 3).float()
    return torch.nn.functional.scaled_dot_product_attention(query, keys, values)


def prefill(comm: gin_rt.Communicator, cache: torch.Tensor, page_table: torch.Tensor) -> None:
    """Computes each layer into this rank's first pages, and sends those to the decode rank's."""
    comm.wait(DECODE, PAGES_CHOSEN)
    their_pages = page_table.tolist()
    for layer in range(LAYERS):
        pages = cache[layer, :PROMPT_PAGES]
        pages.copy_(keys_and_values(layer, comm.device))
        # A view of this rank's cache names the same place in the peer's.
        destinations = [cache[layer, page] for page in their_pages]
        comm.put(DECODE, destinations, list(pages), signal=LAYER_ARRIVED)


def decode(comm: gin_rt.Communicator, cache: torch.Tensor, page_table: torch.Tensor) -> None:
    """Sets pages aside, and attends over each layer as it arrives."""
    page_table.copy_(torch.randperm(PAGES)[:PROMPT_PAGES])
    comm.put(PREFILL, page_table, page_table, signal=PAGES_CHOSEN)
    query = torch.randn(HEADS, 1, HEAD_SIZE, device=comm.device)
    for layer in range(LAYERS):
        comm.wait(PREFILL, LAYER_ARRIVED)
        output = attend(query, cache[layer, page_table])
        torch.testing.assert_close(output, attend(query, keys_and_values(layer, comm.device)))
    print(f"{LAYERS} layers arrived in pages {page_table.tolist()}, and their attention is right")


def main() -> None:
    with gin_rt.Communicator() as comm:
        if comm.world_size != 2:
            raise SystemExit("this example needs 2 ranks")
        shape = (LAYERS, PAGES, 2, PAGE_TOKENS, HEADS, HEAD_SIZE)
        cache = comm.register(torch.zeros(shape, dtype=torch.bfloat16, device=comm.device))
        page_table = comm.empty(PROMPT_PAGES, dtype=torch.int64)
        (prefill if comm.rank == PREFILL else decode)(comm, cache, page_table)
        comm.deregister(cache)


if __name__ == "__main__":
    main()
