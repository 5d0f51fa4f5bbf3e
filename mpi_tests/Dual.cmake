# The suites that run through both the library and the plugin. The plugin reads its settings once,
# so each set of them is a suite.

add_executable(dual_tests dual/count_test.cpp dual/fault_test.cpp dual/interposed.cpp
  dual/memory_test.cpp dual/messenger.cpp dual/progress_test.cpp)
target_link_libraries(dual_tests PRIVATE gpuwire::mpi test_support)

gpuwire_suite(dual_in_node dual_tests NEEDS_GPU RANKS 2 FILTER "*/Overlap.*:*/Credits.BoundWhat*")
gpuwire_suite(dual_over_mpi dual_tests EMULATED RANKS 2 FILTER "*/CountsWithoutGpuDirect.*:*/Credits.Bound*"
  ENV GPUWIRE_ALL_REMOTE=1 GPUWIRE_TRANSPORT=mpi TEST_ROUTE_BETWEEN_NODES=pinned/mpi)
gpuwire_suite(dual_gdrcopy_in_node dual_tests GDRCOPY EMULATED RANKS 2 FILTER "*/CountsWithGdrcopy.*")
gpuwire_suite(dual_gdrcopy_over_mpi dual_tests GDRCOPY EMULATED RANKS 2 FILTER "*/CountsWithGdrcopy.*"
  ENV GPUWIRE_ALL_REMOTE=1 GPUWIRE_TRANSPORT=mpi TEST_ROUTE_BETWEEN_NODES=pinned/mpi)
if(GPUWIRE_HAVE_CUDA)
  target_sources(dual_tests PRIVATE dual/stream_count_test.cpp)
endif()
if(GPUWIRE_HAVE_UCX)
  gpuwire_suite(stream_counts_over_ucx dual_tests EMULATED RANKS 2 FILTER "All/StreamCounts.*/ucx_pinned"
    ENV TEST_SINGLE_THREADED=1)
  gpuwire_suite(dual_over_ucx dual_tests NO_GPU RANKS 2 FILTER "*/CountsOverUcx.*"
    ENV GPUWIRE_ALL_REMOTE=1 GPUWIRE_TRANSPORT=ucx)
endif()

# What CUDA programs do around their messages. Several tests reset the GPU or need its first use, so
# each subject has processes of its own.
if(GPUWIRE_HAVE_CUDA)
  add_executable(cuda_program_tests dual/messenger.cpp
    dual/arena_test.cpp
    dual/blocking_copy_test.cpp
    dual/busy_gpu_test.cpp
    dual/capture_test.cpp
    dual/full_gpu_test.cpp
    dual/host_function_test.cpp
    dual/managed_test.cpp
    dual/resident_test.cpp
    dual/second_context_test.cpp
  )
  target_link_libraries(cuda_program_tests PRIVATE gpuwire::mpi test_support)
endif()
# The software HCA makes CUDA calls of its own on a real GPU, so it serves only the emulated one here.
function(gpuwire_cuda_program_suite name in_node between_nodes)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "ENV;GPU_SKIPS")
  gpuwire_suite(${name} cuda_program_tests NEEDS_GPU RANKS 2 FILTER "${in_node}" ENV ${arg_ENV}
    GPU_SKIPS ${arg_GPU_SKIPS})
  if(GPUWIRE_HAVE_VERBS)
    gpuwire_suite(${name}_over_verbs cuda_program_tests SOFT_HCA GDRCOPY EMULATED RANKS 2
      FILTER "${between_nodes}" ENV GPUWIRE_ALL_REMOTE=1 TEST_ROUTE_BETWEEN_NODES=rdma/verbs ${arg_ENV})
  endif()
endfunction()
gpuwire_cuda_program_suite(arena "*/Arena.*:ArenaInNode.*" "*/Arena.*" ENV GPUWIRE_STRICT=1
  GPU_SKIPS "needs a larger GPU")
gpuwire_cuda_program_suite(blocking_copy "*/BlockingCopy*" "*/BlockingCopy.*")
# A stream that waits must not share a hardware queue with one of gpuwire's.
gpuwire_cuda_program_suite(busy_gpu "*/BusyGpu.*:*/BusyNeighbour.*" "*/BusyGpu.*"
  ENV CUDA_DEVICE_MAX_CONNECTIONS=32)
# On a real GPU, the loading of gpuwire's kernels may wait all the same.
gpuwire_suite(busy_from_the_start cuda_program_tests EMULATED RANKS 2 FILTER "*/BusyFromTheStart.*/plugin")
gpuwire_cuda_program_suite(capture "*Capture*" "*Capture*-*APeerHasFreed*")
gpuwire_cuda_program_suite(host_function "*/HostFunction.*" "*/HostFunction.*"
  GPU_SKIPS "needs the emulated GPU")
