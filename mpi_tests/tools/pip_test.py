"""Installs gpuwire with pip, in fresh virtual environments that get their MPI from a wheel."""

import ast
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from harness import BIN, EMULATED, ROOT, commit_working_tree, main, output

EXCHANGE = f"import runpy; runpy.run_path({str(ROOT / 'mpi_tests/plugin/exchange.py')!r})"
RANK_0_PRINTS_COUNTERS = "from mpi4py import MPI; MPI.COMM_WORLD.rank or print(gpuwire.counters())"
# Optimizing, and the other GPU generations, would take most of the time.
QUICK = {"SKBUILD_CMAKE_BUILD_TYPE": "None", "CMAKE_ARGS": "-DGPUWIRE_CUDA_ARCHITECTURES=90"}


class Environment:
    """An activated virtual environment outside the checkout."""

    def __init__(self, test, mpi):
        folder = tempfile.TemporaryDirectory()
        test.addClassCleanup(folder.cleanup)
        self.top = Path(folder.name)
        self.prefix = self.top / "venv"
        output(sys.executable, "-m", "venv", self.prefix)
        # The suites' own variables name parts of another Open MPI.
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("OMPI_MCA_")}
        self.variables["PATH"] = f"{self.prefix}/bin:{os.environ['PATH']}"
        self.variables["PYTHONDONTWRITEBYTECODE"] = "1"
        self.pip("install", mpi, "mpi4py")

    def pip(self, *arguments, env=None):
        output("pip", *arguments, env={**self.variables, **(env or {})}, cwd=self.top)

    def install(self, source, *options):
        env = {**QUICK, "CMAKE_ARGS": " ".join([QUICK["CMAKE_ARGS"], *options])}
        self.pip("install", "--no-cache-dir", source, env=env)

    def run(self, *command, env=None):
        doubles = {**EMULATED, "UCX_MODULES": "^ib,rdmacm,cuda"}
        return subprocess.run(
            ["timeout", "100", *command],
            env={**self.variables, **doubles, **(env or {})},
            cwd=self.top,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )


class OnAWheel:
    def python(self, code, *before):
        done = self.venv.run("mpiexec", "-n", "2", *before, "python", "-c", code)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotIn("arning", done.stderr)
        return done.stdout

    def check_counters(self, text):
        counters = ast.literal_eval(text)
        self.assertGreaterEqual(counters["ipc.received_bytes"], 200_000)
        self.assertEqual((counters["gpu_collectives"], counters["staged_calls"]), (1, 0))

    def refusal(self, code, *before, env=None):
        done = self.venv.run(*before, "python", "-c", code, env=env)
        self.assertNotEqual(done.returncode, 0)
        return done.stderr

    def test_the_import_turns_the_plugin_on(self):
        self.check_counters(self.python(f"import gpuwire; {EXCHANGE}; {RANK_0_PRINTS_COUNTERS}"))

    def test_without_it_the_mpi_cannot_read_the_array(self):
        error = self.refusal(EXCHANGE, "mpiexec", "-n", "2")
        self.assertRegex(error, "Segmentation fault|errno (= )?14")

    def test_under_the_launcher_the_import_may_come_last(self):
        code = f"{EXCHANGE}; import gpuwire; {RANK_0_PRINTS_COUNTERS}"
        self.check_counters(self.python(code, "gpuwire-run"))

    def test_mpi4py_can_still_be_configured(self):
        code = "import gpuwire, mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
        self.assertEqual(self.python(code + "print(MPI.Is_initialized(), end='')"), "FalseFalse")

    def test_a_late_import_is_refused(self):
        error = self.refusal("from mpi4py import MPI; import gpuwire")
        self.assertRegex(error, "ImportError: .*too late, because mpi4py.MPI .* above every import")
        [mpi] = self.venv.prefix.glob("lib/libmpi.so.*")
        error = self.refusal(f"import ctypes; ctypes.CDLL('{mpi}'); import gpuwire")
        self.assertRegex(error, "ImportError: .*too late, because .*/libmpi.so")

    def test_the_other_mpis_launcher_is_refused(self):
        for preload in [[], ["gpuwire-run"]]:
            error = self.refusal("import gpuwire", self.other_launcher, "-n", "1", *preload)
            self.assertRegex(
                error, "ImportError: gpuwire was built for .* mpiexec of .*pip install"
            )

    def test_counters_need_a_running_mpi(self):
        for code in ["", "from mpi4py import MPI; MPI.Finalize(); "]:
            error = self.refusal(f"import gpuwire; {code}gpuwire.counters()")
            self.assertIn("RuntimeError: gpuwire has counters only while MPI is running", error)

    def test_the_tools_run(self):
        done = self.venv.run(
            "mpiexec", "-n", "2", "gpuwire-pingpong", "--sizes=1M", "--iterations=1"
        )
        self.assertRegex(done.stdout, "1 MiB +gpuwire +ipc", done.stderr)
        self.assertIn(self.version, self.venv.run("gpuwire-info").stdout)

    def test_it_is_typed_and_has_the_librarys_version(self):
        self.assertEqual(len(list(self.venv.prefix.rglob("gpuwire/py.typed"))), 1)
        release = (Path(BIN) / "../lib/libgpuwire.so").resolve().name.removeprefix("libgpuwire.so.")
        code = "import gpuwire, importlib.metadata as m; "
        code += "print(gpuwire.__version__, m.version('gpuwire'))"
        self.assertEqual(self.venv.run("python", "-c", code).stdout.split(), [release, release])


