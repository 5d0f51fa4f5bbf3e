include(Suites.cmake)
find_package(GTest QUIET)
gpuwire_test_dependency(GoogleTest "${GTest_FOUND}" "There are no tests; install libgtest-dev.")
if(NOT GTest_FOUND)
  return()
endif()
find_package(Python3 QUIET COMPONENTS Interpreter)
gpuwire_test_dependency(Python "${Python3_FOUND}" "The tools are not tested; install python3.")

include(Doubles.cmake)

# The tests take far longer to optimize than to run.
add_compile_options($<$<NOT:$<COMPILE_LANGUAGE:CUDA>>:-O0>)

add_executable(unit_tests
  unit/active_messages_test.cpp unit/algorithms_test.cpp unit/combine_test.cpp unit/containers_test.cpp
  unit/eager_test.cpp unit/host_memory_test.cpp unit/proxy_test.cpp unit/rendezvous_test.cpp unit/route_test.cpp
  unit/settings_test.cpp unit/site_check_test.cpp unit/stay_predictor_test.cpp unit/two_workers.cpp
  doubles/in_process/network.cpp support/support.cpp)
target_include_directories(unit_tests PRIVATE .)
target_link_libraries(unit_tests PRIVATE gpuwire_tool_support GTest::gtest_main)
target_compile_definitions(unit_tests PRIVATE SETTINGS_PAGE="${PROJECT_SOURCE_DIR}/docs/settings.md")
add_test(NAME unit COMMAND unit_tests)
if(GPUWIRE_HAVE_CUDA)
  set_tests_properties(unit PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED
    ENVIRONMENT "${test_environment}"
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${emulated_gpu_dir})
endif()

add_library(test_support STATIC support/main.cpp support/nodes.cpp support/random_collective.cpp
  support/random_type.cpp support/setups.cpp support/support.cpp doubles/nodes/split_type.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC gpuwire_tool_support GTest::gtest)

add_executable(library_tests
  api/bad_input_test.cpp api/cache_test.cpp api/lifetime_test.cpp
  conformance/collective_test.cpp conformance/datatype_test.cpp conformance/endpoint_test.cpp
  conformance/traffic_test.cpp conformance/transfer_test.cpp verbs/hca_test.cpp
  verbs/machine_test.cpp verbs/ports_test.cpp)
target_link_libraries(library_tests PRIVATE test_support)

# The setups that need an HCA. A machine with a real GPU may also lack UCX.
set(missing_setups */verbs_* */ucx_rdma)
if(NOT GPUWIRE_HAVE_UCX)
  list(APPEND missing_setups */ucx_pinned)
endif()
set(over_all_setups SKIPS ${missing_setups} GPU_SKIPS */ucx_pinned)

