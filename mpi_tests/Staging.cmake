# Communicators, collectives on host memory, and the calls that are staged through the host.
add_executable(staging_tests plugin/communicator_test.cpp plugin/staging_test.cpp)
target_link_libraries(staging_tests PRIVATE gpuwire::mpi test_support)
gpuwire_suite(communicators staging_tests RANKS 3 FILTER "Communicators.*:HostCollectives.*")
gpuwire_suite(staging staging_tests NEEDS_GPU RANKS 2 FILTER "Staged.*"
  GPU_SKIPS "needs the emulated GPU")
set(all_staged ENV GPUWIRE_GPU_COLLECTIVES=off)
gpuwire_suite(staging_collectives staging_tests NEEDS_GPU RANKS 2 FILTER "StagedCollectives.*" ${all_staged})
gpuwire_suite(staging_strict staging_tests NEEDS_GPU RANKS 2 FILTER "Strict.*" ENV GPUWIRE_STRICT=1)
gpuwire_suite(huge_staging staging_tests EMULATED RANKS 1 FILTER "HugeStaged.*" ${all_staged})
gpuwire_suite(huge_staging staging_tests EMULATED RANKS 2 FILTER "HugeStagedBlock.*" ${all_staged})
if(GPUWIRE_HAVE_CUDA)
  gpuwire_tool_test(staging)
endif()