class SdistOnOpenMpi(OnAWheel, unittest.TestCase):
    version = "Open MPI v5"
    other_launcher = "/usr/bin/mpiexec.mpich"

    @classmethod
    def setUpClass(cls):
        cls.venv = Environment(cls, "openmpi")
        cls.venv.pip("install", "build")
        output(cls.venv.prefix / "bin/python", "-m", "build", "--sdist", "-o", cls.venv.top, ROOT)
        cls.venv.install(*cls.venv.top.glob("gpuwire-*.tar.gz"))

    def test_it_brings_the_benchmarks(self):
        self.assertIn("--cases", self.venv.run("gpuwire-bench", "--help").stdout)


class GitOnMpich(OnAWheel, unittest.TestCase):
    version = "MPICH"
    other_launcher = "/usr/bin/mpiexec.openmpi"

    @classmethod
    def setUpClass(cls):
        cls.venv = Environment(cls, "mpich")
        origin = commit_working_tree(cls.venv.top / "origin")
        cls.venv.install(f"git+{origin.as_uri()}", "-DGPUWIRE_BUILD_CUDA_PROGRAMS=OFF")


class EditableCheckoutWithoutCuda(unittest.TestCase):
    def test_it_says_so_and_refuses_another_mpi(self):
        venv = Environment(self, "mpich")
        venv.variables["MPICC"] = "/usr/bin/mpicc.openmpi"
        venv.install(
            f"--editable={ROOT}",
            *(f"-DGPUWIRE_WITH_{name}=OFF" for name in ["CUDA", "UCX", "VERBS"]),
        )
        refused = "ImportError: gpuwire was built for Open MPI, with /usr/bin/mpicc.openmpi, .*"
        error = venv.run("python", "-c", "import gpuwire").stderr
        self.assertRegex(error, refused + "venv/lib/libmpi.so.*pip install")

        # A program that does without gpuwire then keeps its own MPI.
        twice = "for _ in 'ab':\n try: import gpuwire\n except ImportError as e: print(e)\n"
        done = venv.run("python", "-c", twice + "from mpi4py import MPI; print(MPI.get_vendor())")
        self.assertRegex(done.stdout, r"^(.*another MPI.*\n){2}\('MPICH'", done.stderr)

        venv.pip("uninstall", "--yes", "mpich")
        done = venv.run("python", "-c", "import gpuwire; from mpi4py import MPI")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stderr, "RuntimeWarning: gpuwire was built without CUDA.*nvcc")
        self.assertNotIn("GMX_", venv.run("gpuwire-run", "env").stdout)

        # As an mpi4py that was built from source for another MPI.
        [module] = venv.prefix.rglob("mpi4py/MPI.openmpi.*.so")
        stub = ["mpicc.mpich", "-shared", "-fPIC", "-Wl,--no-as-needed", "-xc", "-", "-o", module]
        output(*stub, input="int unused;")
        error = venv.run("python", "-c", "import gpuwire").stderr
        self.assertRegex(error, refused + "mpi4py is linked with .*libmpich")


if __name__ == "__main__":
    main()