if(GPUWIRE_HAVE_CUDA)
  target_sources(library_tests PRIVATE conformance/channel_test.cpp conformance/graph_test.cpp
    conformance/proxy_test.cpp conformance/stream_test.cpp)
  gpuwire_suite(proxy library_tests RANKS 2 FILTER "ProxyThread.*")
  gpuwire_suite(streams library_tests RANKS 2 4 FILTER "All/Streams.*" ${over_all_setups})

  add_executable(lost_rank tools/lost_rank.cpp)
  target_include_directories(lost_rank PRIVATE .)
  target_link_libraries(lost_rank PRIVATE gpuwire_tool_support GTest::gtest)
  set(ended "[^\n]*the process of rank 1 has ended.\n")
  foreach(device emulated gpu)
    add_test(NAME ${device}.lost_rank.2 COMMAND ${launcher} 2 $<TARGET_FILE:lost_rank>)
    set_tests_properties(${device}.lost_rank.2 PROPERTIES
      TIMEOUT 50 RESOURCE_LOCK ${device} ENVIRONMENT "${test_environment}"
      PASS_REGULAR_EXPRESSION "queue:${ended}plan:${ended}reducer:${ended}channel:${ended}")
  endforeach()
  set_tests_properties(gpu.lost_rank.2 PROPERTIES SKIP_REGULAR_EXPRESSION "there is no GPU")
  set_tests_properties(emulated.lost_rank.2 PROPERTIES ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:${emulated_gpu_dir};CUDA_VISIBLE_DEVICES=unset:")
endif()
if(GPUWIRE_BUILD_CUDA_PROGRAMS)
  add_executable(device_tests conformance/device_kernels.cu conformance/device_test.cpp)
  target_link_libraries(device_tests PRIVATE test_support)
  set_target_properties(device_tests PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE OFF)
  gpuwire_suite(device device_tests REAL RANKS 2 3 FILTER "*" ${over_all_setups})
  if(GPUWIRE_HAVE_VERBS)
    # The software HCA copies on a stream, which must not share a hardware queue with the kernels.
    gpuwire_suite(device_over_verbs device_tests SOFT_HCA REAL RANKS 2 FILTER "*/verbs_*"
      ENV CUDA_DEVICE_MAX_CONNECTIONS=32)
  endif()
  add_test(NAME gpu.heat.4
    COMMAND ${launcher} 4 ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/gpuwire-run $<TARGET_FILE:heat> 24 20)
  add_test(NAME gpu.pipeline.3 COMMAND ${launcher} 3 $<TARGET_FILE:pipeline>)
  add_test(NAME gpu.plain_mpi.3
    COMMAND ${launcher} 3 ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/gpuwire-run $<TARGET_FILE:plain_mpi>)
  set_tests_properties(gpu.heat.4 gpu.pipeline.3 gpu.plain_mpi.3 PROPERTIES
    TIMEOUT 300 SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu ENVIRONMENT "${test_environment}")
endif()
gpuwire_suite(api library_tests RANKS 2 FILTER "-All/*:Lifetime.*:Hca.*:Machine.*:Ports*:ProxyThread.*:Scaling.*"
  GPU_SKIPS "needs the emulated GPU")
gpuwire_suite(lifetime library_tests NEEDS_GPU RANKS 2 FILTER "Lifetime.*" ENV TEST_PICKS_GPU=1
  GPU_SKIPS "needs the emulated GPU")
gpuwire_suite(transfer library_tests RANKS 2 FILTER "All/Transfer.*:All/Datatypes.*-*Huge*"
  ${over_all_setups} GPU_SKIPS "needs two GPUs")
set(missing_media */verbs_* */ucx_device)
if(NOT GPUWIRE_HAVE_UCX)
  list(APPEND missing_media */ucx_pageable)
endif()
gpuwire_suite(endpoints library_tests RANKS 2 FILTER "All/EndpointOps.*"
  SKIPS ${missing_media} GPU_SKIPS */ucx_pageable)
gpuwire_suite(huge library_tests RANKS 2 FILTER "*HugeMessage*/mpi_pinned")
gpuwire_suite(huge_in_node library_tests REAL RANKS 2 FILTER "*HugeMessage*/ipc:*HugeMessage*/shm")
gpuwire_suite(huge_collectives library_tests REAL RANKS 2 FILTER "*HugeCollectives*/ipc*:*HugeCollectives*/shm")
gpuwire_suite(traffic library_tests RANKS 2 3 8 FILTER "All/Traffic.*" ${over_all_setups})
gpuwire_suite(collectives library_tests RANKS 3 FILTER "All/Collectives.*:DirectAlgorithm.*" ${over_all_setups})
gpuwire_suite(collectives library_tests RANKS 9 FILTER "All/Collectives.*/mpi_pinned")
gpuwire_tool_test(pingpong)
gpuwire_tool_test(info)
if(Python3_FOUND)
  set_property(TEST tools.info APPEND PROPERTY ENVIRONMENT TEST_SPLIT_NODES=$<TARGET_FILE:split_nodes>)
endif()
gpuwire_tool_test(machines)

add_executable(plugin_tests
  plugin/collective_test.cpp plugin/gpu_collective_test.cpp
  plugin/neighbor_test.cpp plugin/other_calls_test.cpp plugin/point_to_point_test.cpp plugin/route_test.cpp)
target_link_libraries(plugin_tests PRIVATE gpuwire::mpi test_support)
gpuwire_suite(plugin plugin_tests RANKS 2 FILTER "*")
gpuwire_suite(plugin_single_threaded plugin_tests RANKS 2 FILTER "-*/Collective.*" ENV TEST_SINGLE_THREADED=1
  SKIPS "needs MPI_THREAD_MULTIPLE")
gpuwire_suite(plugin_collectives plugin_tests RANKS 1 FILTER "*/Collective.*:GpuCollective.Random*"
  SKIPS "needs two ranks")
gpuwire_suite(plugin_collectives plugin_tests RANKS 5 FILTER "*/Collective.*:GpuCollective.Random*:Routes.*")
gpuwire_suite(plugin_collectives plugin_tests RANKS 9 FILTER "GpuCollective.*")
gpuwire_suite(plugin_over_mpi plugin_tests NEEDS_GPU RANKS 2 FILTER "*"
  ENV GPUWIRE_ALL_REMOTE=1 GPUWIRE_TRANSPORT=mpi TEST_ROUTE_BETWEEN_NODES=pinned/mpi)
include(Windows.cmake)
include(Staging.cmake)
include(PmlUcx.cmake)
include(Ucx.cmake)
include(HostPrograms.cmake)
gpuwire_tool_test(plugin SKIPS "needs an mpi4py for this MPI" "needs a second MPI")

include(Dual.cmake)
include(Node.cmake)

add_executable(soak_tests soak/soak_test.cpp)
target_link_libraries(soak_tests PRIVATE gpuwire::mpi test_support)
gpuwire_suite(soak soak_tests RANKS 8 FILTER "Soak.*")
gpuwire_suite(leaks soak_tests RANKS 2 FILTER "Leaks.*")

add_executable(late_rank tools/late_rank.cpp)
target_link_libraries(late_rank PRIVATE gpuwire::mpi gpuwire_core)
if(GPUWIRE_HAVE_CUDA)
  gpuwire_tool_test(diagnosis SKIPS "needs NVTX")
endif()
gpuwire_tool_test(release)
if(GPUWIRE_INSTALL AND PROJECT_IS_TOP_LEVEL)
  gpuwire_tool_test(package SKIPS "needs pkg-config" "needs dpkg-dev" "needs a git checkout")
endif()
add_subdirectory(fuzz)

if(GPUWIRE_HAVE_CUDA)
  add_library(gpu_integers SHARED plugin/gpu_integers.cpp)
  target_link_libraries(gpu_integers PRIVATE gpuwire_core)
  include(Fortran.cmake)
  gpuwire_tool_test(profilers SKIPS "needs Fortran")
  gpuwire_tool_test(surroundings)
  gpuwire_tool_test(finalize)
endif()

if(GPUWIRE_HAVE_VERBS)
  gpuwire_suite(hca library_tests SOFT_HCA NEEDS_GPU RANKS 2 FILTER "Hca.*")
  gpuwire_suite(ports library_tests SOFT_HCA EMULATED RANKS 2 FILTER "Ports*")
  gpuwire_suite(verbs_transfer library_tests SOFT_HCA RANKS 2 FILTER "All/*/verbs_*-*Huge*:*Streams*rdma"
    GPU_SKIPS "needs two GPUs")
  # The software HCA reaches GPU memory through a stream, which a real GPU may put behind a wait.
  gpuwire_suite(verbs_streams library_tests SOFT_HCA EMULATED RANKS 2 FILTER "All/Streams.*/verbs_*"
    ENV TEST_SINGLE_THREADED=1)
  gpuwire_suite(verbs_traffic library_tests SOFT_HCA RANKS 5 FILTER "All/Traffic.*/verbs_*")
  gpuwire_suite(scaling library_tests SOFT_HCA NO_GPU RANKS 8 64 FILTER "Scaling.*")
  gpuwire_suite(plugin_over_verbs plugin_tests SOFT_HCA NEEDS_GPU RANKS 2 FILTER "*"
    ENV GPUWIRE_ALL_REMOTE=1 TEST_ROUTE_BETWEEN_NODES=rdma/verbs)

  # The ipc setup has no settings, so each peer takes the route that a user would get.
  set(two_nodes SOFT_HCA RANKS 4 ENV TEST_RANKS_PER_NODE=2 TEST_ROUTE_BETWEEN_NODES=rdma/verbs)
  gpuwire_suite(two_nodes library_tests ${two_nodes} FILTER "All/Traffic.*/ipc:All/Collectives.*/ipc")
  gpuwire_suite(two_nodes_streams library_tests EMULATED ${two_nodes} FILTER "All/Streams.*/ipc")
  gpuwire_suite(two_nodes_plugin plugin_tests ${two_nodes} FILTER "Routes.*:GpuCollective.*:All/Collective.*")

  add_executable(paced_link verbs/paced_link.cpp)
  target_include_directories(paced_link PRIVATE .)
  target_link_libraries(paced_link PRIVATE gpuwire_tool_support)
  add_executable(wire_up verbs/wire_up.cpp)
  target_link_libraries(wire_up PRIVATE gpuwire)
  add_executable(link_down verbs/link_down.cpp)
  target_link_libraries(link_down PRIVATE gpuwire)
endif()

option(GPUWIRE_TEST_PIP "Also test pip install; needs PyPI, CUDA, and Debian's Open MPI and MPICH" OFF)
if(GPUWIRE_TEST_PIP)
  gpuwire_tool_test(pip)
  set_tests_properties(tools.pip PROPERTIES TIMEOUT 900 COST 1000)
endif()

option(GPUWIRE_TEST_SOFTROCE "Also test on kernel verbs in QEMU guests; needs root on Debian" OFF)
if(GPUWIRE_TEST_SOFTROCE)
  add_test(NAME softroce
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/softroce/cluster ${CMAKE_CURRENT_SOURCE_DIR}/verbs/softroce.sh
            test ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${emulated_gpu_dir} ${peer_memory_dir})
  set_tests_properties(softroce PROPERTIES TIMEOUT 700 RUN_SERIAL ON)
endif()
