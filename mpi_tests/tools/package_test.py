"""Builds programs outside the checkout by each route that a user has, and runs them."""

import glob
import os
import shutil
import tempfile
import unittest
from pathlib import Path

from harness import BIN, EMULATED, ROOT, commit_working_tree, main, mpirun, output

BUILD = Path(BIN).parent
MPICC = os.environ["TEST_MPICC"]
MPICXX = os.environ["TEST_MPICXX"]
PATH_TAKEN = "ipc" if EMULATED["LD_LIBRARY_PATH"] else "host"


class Routes(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.top = Path(folder.name)
        self.source = shutil.copytree(Path(__file__).parent / "consumer", self.top / "source")
        for example in ["hello.c", "ring.cpp"]:
            shutil.copy(ROOT / "docs/examples" / example, self.source)
        self.out = self.top / "out"

    def launch(self, program, *flags):
        done = mpirun(2, program, *flags, env={**EMULATED, "GPUWIRE_REPORT": "1"})
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout + done.stderr

    def check_programs(self, bin_folder):
        self.assertIn(f"1048576 bytes by {PATH_TAKEN}", self.launch(self.out / "hello"))
        self.assertIn("both buffers are host memory", self.launch(self.out / "ring"))
        self.assertIn("no messages", self.launch(self.out / "plain"))  # The plugin's report.
        tool = [bin_folder / "gpuwire-pingpong", "--sizes=1M", "--iterations=1", "--compare"]
        self.assertRegex(self.launch(bin_folder / "gpuwire-run", *tool), r"1 MiB +mpi ")

    def build_with_cmake(self, prefix):
        for language in ["C", "CXX"]:  # Neither kind of project may need the other compiler.
            shutil.rmtree(self.out / "CMakeFiles", ignore_errors=True)
            (self.out / "CMakeCache.txt").unlink(missing_ok=True)
            options = [f"-DLANGUAGES={language}", f"-DCMAKE_PREFIX_PATH={prefix}"]
            output("cmake", "-S", self.source, "-B", self.out, *options)
            output("cmake", "--build", self.out)

    def build_with_pkg_config(self, prefix):
        [found] = glob.glob(f"{prefix}/**/pkgconfig", recursive=True)
        env = {**os.environ, "PKG_CONFIG_PATH": found}
        self.out.mkdir()
        programs = [(MPICC, "hello.c", ""), (MPICXX, "ring.cpp", ""), (MPICC, "plain.c", "-mpi")]
        for compiler, name, suffix in programs:
            flags = output("pkg-config", "--cflags", "--libs", f"gpuwire{suffix}", env=env).split()
            source = self.source / name
            output(compiler, source, *flags, f"-Wl,-rpath,{found}/..", "-o", self.out / source.stem)

    def pack(self, generator, pattern):
        output("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", self.top)
        [package] = self.top.glob(pattern)
        return package

    def test_a_moved_prefix_with_find_package(self):
        output("cmake", "--install", BUILD, "--prefix", self.top / "first")
        prefix = (self.top / "first").rename(self.top / "moved")
        for text in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
            self.assertNotRegex(text.read_text(), f"{ROOT}|{BUILD}|{self.top}", text)
        self.assertNotIn(str(BUILD), output("ldd", prefix / "bin/gpuwire-info"))
        self.build_with_cmake(prefix)
        self.check_programs(prefix / "bin")

    @unittest.skipUnless(shutil.which("pkg-config"), "needs pkg-config")
    def test_the_tarball_with_pkg_config(self):
        output("tar", "-C", self.top, "-xf", self.pack("TGZ", "*.tar.gz"))
        [prefix] = [path for path in self.top.glob("gpuwire-*") if path.is_dir()]
        self.build_with_pkg_config(prefix)
        self.check_programs(prefix / "bin")

    @unittest.skipUnless(shutil.which("dpkg-shlibdeps"), "needs dpkg-dev")
    def test_the_deb(self):
        package = self.pack("DEB", "*.deb")
        self.assertIn("mpi", output("dpkg-deb", "--field", package, "Depends"))
        output("dpkg-deb", "--extract", package, self.top / "root")
        self.build_with_cmake(self.top / "root/usr")
        self.check_programs(self.top / "root/usr/bin")

    @unittest.skipUnless((ROOT / ".git").exists(), "needs a git checkout")
    def test_fetch_content(self):
        origin = commit_working_tree(self.top / "origin")
        options = ["-DLANGUAGES=C;CXX", f"-DGPUWIRE_GIT={origin.as_uri()}"]
        options += [f"-DMPI_C_COMPILER={MPICC}", f"-DMPI_CXX_COMPILER={MPICXX}"]
        options += ["-DGPUWIRE_CUDA_ARCHITECTURES=80", "-DCMAKE_UNITY_BUILD=ON"]
        options += [f"-DGPUWIRE_WITH_CUDA={PATH_TAKEN == 'ipc'}"]
        options += ["-DGPUWIRE_WITH_UCX=OFF", "-DGPUWIRE_WITH_VERBS=OFF"]
        output("cmake", "-S", self.source, "-B", self.out, *options)
        output("cmake", "--build", self.out, "--parallel", os.cpu_count())
        self.check_programs(self.out / "_deps/gpuwire-build/bin")


if __name__ == "__main__":
    main()
