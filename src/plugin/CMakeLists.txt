add_library(gpuwire_mpi SHARED
  collectives.cpp communicators.cpp completion.cpp errors.cpp exceptions.cpp file_io.cpp host_buffer.cpp
  host_recv.cpp local.cpp mixed_requests.cpp neighbors.cpp one_sided.cpp partitioned.cpp
  persistent_collectives.cpp plugin.cpp point_to_point.cpp probe.cpp receiving.cpp
  refused.cpp requests.cpp sending.cpp startup.cpp teams.cpp type_prefix.cpp windows.cpp)
# The plugin's place in the process.
target_sources(gpuwire_mpi PRIVATE interposition.cpp spawn.cpp tool_dlsym.cpp)
set_source_files_properties(tool_dlsym.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O2;-foptimize-sibling-calls;-fno-sanitize=all")
add_library(gpuwire::mpi ALIAS gpuwire_mpi)
target_link_libraries(gpuwire_mpi PUBLIC $<BUILD_INTERFACE:MPI::MPI_C> PRIVATE gpuwire_core)
# Hidden visibility alone would still export the standard library's templates.
target_link_options(gpuwire_mpi PRIVATE
  LINKER:--as-needed LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# A wrapper that calls another must not pass through a profiler.
target_link_options(gpuwire_mpi PRIVATE LINKER:-Bsymbolic-functions)
target_include_directories(gpuwire_mpi PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# A Fortran program names no symbol of the plugin, and the linker would drop it.
target_link_options(gpuwire_mpi INTERFACE LINKER:--no-as-needed)
set_target_properties(gpuwire_mpi PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} EXPORT_NAME mpi)

set(GPUWIRE_CUDA_AWARE_CFLAGS "" CACHE INTERNAL "")
if(GPUWIRE_HAVE_CUDA)
  # Open MPI defines this macro in mpi-ext.h; other MPIs do not define it at all.
  if(GPUWIRE_MPI_IS_OPEN_MPI)
    target_include_directories(gpuwire_mpi INTERFACE
      $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/gpuwire/cuda_aware>
      $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/gpuwire/cuda_aware>)
    set(GPUWIRE_CUDA_AWARE_CFLAGS "-I\${includedir}/gpuwire/cuda_aware" CACHE INTERNAL "")
  else()
    target_compile_definitions(gpuwire_mpi INTERFACE MPIX_CUDA_AWARE_SUPPORT=1)
    set(GPUWIRE_CUDA_AWARE_CFLAGS -DMPIX_CUDA_AWARE_SUPPORT=1 CACHE INTERNAL "")
  endif()
endif()

configure_file(gpuwire-run ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/gpuwire-run @ONLY)
