find_package(GTest QUIET)
gpuwire_summary(GoogleTest "${GTest_FOUND}" "found" "There are no tests; install libgtest-dev.")
if(NOT GTest_FOUND)
  return()
endif()
find_package(Python3 COMPONENTS Interpreter)
include(Suites.cmake)

if(GPUWIRE_HAVE_CUDA)
  # Named as the driver is, so that the library loads it unchanged.
  add_library(emulated_gpu SHARED
    doubles/gpu/contexts.cpp doubles/gpu/kernels.cpp doubles/gpu/memory.cpp doubles/gpu/streams.cpp)
  target_include_directories(emulated_gpu PRIVATE . ../src)
  target_include_directories(emulated_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(emulated_gpu PRIVATE -O2 -fno-strict-aliasing)
  set_target_properties(emulated_gpu PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${emulated_gpu_dir})
endif()

# The tests take far longer to optimize than to run.
add_compile_options(-O0)

add_executable(unit_tests unit/route_test.cpp unit/settings_test.cpp)
target_link_libraries(unit_tests PRIVATE gpuwire_core GTest::gtest_main)
add_test(NAME unit COMMAND unit_tests)

add_library(test_support STATIC support/main.cpp support/setups.cpp support/support.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC gpuwire_tool_support GTest::gtest)

add_executable(library_tests
  api/bad_input_test.cpp api/cache_test.cpp api/lifetime_test.cpp
  conformance/traffic_test.cpp conformance/transfer_test.cpp conformance/ucx_gpu_test.cpp)
target_link_libraries(library_tests PRIVATE test_support)

gpuwire_suite(api library_tests RANKS 2 FILTER "-All/*:Lifetime.*")
gpuwire_suite(lifetime library_tests RANKS 2 FILTER "Lifetime.*" ENV TEST_PICKS_GPU=1)
gpuwire_suite(transfer library_tests RANKS 2 FILTER "All/Transfer.*-*Huge*")
gpuwire_suite(huge library_tests RANKS 2 FILTER "*Huge*/ipc:*Huge*/shm:*Huge*/mpi_pinned")
gpuwire_suite(traffic library_tests RANKS 2 3 8 FILTER "All/Traffic.*")
gpuwire_tool_test(pingpong)
