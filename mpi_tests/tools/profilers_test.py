"""The plugin beside other PMPI tools. The programs check their bytes and their path."""

import re
import unittest
from collections import Counter
from pathlib import Path

from harness import BIN, main, output
from user_programs import GPU_INTEGERS, PLUGIN, build, is_open_mpi, library, mpi_library, run

WAIT = {"MPI_Wait:0": 4}
INIT = {"MPI_Init:0": 1}
COMMON = {
    **INIT,
    "MPI_Irecv:50000": 1,
    "MPI_Isend:50000": 1,
    "MPI_Allreduce:50000": 1,
    "MPI_Finalize:0": 1,
}
ALL = {**COMMON, **WAIT, "MPI_Startall:1": 1, "MPI_Isend:1": 1}
SUBSETS = {"-DONLY_WAIT": WAIT, "-DONLY_INIT": INIT, "-DEVERYTHING": ALL}
LIKE_DARSHAN = ("-DBY_NEXT_PMPI", "-DDEFINES_PMPI")
LAZY = "-Wl,-z,lazy"
READ_ONLY = "-Wl,-z,now,-z,relro"


def tool(*flags):
    return library("profiler.c", *flags)


def program(*flags):
    return build("exchange.c", *flags, GPU_INTEGERS)


def preloading(*libraries):
    return ["env", "LD_PRELOAD=" + ":".join(map(str, libraries))]


def either_order(profiler):
    return [preloading(profiler, PLUGIN), preloading(PLUGIN, profiler)]


def loader():
    """The program that loads MPI late, with its two libraries."""
    parts = [library("exchange.c", "-DAS_LIBRARY", f"-DCOPY={n}", GPU_INTEGERS) for n in (1, 2)]
    return [build("loader.c", "-ldl", compiler="cc"), *parts]


class Profilers(unittest.TestCase):
    def expect(self, calls, *command, names=("tool",)):
        """Each tool sees exactly these calls on each of two ranks."""
        with self.subTest(command=command):
            done = run(2, *command)
            self.assertEqual(done.returncode, 0, done.stderr)
            for name in names:
                seen = Counter(re.findall(rf"{name} saw (\S+)", done.stderr))
                self.assertEqual(dict(seen), {call: 2 * n for call, n in calls.items()})

    def test_preloaded_before_or_after_the_plugin(self):
        for subset, calls in SUBSETS.items():
            for preload in either_order(tool(subset)):
                self.expect(calls, *preload, program())

    def test_linked_before_or_after_the_plugin(self):
        for subset, calls in SUBSETS.items():
            self.expect(calls, program(tool(subset), PLUGIN))
            self.expect(calls, program(PLUGIN, tool(subset)))
            self.expect(calls, *preloading(PLUGIN), program(tool(subset)))

    def test_inside_the_program(self):
        for subset, calls in SUBSETS.items():
            inside = build("profiler.c", "-c", subset)
            self.expect(calls, *preloading(PLUGIN), program(inside))
            self.expect(calls, program(inside, PLUGIN))

    def test_inside_the_program_and_not_exported(self):
        script = Path(program().parent, "nothing.map")
        script.write_text("{ local: MPI_Wait; };")
        hidden = program(build("profiler.c", "-c", "-DONLY_WAIT"), f"-Wl,--version-script={script}")
        self.assertNotIn(" MPI_Wait\n", output("nm", "-D", hidden))
        self.expect(WAIT, *preloading(PLUGIN), hidden)
        script = Path(script.parent, "none_at_all.map")
        script.write_text("{ local: MPI_*; };")
        for strip in [(), ("-s",)]:
            whole = program(build("profiler.c", "-c"), f"-Wl,--version-script={script}", *strip)
            self.expect(ALL, *preloading(PLUGIN), whole)
        renamed = build("profiler.c", "-c", "-DONLY_WAIT", "-DFOR_LINKER_WRAP")
        self.expect(WAIT, *preloading(PLUGIN), program(renamed, "-Wl,--wrap=MPI_Wait"))

    def test_lazy_and_read_only_relocations(self):
        for flags in [(LAZY,), (READ_ONLY,), (READ_ONLY, "-fno-plt"), ("-Wl,--hash-style=sysv",)]:
            self.expect(ALL, *preloading(PLUGIN, tool(*flags)), program(*flags))

    def test_a_program_that_is_not_position_independent(self):
        fixed = ("-fno-pie", "-no-pie")
        inside = build("profiler.c", "-c", "-DBY_POINTER", *fixed)
        self.expect(ALL, *preloading(PLUGIN), program(inside, *fixed))
        self.expect(ALL, *preloading(PLUGIN, tool()), program(*fixed))

    def test_tools_that_use_dlsym(self):
        for flags in [LIKE_DARSHAN, ["-DBY_NEXT_MPI"], ["-DBY_DEFAULT"], ["-DBY_CONSTRUCTOR"]]:
            for preload in either_order(tool(*flags)):
                self.expect(ALL, *preload, program())

    def test_a_tool_of_two_libraries(self):
        front = tool("-DBY_HELPER", tool("-DAS_HELPER", '-DNAME="helper"'))
        for preload in either_order(front):
            self.expect(ALL, *preload, program(), names=["tool", "helper"])

    def test_two_tools_in_a_chain(self):
        first, second = tool("-DBY_NEXT_MPI", '-DNAME="first"'), tool('-DNAME="second"')
        for order in [(first, second, PLUGIN), (first, PLUGIN, second), (PLUGIN, first, second)]:
            self.expect(ALL, *preloading(*order), program(), names=["first", "second"])

    def test_libraries_that_are_loaded_before_and_after_mpi_init(self):
        for preload in either_order(tool()):
            self.expect(ALL, *preload, *loader())

    def test_a_tool_that_comes_too_late_is_named(self):
        done = run(2, *preloading(PLUGIN), *loader(), tool())
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertRegex(done.stderr, f"{tool()} wraps MPI calls .* Add it to LD_PRELOAD")

    def test_a_tool_that_is_linked_after_the_mpi_stays_idle(self):
        self.expect({}, *preloading(PLUGIN), program(mpi_library(), tool()))

    def test_a_program_may_complete_any_request_through_pmpi(self):
        for flags in [(), ("-fno-pie", "-no-pie")]:
            self.expect({}, *preloading(PLUGIN), build("completion.c", *flags, GPU_INTEGERS))
        in_a_library = library("completion.c", GPU_INTEGERS)
        self.expect({}, *preloading(PLUGIN), build(in_a_library))

    def test_other_pmpi_calls_and_the_handle_of_the_mpi_reach_the_bare_mpi(self):
        self.expect({}, *preloading(PLUGIN), build("control.c"))
        self.expect({}, *preloading(PLUGIN, tool("-DONLY_WAIT")), build("control.c"))

    def test_fortran(self):
        programs = [Path(BIN, f"fortran_{binding}") for binding in ("mpif_h", "mpi", "mpi_f08")]
        if not programs[0].exists():
            self.skipTest("needs Fortran")
        calls = {**COMMON, "MPI_Waitall:2": 1}
        for preload in either_order(tool("-DONLY_FORTRAN")):
            self.expect({"MPI_Waitall:2": 1}, *preload, programs[0])
        for fortran in programs:
            for preload in either_order(tool(*LIKE_DARSHAN)):
                self.expect(calls, *preload, fortran)
        # Open MPI's bindings call PMPI, so they pass a tool for C by, with us or without.
        for preload in either_order(tool()):
            self.expect({} if is_open_mpi() else calls, *preload, programs[0])


if __name__ == "__main__":
    main()