gpuwire_cuda_program_suite(managed "*/ManagedAsHost.*" "*/ManagedAsHost.*" ENV GPUWIRE_MANAGED=host)
set(stays GPUWIRE_RESIDENT_KERNEL=on)
# The four ranks share two emulated GPUs.
gpuwire_suite(resident cuda_program_tests NEEDS_GPU RANKS 2 4 FILTER "Resident.*" ENV ${stays}
  SKIPS "needs a real GPU")
gpuwire_suite(resident_off cuda_program_tests NEEDS_GPU RANKS 2 FILTER "Resident.Sees*:Resident.Starts*:Resident.Keeps*"
  ENV GPUWIRE_RESIDENT_KERNEL=off)
gpuwire_suite(resident_under_sanitizer cuda_program_tests EMULATED RANKS 2 FILTER "Resident.Keeps*"
  ENV GPUWIRE_RESIDENT_KERNEL=auto NV_SANITIZER_INJECTION_PORT_BASE=49152)
gpuwire_suite(resident_traffic library_tests NEEDS_GPU RANKS 2
  FILTER "All/Traffic.*/ipc:All/Traffic.*/shm:All/Collectives.*/ipc:All/Datatypes.*/ipc-*Huge*" ENV ${stays})
gpuwire_suite(resident_lifetime library_tests NEEDS_GPU RANKS 2 FILTER "Lifetime.*"
  ENV ${stays} TEST_PICKS_GPU=1 GPU_SKIPS "needs the emulated GPU")
gpuwire_suite(second_context cuda_program_tests NEEDS_GPU RANKS 2 FILTER "*/SecondContext.*")
gpuwire_suite(full_gpu cuda_program_tests EMULATED RANKS 2 FILTER "*/FullGpu.*")
if(GPUWIRE_HAVE_VERBS)
  set(all_remote GPUWIRE_ALL_REMOTE=1 TEST_ROUTE_BETWEEN_NODES=rdma/verbs)
  gpuwire_suite(full_gpu_over_verbs cuda_program_tests SOFT_HCA GDRCOPY EMULATED RANKS 2
    FILTER "*/FullGpu.*" ENV ${all_remote})
  gpuwire_suite(arena_behind_small_bar cuda_program_tests SOFT_HCA EMULATED RANKS 2
    FILTER "*/ArenaBehindSmallBar.*" ENV ${all_remote} GPUWIRE_STRICT=1)
endif()

if(NOT GPUWIRE_HAVE_VERBS)
  return()
endif()

set(over_verbs SOFT_HCA NEEDS_GPU ENV GPUWIRE_ALL_REMOTE=1 TEST_ROUTE_BETWEEN_NODES=rdma/verbs)
gpuwire_suite(stream_counts dual_tests SOFT_HCA EMULATED RANKS 2 FILTER "All/StreamCounts.*/verbs_*")
gpuwire_suite(dual_counts dual_tests ${over_verbs} GPUWIRE_RESIDENT_KERNEL=off RANKS 2 FILTER "*/Counts.*:*/GpuDirect.*")
gpuwire_suite(dual_counts_gdrcopy dual_tests ${over_verbs} GDRCOPY EMULATED RANKS 2
  FILTER "*/Counts.ASmall*:*/Counts.ALongRun*")
gpuwire_suite(dual_over_verbs dual_tests ${over_verbs} RANKS 2
  FILTER "*/Overlap.*:*/Credits.*:*/Sharing.*-*Plain*")
gpuwire_suite(dual_many_ranks dual_tests ${over_verbs} EMULATED RANKS 64 FILTER "*/ManyRanks.*")

foreach(fault CannotOpen CannotPin CanPinNoMore LosesWrites LosesReads)
  gpuwire_suite(dual_gdrcopy_${fault} dual_tests ${over_verbs} GDRCOPY EMULATED RANKS 2
    FILTER "*/PassedOver.GdrcopyThat${fault}/*")
endforeach()
foreach(when InTheSelfTest Later)
  gpuwire_suite(dual_no_loopback_${when} dual_tests ${over_verbs} RANKS 2
    FILTER "*/PassedOver.LoopbackThatIsRefused${when}/*")
endforeach()
# With one thread, a receive into host memory may wait inside the MPI.
foreach(wait RecvIntoGpu RecvIntoHost Wait LargeSend Probe)
  gpuwire_suite(dual_lost_${wait} dual_tests ${over_verbs} GPUWIRE_LINK_TIMEOUT=1 TEST_SINGLE_THREADED=1
    RANKS 2 FILTER "*/LostPeer*A${wait}*/plugin")
endforeach()
gpuwire_suite(dual_lost_library dual_tests ${over_verbs} GPUWIRE_LINK_TIMEOUT=1 RANKS 2
  FILTER "*/LostPeer.EndsARecvIntoHost*/library:*/LostPeer.EndsALargeSend/library")
