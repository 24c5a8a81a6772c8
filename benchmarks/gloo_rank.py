"""Run one rank of torch.distributed over gloo, for compare.py.

Each input line is `COUNT ROUNDS`. It is served like an adapter's `bench` request.
"""

import sys
import time

import torch
import torch.distributed as distributed


def main(store: str, rank: int, size: int) -> None:
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    for line in sys.stdin:
        count, rounds = map(int, line.split())
        data = torch.zeros(count)
        distributed.all_reduce(data)
        start = time.perf_counter_ns()
        for _ in range(rounds):
            distributed.all_reduce(data)
        nanoseconds = time.perf_counter_ns() - start
        data.copy_(torch.arange(251).repeat(count // 251 + 1)[:count] + rank)
        distributed.all_reduce(data)
        print(nanoseconds, int(data.sum(dtype=torch.float64)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
