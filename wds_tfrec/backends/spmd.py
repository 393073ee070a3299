"""Moves between a host's own rows and the tensors of a pod under SPMD, which hold all hosts' rows.

Such a tensor has an equal part for each device, in the order of the devices' numbers. A host's
devices need not be neighbours in that order.
"""

from __future__ import annotations

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from .sharding import by_rows


def own_rows(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, the rows that fall to this host. Every host must call it."""
    whole = tensor.cpu()
    parts = whole.tensor_split(torch_xla.runtime.global_runtime_device_count())
    return torch.cat([parts[device] for device in _own_devices()])


def over_spmd(row: torch.Tensor) -> torch.Tensor:
    """Each host's row. Each of its devices gets a copy, with the host's number in front."""
    runtime = torch_xla.runtime
    numbered = torch.cat([torch.full_like(row[:, :1], runtime.process_index()), row], dim=1)
    copies = numbered.repeat(len(_own_devices()), 1)
    (sharded,) = xm.send_cpu_data_to_device([copies], torch_xla.device(), by_rows(2))
    rows = sharded.cpu()
    hosts = rows[:, 0].tolist()
    return rows[[hosts.index(host) for host in range(runtime.process_count())], 1:]


def _own_devices() -> list[int]:
    """In the order in which they are dealt the rows of this host's batch."""
    return [int(name.rpartition(":")[2]) for name in torch_xla._XLAC._xla_get_runtime_devices()]
