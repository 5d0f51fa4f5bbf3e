"""CuPy and PyTorch arrays through mpi4py. Run it with: mpiexec -n 2 python arrays.py"""

import cupy
import gpuwire  # It must come before mpi4py.MPI.
import torch
from mpi4py import MPI

world = MPI.COMM_WORLD
gpu = world.Split_type(MPI.COMM_TYPE_SHARED).rank % cupy.cuda.runtime.getDeviceCount()
cupy.cuda.Device(gpu).use()
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size

outgoing = cupy.full(1_000_000, world.rank, dtype=cupy.float64)
incoming = cupy.empty_like(outgoing)
cupy.cuda.get_current_stream().synchronize()  # MPI does not wait for streams.
world.Sendrecv(outgoing, right, recvbuf=incoming, source=left)
assert (incoming == left).all()

gradient = torch.ones(1_000_000, device=f"cuda:{gpu}")
torch.cuda.synchronize(gpu)
world.Allreduce(MPI.IN_PLACE, gradient)
assert (gradient == world.size).all()

print({name: value for name, value in gpuwire.counters().items() if value})
