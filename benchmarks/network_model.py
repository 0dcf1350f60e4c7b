"""Prints the table of docs/multi-node.md. It is arithmetic, and measures nothing."""

import math

TOKENS, HIDDEN, TOP_K, EXPERTS = 4096, 7168, 8, 1024
ROW_BYTES = 2 * HIDDEN
#: Route metadata has a row and a rank for each choice.
METADATA_BYTES = 5 * TOP_K
#: Per GPU and direction: a 400 Gb/s card, and an H100's NVLink.
NETWORK_BYTES_PER_SECOND, NVLINK_BYTES_PER_SECOND = 50e9, 450e9


def chance_to_need(ranks: int, among: int) -> float:
    """That a token has one of its distinct, uniform choices on some `ranks` of `among`."""
    elsewhere = EXPERTS - EXPERTS * ranks // among
    return 1 - math.comb(elsewhere, TOP_K) / math.comb(EXPERTS, TOP_K)


def row(ranks: int, domain_size: int) -> str:
    domains = ranks // domain_size
    crossings = (domains - 1) * chance_to_need(domain_size, ranks)
    counted, bounded = (TOKENS * n * (ROW_BYTES + METADATA_BYTES) for n in (crossings, domains - 1))
    in_domain = TOKENS * domains * (domain_size - 1) * chance_to_need(1, ranks) * ROW_BYTES
    nvlink_ms = 1e3 * in_domain / NVLINK_BYTES_PER_SECOND
    cells = [ranks, f"{domains} of {domain_size}", f"{crossings:.2f}"]
    for num_bytes in (counted, bounded):
        network_ms = 1e3 * num_bytes / NETWORK_BYTES_PER_SECOND
        cells += f"{num_bytes / 1e6:.0f}", f"{max(network_ms, nvlink_ms):.1f}"
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    for domain_size, counts in ((8, (64, 128, 256, 512, 1024)), (64, (128, 256, 512, 1024))):
        for ranks in counts:
            print(row(ranks, domain_size))
