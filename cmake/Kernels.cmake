# Compiles CUDA sources to an image that a target embeds and loads through the driver.
# Nothing links the CUDA runtime, so the same binaries start on a machine without a GPU.

execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
set(oldest 75) # CUDA 13 has dropped 70, whose code also serves 75.
if(known MATCHES "sm_70\n")
  set(oldest 70)
endif()
set(defaults "")
foreach(arch ${oldest} 80 90 100 120)
  if(known MATCHES "sm_${arch}\n")
    list(APPEND defaults ${arch})
  endif()
endforeach()
set(GPUWIRE_CUDA_ARCHITECTURES "" CACHE STRING
  "GPU generations to compile for: a list, 'native' for this machine's, or empty for the usual ones")
if(GPUWIRE_CUDA_ARCHITECTURES STREQUAL "")
  set(GPUWIRE_CUDA_ARCHITECTURES ${defaults})
elseif(GPUWIRE_CUDA_ARCHITECTURES STREQUAL native)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE present ERROR_QUIET)
  string(REPLACE "." "" present "${present}")
  string(REGEX MATCHALL "[0-9]+" compilable "${known}")
  list(SORT compilable COMPARE NATURAL)
  set(GPUWIRE_CUDA_ARCHITECTURES "")
  foreach(arch ${compilable})
    if("\n${present}" MATCHES "\n${arch}\n")
      list(APPEND GPUWIRE_CUDA_ARCHITECTURES ${arch})
    endif()
  endforeach()
  # There is no GPU, or it is newer than nvcc. The oldest generation's PTX serves every later one.
  if(NOT GPUWIRE_CUDA_ARCHITECTURES)
    list(GET defaults 0 GPUWIRE_CUDA_ARCHITECTURES)
  endif()
endif()
gpuwire_summary("GPU generations" TRUE "${GPUWIRE_CUDA_ARCHITECTURES}" "")

# Defines `const unsigned long long <symbol>[]` in the target.
function(gpuwire_embed_kernels target symbol source)
  set(flags "")
  foreach(arch ${GPUWIRE_CUDA_ARCHITECTURES})
    list(APPEND flags -gencode arch=compute_${arch},code=sm_${arch})
  endforeach()
  # PTX of the oldest generation lets the driver compile for a GPU that is not listed.
  list(GET GPUWIRE_CUDA_ARCHITECTURES 0 oldest)
  list(APPEND flags -gencode arch=compute_${oldest},code=compute_${oldest})
  if(GPUWIRE_WERROR)
    list(APPEND flags -Werror all-warnings)
  endif()
  set(image ${CMAKE_CURRENT_BINARY_DIR}/${symbol})
  get_filename_component(tools ${CUDAToolkit_NVCC_EXECUTABLE} REALPATH)
  get_filename_component(tools ${tools} DIRECTORY)
  find_program(GPUWIRE_BIN2C bin2c HINTS ${tools} REQUIRED)
  add_custom_command(OUTPUT ${image}.c
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++17 -O3 --fatbin --threads 0 -Wno-deprecated-gpu-targets
            ${flags} -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
            -MD -MF ${image}.d -MT ${image}.c
            -o ${image}.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    COMMAND ${GPUWIRE_BIN2C} --const --type longlong --name ${symbol} ${image}.fatbin > ${image}.c
    DEPENDS ${source}
    DEPFILE ${image}.d
    COMMENT "Compiling ${source} for sm ${GPUWIRE_CUDA_ARCHITECTURES}")
  target_sources(${target} PRIVATE ${image}.c)
endfunction()
