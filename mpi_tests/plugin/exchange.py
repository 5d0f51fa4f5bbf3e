"""GPU buffers through mpi4py, which takes them by the CUDA array interface, as it does CuPy's."""

import ctypes
import sys

from mpi4py import MPI

N = 50000
helper = ctypes.CDLL(sys.argv[1])
helper.gpu_integers.restype = ctypes.c_void_p


class GpuArray:
    def __init__(self, value):
        self.address = helper.gpu_integers(N, value)
        self.__cuda_array_interface__ = {
            "shape": (N,),
            "typestr": "<i4",
            "data": (self.address, False),
            "version": 2,
        }

    def all_equal(self, value):
        return helper.all_equal(ctypes.c_void_p(self.address), N, value)


world = MPI.COMM_WORLD
peer = 1 - world.rank
incoming = GpuArray(0)
world.Sendrecv(GpuArray(world.rank + 1), peer, recvbuf=incoming, source=peer)
assert incoming.all_equal(peer + 1)
world.Allreduce(MPI.IN_PLACE, incoming)
assert incoming.all_equal(3)
# Objects go by matched probes; these pickle to every length around that of an offer.
for length in range(15, 45):
    assert world.sendrecv(b"x" * length, peer, source=peer) == b"x" * length
