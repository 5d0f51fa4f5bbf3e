"""GPU buffers through mpi4py, which takes them by the CUDA array interface, as it does CuPy's."""

import array
import ctypes

from mpi4py import MPI

N = 50000
driver = ctypes.CDLL("libcuda.so.1")


def cuda(function, *arguments):
    assert getattr(driver, function)(*arguments) == 0, function


class GpuArray:
    def __init__(self, value):
        self.address = ctypes.c_void_p()
        cuda("cuMemAlloc_v2", ctypes.byref(self.address), ctypes.c_size_t(4 * N))
        values = (array.array("i", [value]) * N).tobytes()
        cuda("cuMemcpy", self.address, values, ctypes.c_size_t(4 * N))
        self.__cuda_array_interface__ = {
            "shape": (N,),
            "typestr": "<i4",
            "data": (self.address.value, False),
            "version": 2,
        }

    def all_equal(self, value):
        values = (ctypes.c_int * N)()
        cuda("cuMemcpy", values, self.address, ctypes.c_size_t(4 * N))
        return set(values) == {value}


context = ctypes.c_void_p()
cuda("cuInit", 0)
cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
cuda("cuCtxSetCurrent", context)

world = MPI.COMM_WORLD
peer = 1 - world.rank
incoming = GpuArray(0)
world.Sendrecv(GpuArray(world.rank + 1), peer, recvbuf=incoming, source=peer)
assert incoming.all_equal(peer + 1)
world.Allreduce(MPI.IN_PLACE, incoming)
assert incoming.all_equal(3)
# Objects go by matched probes; these pickle to every length around that of an envelope.
for length in range(15, 45):
    assert world.sendrecv(b"x" * length, peer, source=peer) == b"x" * length
