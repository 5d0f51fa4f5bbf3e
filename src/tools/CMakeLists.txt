# It has the pure parts of gpuwire-info too, for the unit tests.
add_library(gpuwire_tool_support STATIC common/pattern.cpp common/timing.cpp common/tool.cpp
  info/output.cpp info/privacy.cpp info/results.cpp info/sampling.cpp)
target_link_libraries(gpuwire_tool_support PUBLIC gpuwire gpuwire_core)
if(GPUWIRE_SANITIZE) # Unoptimized, its loops would take much of the tests' time.
  set_source_files_properties(common/pattern.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()

add_executable(gpuwire-pingpong
  pingpong/bench.cpp pingpong/main.cpp pingpong/methods.cpp pingpong/options.cpp
  pingpong/output.cpp pingpong/route_taken.cpp pingpong/summary.cpp)
target_link_libraries(gpuwire-pingpong PRIVATE gpuwire_tool_support)

add_executable(gpuwire-info
  info/check.cpp info/gather.cpp info/main.cpp info/report.cpp info/survey.cpp info/trial.cpp)
target_link_libraries(gpuwire-info PRIVATE gpuwire_tool_support)
target_compile_definitions(gpuwire-info PRIVATE GPUWIRE_VERSION_TEXT="${PROJECT_VERSION}")

if(GPUWIRE_BUILD_CUDA_PROGRAMS)
  add_library(gpuwire_bench_support STATIC bench/kernels.cu bench/stream_timing.cpp)
  target_link_libraries(gpuwire_bench_support PUBLIC gpuwire_tool_support)
  add_executable(gpuwire-bench
    bench/collectives.cpp bench/exchanges.cpp
    bench/main.cpp bench/host.cpp bench/messages.cpp bench/steps.cpp bench/streams.cpp)
  target_link_libraries(gpuwire-bench PRIVATE gpuwire_bench_support)
  set(programs gpuwire_bench_support gpuwire-bench heat pipeline plain_mpi)

  # The same cases through other libraries, for scripts/benchmark.
  set(GPUWIRE_BENCH_NCCL "" CACHE PATH "The prefix of an NCCL to compare with")
  set(GPUWIRE_BENCH_NVSHMEM "" CACHE PATH "The prefix of an NVSHMEM to compare with")
  set(nccl_libraries libnccl.so.2)
  set(nvshmem_libraries libnvshmem_host.so.3 libnvshmem_device.a)
  foreach(peer nccl nvshmem)
    string(TOUPPER GPUWIRE_BENCH_${peer} prefix)
    if(${prefix})
      add_executable(gpuwire-bench-${peer} bench/${peer}.cu)
      list(TRANSFORM ${peer}_libraries PREPEND ${${prefix}}/lib/)
      target_include_directories(gpuwire-bench-${peer} SYSTEM PRIVATE ${${prefix}}/include)
      target_link_libraries(gpuwire-bench-${peer} PRIVATE gpuwire_bench_support ${${peer}_libraries})
      set_target_properties(gpuwire-bench-${peer} PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
      list(APPEND programs gpuwire-bench-${peer})
    endif()
  endforeach()

  foreach(example heat pipeline)
    add_executable(${example} ${PROJECT_SOURCE_DIR}/docs/examples/${example}.cu)
    target_link_libraries(${example} PRIVATE gpuwire::gpuwire)
  endforeach()
  add_executable(plain_mpi ${PROJECT_SOURCE_DIR}/docs/examples/plain_mpi.cu)
  target_link_libraries(plain_mpi PRIVATE MPI::MPI_CXX)
  set_target_properties(${programs} PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE OFF)
  if(SKBUILD) # pip installs no example.
    set_target_properties(heat pipeline plain_mpi PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endif()
