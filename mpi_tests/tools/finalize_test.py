"""MPI_Finalize with open contexts. Under MPICH, no thread may be in the MPI by then."""

import unittest

from harness import ROOT, main
from user_programs import GPU_INTEGERS, LIB, PLUGIN, build, is_open_mpi, library, mpi_library, run

BETWEEN_NODES = ["GPUWIRE_ALL_REMOTE=1", "GPUWIRE_TRANSPORT=mpi"]
FIXED = ("-fno-pie", "-no-pie")


def program(*flags, source="unclosed.c"):
    return build(source, f"-I{ROOT}/include", *flags, GPU_INTEGERS, LIB / "libgpuwire.so")


def callbacks(how):
    return [*BETWEEN_NODES, program(source="callbacks.c"), how]


class Finalize(unittest.TestCase):
    def expect(self, lines, *command):
        done = run(2, "env", *command)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(sorted(done.stdout.splitlines()), sorted(2 * lines))
        self.assertNotIn("MPI_Finalize may crash", done.stderr)
        return done

    def test_however_the_program_reaches_it(self):
        for flags in [
            ("-Wl,-z,lazy",),
            ("-Wl,-z,now,-z,relro", "-fno-plt"),
            (mpi_library(),),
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

    def test_contexts_that_threads_made_close_in_one_order(self):
        self.expect(["message by pinned"], *callbacks("threads"))

    def test_a_callback_may_send_to_a_rank_that_is_not_finalizing_yet(self):
        self.expect(["message by pinned"], *callbacks("late_message"))

    def test_a_callback_may_destroy_a_context(self):
        self.expect(["message by pinned"], *callbacks("destroy"))

    def test_a_callback_may_create_a_context(self):
        # MPICH never closes it, and its UCX warns of the receive that is left.
        self.expect(["message by pinned"], "UCX_LOG_LEVEL=error", *callbacks("create_context"))

    def test_only_open_mpi_lets_a_callback_create_a_queue_over_the_mpi(self):
        done = run(2, "env", *callbacks("create_queue"))
        self.assertEqual(done.returncode, 0, done.stderr)
        expected = "made" if is_open_mpi() else "before MPI_Finalize begins"
        self.assertEqual(done.stdout.count(expected), 2, done.stdout)


if __name__ == "__main__":
    main()
