"""Lets mpi4py take GPU arrays. Import it before `mpi4py.MPI`."""

import ctypes
import itertools

from . import _build, _plugin

__all__ = ["counters"]
__version__: str = _build.VERSION

_library = _plugin.load()


def counters() -> dict[str, int]:
    """What this rank has done so far, such as `ipc.sent_bytes` or `staged_calls`.

    Raises RuntimeError unless MPI is running.
    """
    values = {}
    value = ctypes.c_uint64()
    for name in itertools.takewhile(
        bool, map(_library.gpuwire_mpi_counter_name, itertools.count())
    ):
        if _library.gpuwire_mpi_get_counter(name, ctypes.byref(value)) != 0:
            raise RuntimeError(
                "gpuwire has counters only while MPI is running. Call counters() after "
                "'from mpi4py import MPI', and before MPI.Finalize()."
            )
        values[name.decode()] = value.value
    return values
