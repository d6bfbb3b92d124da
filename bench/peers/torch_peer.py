"""The paper recipe in PyTorch: `max_pool3d`, and `topk` over random priorities."""

import torch
from torch.nn.functional import max_pool3d, pad

from bench.peers.numpy_peer import BUDGETS


def dilate_grids(grids):
    for window in ((7, 1, 1), (1, 7, 1), (1, 1, 7)):
        grids = max_pool3d(grids, window, stride=1)
    return grids


def sample_level(grids, budget):
    resolution = grids.shape[-1]
    padded = pad(grids, (3,) * 6)
    band = (dilate_grids(padded) * dilate_grids(1 - padded)).flatten(1)
    lattice = torch.zeros_like(grids[:1])
    lattice[..., ::2, ::2, ::2] = resolution**3 // 8 <= budget
    selection = torch.where(band.count_nonzero(1)[:, None] <= budget, band, lattice.flatten(1))
    priorities = torch.rand(selection.shape, device=grids.device) + selection
    flat_indices = priorities.topk(budget, sorted=False).indices
    indices = torch.stack(
        [
            flat_indices // resolution**2,
            flat_indices // resolution % resolution,
            flat_indices % resolution,
        ],
        -1,
    )
    return indices.to(torch.uint8), grids.flatten(1).gather(1, flat_indices) > 0


def prepare_batch(voxels):
    grids, levels = voxels[:, None].to(torch.float16 if voxels.is_cuda else torch.float32), {}
    for resolution, budget in BUDGETS.items():
        grids = max_pool3d(grids, 2)
        levels[resolution] = sample_level(grids, budget)
    if voxels.is_cuda:
        torch.cuda.synchronize()
    return levels
