"""MPI_Finalize with open contexts. Under MPICH, no thread may be in the MPI by then."""

import re
import unittest

from harness import ROOT, main, output
from user_programs import GPU_INTEGERS, LIB, PLUGIN, build, library, run

BETWEEN_NODES = ["GPUWIRE_ALL_REMOTE=1", "GPUWIRE_TRANSPORT=mpi"]
FIXED = ("-fno-pie", "-no-pie")


def program(*flags):
    return build("unclosed.c", f"-I{ROOT}/include", *flags, GPU_INTEGERS, LIB / "libgpuwire.so")


class Finalize(unittest.TestCase):
    def expect(self, lines, *command):
        done = run(2, "env", *command)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(sorted(done.stdout.splitlines()), sorted(2 * lines))
        self.assertNotIn("MPI_Finalize may crash", done.stderr)
        return done

    def test_however_the_program_reaches_it(self):
        mpi = re.search(r"libmpi\S* => (\S+)", output("ldd", PLUGIN)).group(1)
        for flags in [
            ("-Wl,-z,lazy",),
            ("-Wl,-z,now,-z,relro", "-fno-plt"),
            (mpi,),
            ("-DFINALIZE=PMPI_Finalize",),
            ("-DFINALIZE=(int (*volatile)(void)){PMPI_Finalize}", *FIXED, "-Wl,-z,now"),
            ('-DFINALIZE=((int (*)(void))dlsym(RTLD_NEXT, "MPI_Finalize"))',),
        ]:
            with self.subTest(flags=flags):
                self.expect(["message by ipc"], program(*flags))

    def test_a_profiler_sees_it_once(self):
        for flags in [(), ("-DBY_NEXT_PMPI", "-DDEFINES_PMPI")]:
            for more in ["", f":{PLUGIN}"]:
                with self.subTest(flags=flags, more=more):
                    preload = f"LD_PRELOAD={library('profiler.c', *flags)}{more}"
                    done = self.expect(["message by ipc"], preload, program())
                    self.assertEqual(done.stderr.count("tool saw MPI_Finalize"), 2)

    def test_an_unfinished_step_on_a_stream_arrives(self):
        for path, settings in [("ipc", []), ("pinned", BETWEEN_NODES)]:
            for preload in ["", PLUGIN]:
                with self.subTest(path=path, preload=preload):
                    lines = [f"message by {path}", f"queue by {path}"]
                    self.expect(lines, f"LD_PRELOAD={preload}", *settings, program(), "queue")


if __name__ == "__main__":
    main()
