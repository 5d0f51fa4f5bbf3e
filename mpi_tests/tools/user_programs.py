"""Builds the C files of `programs` as a user would, and runs them."""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

from harness import BIN, EMULATED, launcher, output

SOURCES = Path(__file__).resolve().parent / "programs"
LIB = (Path(BIN).parent / "lib").resolve()
PLUGIN = LIB / "libgpuwire_mpi.so.1"
GPU_INTEGERS = LIB / "libgpu_integers.so"
GPUWIRE_RUN = Path(BIN) / "gpuwire-run"
MPICC = os.environ["TEST_MPICC"]
FOLDER = tempfile.TemporaryDirectory()


def mpi_library():
    return re.search(r"libmpi\S* => (\S+)", output("ldd", PLUGIN)).group(1)


def is_open_mpi():
    return "OPEN_MPI" in output(MPICC, "-dM", "-E", "-x", "c", "-", input="#include <mpi.h>")


def sanitizers():
    """A sanitized plugin needs its runtime in the program."""
    needed = output("readelf", "-d", PLUGIN)
    return [f"-fsanitize={k}" for k, v in [("address", "asan"), ("thread", "tsan")] if v in needed]


@functools.cache
def build(source, *flags, compiler=MPICC):
    """The flags, and so the libraries among them, come before the MPI on the link line."""
    result = Path(tempfile.mkdtemp(dir=FOLDER.name)) / Path(source).stem
    is_program = "-shared" not in flags and "-c" not in flags
    more = [f"-Wl,-rpath,{LIB}", *(sanitizers() if is_program else [])]
    command = [compiler, SOURCES / source, "-Wl,--no-as-needed", *flags, *more]
    output(*command, "-o", result, timeout=120)
    return result


def library(source, *flags):
    return build(source, "-shared", "-fPIC", *flags)


def run(ranks, *command, env=None):
    return subprocess.run(
        ["timeout", "60", *launcher(ranks), *map(str, command)],
        env={**os.environ, **EMULATED, "UCX_MODULES": "^ib,rdmacm,cuda", **(env or {})},
        cwd=FOLDER.name,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
