"""Loads libgpuwire_mpi ahead of the MPI, and refuses a process in which it would not work."""

import ctypes
import importlib.util
import os
import re
import sys
import warnings
from pathlib import Path

from . import _build

PLUGIN = "lib/libgpuwire_mpi.so.1"
BUILT_FOR = f"gpuwire was built for {_build.MPI}, with {_build.MPICC}"
REINSTALL = "run 'pip install --force-reinstall --no-cache-dir' on gpuwire's source."
# Under another MPI's mpiexec, every rank would silently be a job of its own.
LAUNCHER_VARIABLES = {"Open MPI": "OMPI_COMM_WORLD_SIZE", "MPICH": "HYDI_CONTROL_FD"}

# A library cannot be unloaded, so a second import must fail as the first did.
_refusals: list[ImportError] = []


def _loaded_mpis() -> set[str]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return set(re.findall(r"/.*/libmpi(?:ch|_abi)?\.so[.\d]*$", maps, re.MULTILINE))


def _another_mpi(evidence: object) -> ImportError:
    return ImportError(
        f"{BUILT_FOR}, but this program uses another MPI: {evidence}. "
        f"Put that MPI's mpicc first on the PATH, and {REINSTALL}"
    )


def _find_plugin() -> Path:
    """pip puts the libraries in a folder above the package, as it does those of an MPI's wheel."""
    for folder in Path(_build.__file__).parents:
        if (folder / PLUGIN).exists():
            return folder / PLUGIN
    raise ImportError(
        f"gpuwire has no {PLUGIN} above {_build.__file__}. 'pip install --target' leaves it out, "
        "so use a virtual environment, --user or --prefix."
    )


def _require_first() -> None:
    """A program's MPI calls are bound when its library is loaded."""
    if early := ({"mpi4py.MPI"} & set(sys.modules)) or _loaded_mpis():
        raise ImportError(
            f"gpuwire is imported too late, because {min(early)} is loaded already. Put 'import "
            "gpuwire' above every import that uses MPI, or start Python with gpuwire-run."
        )


def _require_own_launcher() -> None:
    launchers = {mpi for mpi, variable in LAUNCHER_VARIABLES.items() if variable in os.environ}
    if launchers and _build.MPI not in launchers:
        raise _another_mpi(f"the mpiexec of {launchers.pop()} has started it")


def _require_the_environments_mpi(plugin: Path) -> None:
    """mpi4py's wheel takes any MPI that it finds loaded, in place of the one it would look for."""
    named = Path(os.environ.get("MPI4PY_LIBMPI", "").split(os.pathsep)[0] or os.devnull)
    folders = [named, Path(sys.prefix, "lib"), plugin.parent]
    places = [named, *(folder / "libmpi.so" for folder in folders if folder != Path("/usr/lib"))]
    wanted = next(filter(Path.is_file, places), None)
    if wanted and wanted.resolve().parent not in {Path(mpi).parent for mpi in _loaded_mpis()}:
        raise _another_mpi(wanted)


def _require_mpi4pys_mpi() -> None:
    """An mpi4py that was built from source brings its own MPI."""
    own = _loaded_mpis()
    if importlib.util.find_spec("mpi4py") and (module := importlib.util.find_spec("mpi4py.MPI")):
        ctypes.CDLL(module.origin)  # This does not import it, so mpi4py.rc can still be set.
    if others := _loaded_mpis() - own:
        raise _another_mpi(f"mpi4py is linked with {others.pop()}")


def _open() -> ctypes.CDLL:
    _require_own_launcher()
    plugin = _find_plugin()
    process = ctypes.CDLL(None)
    if hasattr(process, "gpuwire_mpi_counter_name"):  # gpuwire-run has preloaded it.
        _require_the_environments_mpi(plugin)
        return process
    if hasattr(process, "gpuwire_mpi_get_counter"):
        raise ImportError("An older gpuwire is preloaded. Start Python without that gpuwire-run.")
    _require_first()
    try:
        ctypes.CDLL(str(plugin), os.RTLD_LOCAL)  # Nothing else sees it until it has passed.
        _require_the_environments_mpi(plugin)
        library = ctypes.CDLL(str(plugin), os.RTLD_GLOBAL)
        _require_mpi4pys_mpi()
    except OSError as error:
        raise ImportError(
            f"{BUILT_FOR}, and cannot be loaded: {error}. Check that LD_LIBRARY_PATH names no "
            "other MPI or gpuwire. If the program is meant to use another MPI, put its mpicc "
            f"first on the PATH, and {REINSTALL}"
        ) from None
    return library


def load() -> ctypes.CDLL:
    if _refusals:
        raise _refusals[0]
    try:
        library = _open()
    except ImportError as error:
        _refusals.append(error)
        raise
    library.gpuwire_mpi_counter_name.argtypes = [ctypes.c_size_t]
    library.gpuwire_mpi_counter_name.restype = ctypes.c_char_p
    if not _build.HAS_CUDA:
        warnings.warn(
            "gpuwire was built without CUDA, so a GPU array will still crash the MPI. "
            f"Put nvcc (12 or later) on the PATH, and {REINSTALL}",
            RuntimeWarning,
            stacklevel=3,
        )
    return library
