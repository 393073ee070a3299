"""A torch.distributed backend whose other ranks are simulated, for jobs that can't be run."""

from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def simulated_ranks(ranks, device_type, row_of):
    """This process is rank 0, and another rank sends `row_of(our row, rank)`.

    Gives a list of the rows that rank 0 has sent.
    """
    sent = []

    class Group(dist.ProcessGroup):
        def allgather(self, outputs, inputs, options=None):
            sent.append(inputs[0])
            for rank, output in enumerate(outputs[0]):
                output.copy_(row_of(inputs[0], rank) if rank else inputs[0])
            done = torch.futures.Future()
            done.set_result(outputs)
            return torch._C._distributed_c10d._create_work_from_future(done)

    name = f"simulated_{device_type}"
    dist.Backend.register_backend(name, lambda *_: Group(0, ranks), devices=[device_type])
    dist.init_process_group(name, rank=0, world_size=ranks, store=dist.HashStore())
    try:
        yield sent
    finally:
        dist.destroy_process_group()
