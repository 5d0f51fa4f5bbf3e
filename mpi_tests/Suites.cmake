# How the suites run under mpirun.

set(emulated_gpu_dir ${CMAKE_CURRENT_BINARY_DIR}/emulated_gpu)
set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_PREFLAGS} ${MPIEXEC_NUMPROC_FLAG})
set(test_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
  OMPI_MCA_btl_tcp_if_include=lo UCX_NET_DEVICES=lo
  # The MPIs leak at exit, from modules that they have unloaded, which no suppression can name.
  ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0)

# Adds the suite for each count of ranks, on the real GPU (skipped without one) and on the
# emulated one. Without CUDA it runs on host memory.
function(gpuwire_suite name program)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "FILTER" "RANKS;ENV")
  set(devices host)
  if(GPUWIRE_HAVE_CUDA)
    set(devices emulated gpu)
  endif()
  foreach(device ${devices})
    foreach(ranks ${arg_RANKS})
      set(test ${device}.${name}.${ranks})
      add_test(NAME ${test}
        COMMAND ${launcher} ${ranks} $<TARGET_FILE:${program}> --gtest_filter=${arg_FILTER})
      set_tests_properties(${test} PROPERTIES
        TIMEOUT 300 SKIP_RETURN_CODE 77 ENVIRONMENT "${test_environment};${arg_ENV}")
      if(device STREQUAL gpu)
        set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT TEST_NEEDS_GPU=1)
        # Some tests watch the GPU's free memory.
        set_property(TEST ${test} PROPERTY RESOURCE_LOCK gpu)
      elseif(device STREQUAL emulated)
        # A UCX with CUDA support would hand emulated pointers to the real runtime.
        set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT UCX_MODULES=^cuda)
        set_property(TEST ${test} APPEND PROPERTY
          ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${emulated_gpu_dir})
      endif()
    endforeach()
  endforeach()
endfunction()

# Adds tools/<name>_test.py.
function(gpuwire_tool_test name)
  if(NOT Python3_FOUND)
    return()
  endif()
  list(JOIN launcher " " mpirun)
  set(environment ${test_environment} TEST_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} "TEST_MPIRUN=${mpirun}")
  if(GPUWIRE_HAVE_CUDA)
    list(APPEND environment TEST_EMULATED_PATH=${emulated_gpu_dir})
  endif()
  add_test(NAME tools.${name}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/tools/${name}_test.py)
  set_tests_properties(tools.${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "${environment}")
endfunction()
