import os
import re
import shutil
import subprocess
import tempfile
import unittest

from harness import BIN, EMULATED, main, mpirun, output

HERE = os.path.dirname(os.path.abspath(__file__))
LIB = os.path.join(BIN, "..", "lib")
MPICC = os.environ["TEST_MPICC"]
needs_emulator = unittest.skipUnless(EMULATED["LD_LIBRARY_PATH"], "needs the emulated GPU")

# Their `void*` is an attribute, a callback's state, a returned pointer or an address that is never
# followed; or they belong to the tools interface.
NO_BUFFER = re.compile(
    r"_T_|[Aa]ttr|[Kk]eyval|Grequest|Register_datarep|[Aa]ddress|Alloc_mem|Buffer_detach"
    r"|Win_(allocate|shared_query|detach)|detach_buffer|Info_set_hex|Async_|_x$|_Abi_"
)
# Their requests are always the MPI's own, or they only convert a handle.
NO_REQUEST_OF_OURS = re.compile(r"Grequest|_Pready|_Parrived|Request_(c2f|toint)|iflush")
# MPICH's own calls for its streams, which docs/plugin.md lists as a limit.
MPICH_STREAMS = re.compile(r"MPIX_Stream_|_enqueue")


def mpi_of(text):
    return "Open MPI" if "OPEN_MPI" in text or "Open MPI" in text else "MPICH"


def own_mpi():
    return mpi_of(output(MPICC, "-dM", "-E", "-x", "c", "-", input="#include <mpi.h>"))


class Plugin(unittest.TestCase):
    def unwrapped(self, parameter, example):
        """The calls of mpi.h and mpi-ext.h that have such a parameter and are not the plugin's."""
        source = "#include <mpi.h>\n#ifdef OPEN_MPI\n#include <mpi-ext.h>\n#endif"
        header = output(MPICC, "-E", "-P", "-x", "c", "-", input=source)
        calls = re.findall(r"\bint\s+(MPIX?_\w+)\s*\(([^;]*);", header)
        names = {name for name, rest in calls if parameter(rest)}
        self.assertIn(example, names)
        wrapped = output("nm", "-D", "--defined-only", os.path.join(LIB, "libgpuwire_mpi.so"))
        missing = sorted(names - set(wrapped.split()))
        return [name for name in missing if not MPICH_STREAMS.search(name)]

    def test_every_call_that_takes_a_buffer_is_handled_or_refused(self):
        missing = self.unwrapped(lambda rest: re.search(r"void\s*\*", rest), "MPI_Send")
        self.assertEqual([name for name in missing if not NO_BUFFER.search(name)], [])

    def test_every_call_that_takes_a_request_is_handled(self):
        def takes_one(rest):
            # A call that makes a request has it last, after other parameters.
            inputs = re.sub(r",\s*MPI_Request\s*\*\s*\w*\s*\)", "", rest)
            return re.search(r"\bMPI_Request\b", inputs)

        missing = self.unwrapped(takes_one, "MPI_Waitsome")
        self.assertEqual([name for name in missing if not NO_REQUEST_OF_OURS.search(name)], [])

    @needs_emulator
    def test_preloading_makes_the_mpi_cuda_aware(self):
        tool = [os.path.join(BIN, "gpuwire-pingpong"), "--sizes=1M", "--iterations=1", "--compare"]
        run = mpirun(2, "gpuwire-run", *tool, "--tests=latency", env=EMULATED)
        self.assertEqual(run.returncode, 0, run.stderr)
        self.assertRegex(run.stdout, r"1 MiB +mpi +the plugin")

    @needs_emulator
    def test_mpi4py(self):
        probe = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
        command = ["/usr/bin/python3", "-c", probe + "print(MPI.get_vendor())"]
        found = subprocess.run(command, capture_output=True, text=True, check=False)
        if found.returncode != 0 or mpi_of(found.stdout) != own_mpi():
            self.skipTest("needs an mpi4py for this MPI")
        script = os.path.join(HERE, "..", "plugin", "exchange.py")
        arguments = ["/usr/bin/python3", "-m", "mpi4py", script]
        run = mpirun(2, "gpuwire-run", *arguments, env={**EMULATED, "GPUWIRE_REPORT": "1"})
        self.assertEqual(run.returncode, 0, run.stderr)
        self.assertIn("path ipc: sent", run.stderr)

    def test_switches_are_set_unless_the_user_has(self):
        def switches(**given):
            others = {name: v for name, v in os.environ.items() if not name.startswith("GMX_")}
            text = output(os.path.join(BIN, "gpuwire-run"), "env", env={**others, **given})
            return dict(re.findall(r"^GMX_(\w+?)_\w+=(.*)", text, re.M))

        if not EMULATED["LD_LIBRARY_PATH"]:  # Without CUDA, a GPU pointer would crash the MPI.
            return self.assertEqual(switches(), {})
        self.assertEqual(switches(), {"FORCE": "1", "ENABLE": "1"})
        self.assertEqual(switches(GMX_FORCE_GPU_AWARE_MPI="0"), {"FORCE": "0", "ENABLE": "1"})
        self.assertEqual(switches(GMX_ENABLE_DIRECT_GPU_COMM=""), {"FORCE": "1", "ENABLE": ""})
        self.assertEqual(switches(GMX_DISABLE_DIRECT_GPU_COMM="1"), {"FORCE": "1", "DISABLE": "1"})

    def test_the_launcher_takes_no_flags(self):
        launcher = os.path.join(BIN, "gpuwire-run")
        self.assertEqual(output(launcher, "--", "echo", "-n", "a"), "a")
        run = subprocess.run([launcher, "-n", "2"], capture_output=True, text=True, check=False)
        self.assertEqual(run.returncode, 2)
        self.assertIn("unknown flag '-n'", run.stderr)

    def test_the_wrong_mpi_is_named(self):
        other = shutil.which("mpicc.mpich" if own_mpi() == "Open MPI" else "mpicc.openmpi")
        if other is None:
            self.skipTest("needs a second MPI")
        with tempfile.TemporaryDirectory() as folder:
            source = "#include <mpi.h>\nint main() { MPI_Init(0, 0); return MPI_Finalize(); }"
            output(other, "-x", "c", "-", "-o", f"{folder}/program", input=source)
            command = [os.path.join(BIN, "gpuwire-run"), f"{folder}/program"]
            run = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
        self.assertEqual(run.returncode, 1)
        self.assertIn(f"this plugin was built for {own_mpi()}", run.stderr)


if __name__ == "__main__":
    main()
