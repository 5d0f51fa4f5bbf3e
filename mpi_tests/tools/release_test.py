"""What a release promises: its exported names, its layers, and a manual whose code is compiled."""

import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from harness import BIN, main, output

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIB = Path(BIN).parent / "lib"
OF_THE_PLUGIN = {"gpuwire_mpi_counter_name", "gpuwire_mpi_get_counter"}


def exports(library):
    return set(output("nm", "-D", "--defined-only", "--format=just-symbols", library).split())


def listed(name):
    return set(re.sub("#.*", "", (HERE / "exports" / f"{name}.txt").read_text()).split())


def lines_of(text):
    return "\n".join(line.strip() for line in text.splitlines())


class Exports(unittest.TestCase):
    def test_the_library(self):
        release = (LIB / "libgpuwire.so").resolve().name.removeprefix("libgpuwire.so.")
        private = f"GPUWIRE_PRIVATE_{release}"
        names = {name for name in exports(LIB / "libgpuwire.so") if not name.endswith(private)}
        public = {f"{name}@@GPUWIRE_1" for name in listed("libgpuwire")}
        self.assertEqual(names, public | {"GPUWIRE_1"})

    def test_the_headers_declare_just_that(self):
        headers = "".join(path.read_text() for path in (ROOT / "include/gpuwire").glob("*.h"))
        declared = set(re.findall(r"\b(gpuwire_\w+)\(", headers))
        self.assertEqual(declared, listed("libgpuwire") | OF_THE_PLUGIN)

    def test_the_plugin(self):
        plugin = LIB / "libgpuwire_mpi.so"
        mpis = re.findall(r"libmpi\S* => (\S+)", output("ldd", plugin))
        of_the_mpi = set().union(*map(exports, mpis))
        own = OF_THE_PLUGIN | {"MPIX_Query_cuda_support"}
        wanted = {name for name in listed("libgpuwire_mpi") if f"P{name}" in of_the_mpi}
        self.assertIn("MPI_Send", wanted)
        self.assertEqual(exports(plugin), wanted | own)

    def test_the_plugin_loads_without_open_mpi_4s_extensions(self):
        imports = output("nm", "-D", "--undefined-only", LIB / "libgpuwire_mpi.so")
        self.assertIn(" U PMPI_Send\n", imports)
        self.assertNotRegex(imports, r" U PMPIX_\w+_init")

    def test_dlopen_has_room_for_the_thread_local_storage(self):
        """The C library keeps under 2 KiB for all that a process will load."""
        for name in ["libgpuwire", "libgpuwire_mpi"]:
            headers = output("readelf", "--segments", "--wide", LIB / f"{name}.so")
            self.assertLess(int(re.search(r" TLS +(\S+ +){5}", headers)[1], 16), 256, name)

    def test_sonames(self):
        for name in ["libgpuwire", "libgpuwire_mpi"]:
            self.assertIn(f"soname: [{name}.so.1]", output("readelf", "-d", LIB / f"{name}.so"))


class Layers(unittest.TestCase):
    def test_the_check_finds_an_upward_include_and_a_stray_header(self):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            shutil.copytree(ROOT / "docs", root / "docs")
            (root / "src/memory").mkdir(parents=True)
            includes = ['"base/log.hpp"', '"p2p/send.hpp"', "<cuda.h>"]
            (root / "src/memory/a.cpp").write_text("".join(f"#include {i}\n" for i in includes))
            command = [sys.executable, ROOT / "scripts/check_layers.py", root]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(run.returncode, 1)
        self.assertRegex(run.stderr, r"^.*p2p/send.hpp.*\n.*cuda.h\n$")


class Manual(unittest.TestCase):
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]

    def test_code_comes_from_the_examples(self):
        examples = lines_of("".join(p.read_text() for p in (ROOT / "docs/examples").iterdir()))
        pattern = re.compile(r"^```(?:c|cpp|fortran|python)\n(.*?)^```", re.S | re.M)
        blocks = [block for page in self.pages for block in pattern.findall(page.read_text())]
        self.assertGreater(len(blocks), 3)
        for paragraph in "\n".join(blocks).split("\n\n"):
            self.assertTrue(lines_of(paragraph) in examples, paragraph)

    def test_the_files_that_it_names_exist(self):
        text = "".join(page.read_text() for page in self.pages)
        names = re.findall(r"`((?:src|mpi_tests|scripts|cmake)/[\w./]*)`", text)
        self.assertIn("src/p2p/send.cpp", names)
        self.assertEqual([name for name in names if not (ROOT / name).exists()], [])

    def test_links_lead_somewhere(self):
        for page in self.pages:
            for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
                target = page.parent / name if name else page
                self.assertTrue(target.exists(), f"{page}: {name}")
                if anchor:
                    heading = "^#+ " + anchor.replace("-", r"\W+") + "$"
                    self.assertRegex(target.read_text(), re.compile(heading, re.I | re.M))


if __name__ == "__main__":
    main()
