# The plugin under each of MPI's Fortran bindings, where there is a compiler for them.
include(CheckLanguage)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
  enable_language(Fortran)
  # The wrapper beside the C one belongs to the same MPI.
  string(REGEX REPLACE "mpicc([^/]*)$" "mpif90\\1" wrapper "${MPI_C_COMPILER}")
  set(MPI_Fortran_COMPILER ${wrapper} CACHE FILEPATH "")
  find_package(MPI QUIET COMPONENTS Fortran)
endif()
gpuwire_test_dependency(Fortran "${MPI_Fortran_FOUND}"
  "The Fortran bindings are not tested; install gfortran and the MPI's mpif90.")
if(NOT MPI_Fortran_FOUND)
  return()
endif()

foreach(binding mpif_h mpi mpi_f08)
  string(TOUPPER USE_${binding} macro)
  add_executable(fortran_${binding} plugin/exchange.F90)
  target_compile_definitions(fortran_${binding} PRIVATE ${macro})
  # Without interfaces, MPI_IN_PLACE and an array are different types for one argument.
  target_compile_options(fortran_${binding} PRIVATE
    "$<$<Fortran_COMPILER_ID:GNU>:-fallow-argument-mismatch;-w>")
  target_link_libraries(fortran_${binding} PRIVATE gpuwire::mpi gpu_integers MPI::MPI_Fortran)
  gpuwire_suite(fortran_${binding} fortran_${binding} EMULATED RANKS 2)
endforeach()

# Without a compiler that offloads, the example's arrays stay on the host.
add_executable(fortran_ring ${PROJECT_SOURCE_DIR}/docs/examples/ring.f90)
target_compile_options(fortran_ring PRIVATE $<$<Fortran_COMPILER_ID:GNU>:-fopenacc>)
target_link_options(fortran_ring PRIVATE $<$<Fortran_COMPILER_ID:GNU>:-fopenacc>)
target_link_libraries(fortran_ring PRIVATE gpuwire::mpi MPI::MPI_Fortran)
gpuwire_suite(fortran_ring fortran_ring NO_GPU RANKS 2)
