# What the Python package knows of its build. pip copies the package itself.
file(GENERATE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/_build.py CONTENT "VERSION = '${PROJECT_VERSION}'
HAS_CUDA = $<IF:$<BOOL:${GPUWIRE_HAVE_CUDA}>,True,False>
MPI = '$<IF:$<BOOL:${GPUWIRE_MPI_IS_OPEN_MPI}>,Open MPI,MPICH>'
MPICC = r\"\"\"${MPI_C_COMPILER}\"\"\"
")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION ${SKBUILD_PLATLIB_DIR}/gpuwire)
