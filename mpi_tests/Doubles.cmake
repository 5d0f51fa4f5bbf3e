# Stand-ins for hardware and its libraries.

set(gdrcopy_dir ${CMAKE_CURRENT_BINARY_DIR}/gdrcopy)
set(peer_memory_dir ${CMAKE_CURRENT_BINARY_DIR}/peer_memory)

if(GPUWIRE_HAVE_CUDA)
  # A private copy of the code that passes descriptors, for IPC between containers.
  add_library(emulated_gpu_base STATIC
    ../src/base/log.cpp ../src/base/posix.cpp ../src/base/shared_file.cpp ../src/base/text.cpp)
  target_include_directories(emulated_gpu_base PUBLIC ../include ../src)
  target_link_libraries(emulated_gpu_base PRIVATE Threads::Threads)
  set_target_properties(emulated_gpu_base PROPERTIES CXX_VISIBILITY_PRESET hidden)

  # Named as the driver is, so that the library loads it unchanged.
  add_library(emulated_gpu SHARED
    doubles/gpu/bus.cpp doubles/gpu/contexts.cpp doubles/gpu/kernels.cpp doubles/gpu/memory.cpp
    doubles/gpu/resident_kernel.cpp doubles/gpu/stream_kernels.cpp doubles/gpu/streams.cpp)
  target_include_directories(emulated_gpu PRIVATE .)
  target_link_libraries(emulated_gpu PRIVATE emulated_gpu_base)
  target_include_directories(emulated_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(emulated_gpu PRIVATE -O2 -fno-strict-aliasing)
  set_target_properties(emulated_gpu PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${emulated_gpu_dir})
endif()

if(GPUWIRE_HAVE_VERBS)
  add_library(soft_hca SHARED
    doubles/hca/devices.cpp doubles/hca/fabric.cpp doubles/hca/link.cpp doubles/hca/memory.cpp
    doubles/hca/posting.cpp doubles/hca/queues.cpp doubles/hca/requester.cpp
    doubles/hca/responder.cpp doubles/hca/socket.cpp)
  target_include_directories(soft_hca PRIVATE .)
  target_include_directories(soft_hca SYSTEM PRIVATE ${GPUWIRE_VERBS_INCLUDE_DIR})
  target_link_libraries(soft_hca PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  # A paced link counts nanoseconds.
  target_compile_options(soft_hca PRIVATE -O2 -fno-semantic-interposition)
  if(GPUWIRE_HAVE_CUDA)
    target_sources(soft_hca PRIVATE doubles/hca/gpu_access.cpp)
    target_include_directories(soft_hca SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  else()
    target_sources(soft_hca PRIVATE doubles/hca/without_gpu.cpp)
  endif()
  set_target_properties(soft_hca PROPERTIES
    OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${soft_hca_dir})
endif()

if(GPUWIRE_HAVE_CUDA)
  add_library(soft_gdrcopy SHARED doubles/gdrcopy/gdrcopy.cpp)
  target_include_directories(soft_gdrcopy PRIVATE .)
  target_link_libraries(soft_gdrcopy PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(soft_gdrcopy PROPERTIES
    OUTPUT_NAME gdrapi SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${gdrcopy_dir})
endif()

find_library(GPUWIRE_VERBS_LIBRARY ibverbs HINTS ${GPUWIRE_VERBS_INCLUDE_DIR}/../lib)
if(GPUWIRE_HAVE_CUDA AND GPUWIRE_HAVE_VERBS AND GPUWIRE_VERBS_LIBRARY)
  add_library(peer_memory_shim MODULE doubles/peer_memory/peer_memory.cpp)
  target_include_directories(peer_memory_shim PRIVATE .)
  target_include_directories(peer_memory_shim SYSTEM PRIVATE ${GPUWIRE_VERBS_INCLUDE_DIR})
  target_link_libraries(peer_memory_shim PRIVATE ${GPUWIRE_VERBS_LIBRARY} ${CMAKE_DL_LIBS})
  # With a tail call, dlopen still searches the run path of its real caller.
  target_compile_options(peer_memory_shim PRIVATE -O2)
  set_target_properties(peer_memory_shim PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${peer_memory_dir})
endif()

add_library(split_nodes MODULE doubles/nodes/split_type.cpp)
target_include_directories(split_nodes PRIVATE .)
target_link_libraries(split_nodes PRIVATE MPI::MPI_CXX ${CMAKE_DL_LIBS})
set_target_properties(split_nodes PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

if(GPUWIRE_HAVE_NVTX)
  add_library(printing_profiler MODULE doubles/profiler/profiler.cpp)
  target_include_directories(printing_profiler SYSTEM PRIVATE ${GPUWIRE_NVTX_INCLUDE_DIR})
endif()

if(GPUWIRE_HAVE_CUDA AND GPUWIRE_HAVE_VERBS)
  add_executable(doubles_tests doubles/doubles_test.cpp)
  target_include_directories(doubles_tests PRIVATE .)
  target_include_directories(doubles_tests SYSTEM PRIVATE
    ${CUDAToolkit_INCLUDE_DIRS} ${GPUWIRE_VERBS_INCLUDE_DIR})
  target_link_libraries(doubles_tests PRIVATE emulated_gpu soft_gdrcopy soft_hca GTest::gtest_main)
  target_compile_options(doubles_tests PRIVATE -O0)
  add_test(NAME doubles COMMAND doubles_tests)
  set_tests_properties(doubles PROPERTIES TIMEOUT 200
    ENVIRONMENT "${test_environment};LD_LIBRARY_PATH=${emulated_gpu_dir}:${soft_hca_dir}:${gdrcopy_dir}")
endif()
