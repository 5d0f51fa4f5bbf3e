# What the Python package knows of its build. pip copies the package itself.
file(GENERATE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/build.json CONTENT "{
  \"version\": \"${PROJECT_VERSION}\",
  \"cuda\": $<IF:$<BOOL:${GPUWIRE_HAVE_CUDA}>,true,false>,
  \"mpi\": \"$<IF:$<BOOL:${GPUWIRE_MPI_IS_OPEN_MPI}>,Open MPI,MPICH>\",
  \"mpicc\": \"${MPI_C_COMPILER}\"
}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/build.json DESTINATION ${SKBUILD_PLATLIB_DIR}/gpuwire)
