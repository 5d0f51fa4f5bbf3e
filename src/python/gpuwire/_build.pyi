# CMake writes this module.
VERSION: str
HAS_CUDA: bool
MPI: str
MPICC: str
