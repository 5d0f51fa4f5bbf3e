# UNTESTED: this recipe has not been run by Spack. docs/install.md shows how to use it.
from spack.package import CMakePackage, CudaPackage, conflicts, depends_on, variant, version


class Gpuwire(CMakePackage, CudaPackage):  # type: ignore[misc]
    """Moves GPU memory between MPI ranks, by CUDA IPC and GPUDirect RDMA."""

    version("1.1.0")

    variant("cuda", default=True, description="Support GPU memory")
    variant("ucx", default=True, description="Build the UCX transport")
    variant("verbs", default=True, description="Build the verbs transport")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.22:", type="build")
    depends_on("mpi")
    depends_on("cuda@12:", when="+cuda")
    depends_on("ucx@1.13:", when="+ucx")
    depends_on("rdma-core@34:", when="+verbs")
    conflicts("%gcc@:11", msg="gpuwire needs the C++20 of GCC 12")

    def cmake_args(self) -> list[str]:
        arguments = [self.define("GPUWIRE_BUILD_TESTS", False)]
        for name in ["cuda", "ucx", "verbs"]:
            arguments.append(self.define_from_variant(f"GPUWIRE_WITH_{name.upper()}", name))
        if self.spec.satisfies("+cuda") and not self.spec.satisfies("cuda_arch=none"):
            generations = self.spec.variants["cuda_arch"].value
            arguments.append(self.define("GPUWIRE_CUDA_ARCHITECTURES", generations))
        return arguments
