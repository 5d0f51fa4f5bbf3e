# Compiles CUDA sources to an image that a target embeds and loads through the driver.
# Nothing links the CUDA runtime, so the same binaries start on a machine without a GPU.

execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
set(defaults "")
foreach(arch 70 80 90 100 120)
  if(known MATCHES "sm_${arch}\n")
    list(APPEND defaults ${arch})
  endif()
endforeach()
set(GPUWIRE_CUDA_ARCHITECTURES "${defaults}" CACHE STRING "GPU generations to compile for")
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
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++17 -O3 --fatbin -Wno-deprecated-gpu-targets
            ${flags} -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
            -MD -MF ${image}.d -MT ${image}.c
            -o ${image}.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    COMMAND ${GPUWIRE_BIN2C} --const --type longlong --name ${symbol} ${image}.fatbin > ${image}.c
    DEPENDS ${source}
    DEPFILE ${image}.d
    COMMENT "Compiling ${source} for sm ${GPUWIRE_CUDA_ARCHITECTURES}")
  target_sources(${target} PRIVATE ${image}.c)
endfunction()
