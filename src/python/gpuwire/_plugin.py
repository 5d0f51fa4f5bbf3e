"""Loads libgpuwire_mpi ahead of the MPI, and refuses a process in which it would not work."""

import ctypes
import importlib.util
import json
import os
import re
import sys
import warnings
from pathlib import Path

BUILD = json.loads(Path(__file__).with_name("build.json").read_text())
PLUGIN = "lib/libgpuwire_mpi.so.1"
REINSTALL = (
    "run 'pip install --force-reinstall --no-cache-dir' on gpuwire's source, "
    "so that it is built anew."
)
# Under another MPI's mpiexec, every rank would silently be a job of its own.
LAUNCHER_VARIABLES = {"Open MPI": "OMPI_COMM_WORLD_SIZE", "MPICH": "HYDI_CONTROL_FD"}


def _loaded_mpis() -> set[Path]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return set(map(Path, re.findall(r"/.*/libmpi(?:ch|_abi)?\.so[.\d]*$", maps, re.MULTILINE)))


def _another_mpi(evidence: object) -> ImportError:
    return ImportError(
        f"gpuwire was built for {BUILD['mpi']}, with {BUILD['mpicc']}, but this program uses "
        f"another MPI: {evidence}. Put that MPI's mpicc first on the PATH, and {REINSTALL}"
    )


def _find_prefix() -> Path:
    """pip puts the libraries in a folder above the package, as it does those of an MPI's wheel."""
    for folder in [*Path(__file__).parents, Path(sys.prefix)]:
        if (folder / PLUGIN).exists():
            return folder
    raise ImportError(
        f"gpuwire has no {PLUGIN} in any folder above {__file__}. To mend it, {REINSTALL}"
    )


def _require_first() -> None:
    """A program's MPI calls are bound when its library is loaded."""
    early = "mpi4py.MPI" if "mpi4py.MPI" in sys.modules else min(_loaded_mpis(), default=None)
    if early:
        raise ImportError(
            f"gpuwire is imported too late, because {early} is loaded already. Put 'import "
            "gpuwire' above every import that uses MPI, or start Python with gpuwire-run."
        )


def _require_own_launcher() -> None:
    launchers = {mpi for mpi, variable in LAUNCHER_VARIABLES.items() if variable in os.environ}
    if launchers and BUILD["mpi"] not in launchers:
        raise _another_mpi(f"the mpiexec of {launchers.pop()} has started it")


def _require_one_mpi(prefix: Path) -> None:
    """mpi4py's wheel takes the MPI that it finds loaded, and any other build brings its own."""
    own = _loaded_mpis()
    if importlib.util.find_spec("mpi4py") and (module := importlib.util.find_spec("mpi4py.MPI")):
        ctypes.CDLL(module.origin)  # This does not import it, so mpi4py.rc can still be set.
    named = os.environ.get("MPI4PY_LIBMPI", "").split(os.pathsep)[0] or prefix / "lib"
    wanted = [path for path in [Path(named), Path(named, "libmpi.so")] if path.is_file()]
    if wanted and wanted[0].resolve().parent not in {path.parent for path in own}:
        raise _another_mpi(wanted[0])
    if others := _loaded_mpis() - own:
        raise _another_mpi(f"mpi4py is linked with {others.pop()}")


def load() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    if not hasattr(library, "gpuwire_mpi_get_counter"):  # gpuwire-run has not preloaded it.
        _require_first()
        _require_own_launcher()
        prefix = _find_prefix()
        try:
            library = ctypes.CDLL(str(prefix / PLUGIN), os.RTLD_GLOBAL)
            _require_one_mpi(prefix)
        except OSError as error:
            raise ImportError(
                f"gpuwire, which was built for {BUILD['mpi']} with {BUILD['mpicc']}, cannot be "
                f"loaded: {error}. If the program uses another MPI, put its mpicc first on the "
                f"PATH, and {REINSTALL}"
            ) from None
    elif not hasattr(library, "gpuwire_mpi_counter_name"):
        raise ImportError("An older gpuwire is preloaded. Start Python without that gpuwire-run.")
    library.gpuwire_mpi_counter_name.argtypes = [ctypes.c_size_t]
    library.gpuwire_mpi_counter_name.restype = ctypes.c_char_p
    if not BUILD["cuda"]:
        warnings.warn(
            "gpuwire was built without CUDA, so a GPU array will still crash the MPI. "
            f"Put nvcc (12 or later) on the PATH, and {REINSTALL}",
            RuntimeWarning,
            stacklevel=3,
        )
    return library
