set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Together these take about a third off the CPU time of a message. The first flag keeps GCC from
# clearing small structs with `rep stos`, which is slow to start.
include(CheckCXXCompilerFlag)
include(CheckIPOSupported)
check_cxx_compiler_flag(-mstringop-strategy=libcall GPUWIRE_HAVE_STRINGOP)
if(GPUWIRE_HAVE_STRINGOP)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-mstringop-strategy=libcall>)
endif()
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-plt>)
check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION_RELEASE LANGUAGES C CXX)

# The C++ and the kernels have a target each, so that they compile side by side.
add_library(gpuwire_objects OBJECT
  base/counters.cpp base/cpu_set.cpp base/elf_object.cpp base/log.cpp base/mpi.cpp base/mpi_requests.cpp
  base/parse.cpp base/posix.cpp base/settings.cpp base/shared_file.cpp base/text.cpp
  bootstrap/bootstrap.cpp
  device/layout.cpp device/peer_check.cpp device/release_queue.cpp device/segment.cpp
  memory/bounce_buffer.cpp memory/buffer.cpp memory/domain.cpp memory/gdrcopy.cpp memory/pool.cpp
  memory/registration_cache.cpp memory/staging.cpp
  layout/datatype.cpp layout/flatten.cpp
  transport/active_messages.cpp transport/endpoint.cpp transport/gpudirect.cpp
  transport/transports.cpp
  transport/mpi/mpi_transport.cpp
  transport/node/ipc.cpp transport/node/ipc_domain.cpp transport/node/mapped_transport.cpp
  transport/node/node_memory.cpp transport/node/shm.cpp
  transport/verbs/topology.cpp
  core/peer.cpp core/progress.cpp core/route.cpp core/staged_call.cpp core/transfer.cpp
  core/waiting.cpp core/worker.cpp core/worker_session.cpp
  p2p/choose_route.cpp p2p/dispatcher.cpp p2p/eager_recv.cpp p2p/eager_send.cpp p2p/matcher.cpp
  p2p/posted_recv.cpp p2p/private_comm.cpp p2p/probed.cpp p2p/put_send.cpp p2p/recv.cpp
  p2p/recv_pipeline.cpp p2p/rndv_recv.cpp p2p/selector.cpp p2p/send.cpp p2p/wire.cpp
  stream/channel.cpp stream/channel_set.cpp stream/channel_set_routes.cpp stream/channel_set_setup.cpp
  stream/halo.cpp stream/packet_inbox.cpp stream/peer_exchange.cpp stream/plan.cpp
  stream/proxy.cpp stream/proxy_connection.cpp stream/proxy_cpus.cpp stream/queue.cpp
  collective/agreement.cpp collective/algorithms.cpp collective/call.cpp collective/collective.cpp
  collective/direct.cpp collective/direct_alltoall.cpp collective/direct_chunk.cpp
  collective/executor.cpp collective/packed_type.cpp
  collective/reduce_op.cpp collective/reducer.cpp
  collective/schedule.cpp collective/scratch.cpp collective/stage.cpp
  collective/task.cpp collective/team.cpp collective/tree.cpp
  rma/access.cpp rma/service.cpp rma/windows.cpp rma/wire.cpp
  api/collectives.cpp api/context.cpp api/finalize.cpp api/memory.cpp api/messages.cpp
  api/streams.cpp)
target_include_directories(gpuwire_objects PRIVATE ${PROJECT_SOURCE_DIR}/include .)
target_link_libraries(gpuwire_objects PRIVATE MPI::MPI_CXX Threads::Threads)

add_library(gpuwire SHARED $<TARGET_OBJECTS:gpuwire_objects>)
add_library(gpuwire::gpuwire ALIAS gpuwire)
target_include_directories(gpuwire INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(gpuwire PUBLIC $<BUILD_INTERFACE:MPI::MPI_CXX> PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(gpuwire PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# Calls within the library bind directly. The MPI's C++ bindings are on the link line, but unused.
configure_file(library.map.in library.map @ONLY)
target_compile_options(gpuwire_objects PRIVATE -fno-semantic-interposition)
target_link_options(gpuwire PRIVATE LINKER:--as-needed LINKER:-Bsymbolic-functions
  LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/library.map)
# MPI_Finalize may lead here for as long as the process lasts.
target_link_options(gpuwire PRIVATE LINKER:-z,nodelete)

# The library with its private headers. The core is in a process once, whoever uses it.
add_library(gpuwire_core INTERFACE)
target_include_directories(gpuwire_core INTERFACE .)
target_link_libraries(gpuwire_core INTERFACE gpuwire Threads::Threads ${CMAKE_DL_LIBS})

if(GPUWIRE_HAVE_CUDA)
  target_sources(gpuwire_objects PRIVATE
    device/activity.cpp device/context.cpp device/copier.cpp device/driver.cpp device/gpu.cpp
    device/pointer.cpp device/cuda_stream_work.cpp device/resident_kernel.cpp
    device/runtime.cpp)
  target_include_directories(gpuwire_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_include_directories(gpuwire_core SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  add_library(gpuwire_kernels OBJECT)
  gpuwire_embed_kernels(gpuwire_kernels gpuwire_kernel_image device/kernels/kernels.cu)
  target_sources(gpuwire PRIVATE $<TARGET_OBJECTS:gpuwire_kernels>)
else()
  target_sources(gpuwire_objects PRIVATE device/without_cuda.cpp)
endif()

if(GPUWIRE_HAVE_NVTX)
  target_sources(gpuwire_objects PRIVATE device/trace.cpp)
  target_include_directories(gpuwire_objects SYSTEM PRIVATE ${GPUWIRE_NVTX_INCLUDE_DIR})
else()
  target_sources(gpuwire_objects PRIVATE device/without_nvtx.cpp)
endif()

if(GPUWIRE_HAVE_UCX)
  target_sources(gpuwire_objects PRIVATE
    transport/ucx/self_test.cpp transport/ucx/survey.cpp transport/ucx/ucp_context.cpp
    transport/ucx/ucx.cpp transport/ucx/ucx_domain.cpp)
  target_include_directories(gpuwire_objects SYSTEM PRIVATE ${GPUWIRE_UCX_INCLUDE_DIR})
else()
  target_sources(gpuwire_objects PRIVATE transport/ucx/without_ucx.cpp)
endif()

if(GPUWIRE_HAVE_VERBS)
  target_sources(gpuwire_objects PRIVATE
    transport/verbs/am_buffers.cpp transport/verbs/connection.cpp transport/verbs/connections.cpp
    transport/verbs/lanes.cpp transport/verbs/port.cpp transport/verbs/port_address.cpp
    transport/verbs/queues.cpp transport/verbs/self_test.cpp transport/verbs/verbs.cpp
    transport/verbs/verbs_domain.cpp transport/verbs/verbs_endpoint.cpp transport/verbs/wireup.cpp)
  target_include_directories(gpuwire_objects SYSTEM PRIVATE ${GPUWIRE_VERBS_INCLUDE_DIR})
else()
  target_sources(gpuwire_objects PRIVATE transport/verbs/without_verbs.cpp)
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_subdirectory(plugin)
add_subdirectory(tools)
if(SKBUILD)
  add_subdirectory(python)
endif()
