# One-sided and partitioned calls.
add_executable(window_tests plugin/window_test.cpp)
target_link_libraries(window_tests PRIVATE gpuwire::mpi test_support)

# Open MPI 4 has two components for windows: pt2pt without threads, and rdma with this setting.
set(osc_rdma OMPI_MCA_btl_vader_single_copy_mechanism=emulated)
gpuwire_suite(windows window_tests NEEDS_GPU RANKS 2 5 FILTER "*" ENV ${osc_rdma})
gpuwire_suite(windows_single_threaded window_tests NEEDS_GPU RANKS 1 3 9 FILTER "Both/*"
  ENV TEST_SINGLE_THREADED=1)
gpuwire_suite(windows_over_mpi window_tests NEEDS_GPU RANKS 2 FILTER "Both/*"
  ENV ${osc_rdma} GPUWIRE_ALL_REMOTE=1 GPUWIRE_TRANSPORT=mpi TEST_ROUTE_BETWEEN_NODES=pinned/mpi)
if(GPUWIRE_HAVE_VERBS)
  set(over_verbs ${osc_rdma} TEST_ROUTE_BETWEEN_NODES=rdma/verbs)
  gpuwire_suite(windows_over_verbs window_tests SOFT_HCA NEEDS_GPU RANKS 2 FILTER "Both/*"
    ENV ${over_verbs} GPUWIRE_ALL_REMOTE=1)
  gpuwire_suite(two_nodes_windows window_tests SOFT_HCA NEEDS_GPU RANKS 4 FILTER "Both/*"
    ENV ${over_verbs} TEST_RANKS_PER_NODE=2)
endif()
