# Each back end is module.cu, built by its own compiler into a module that the client loads on demand. They are custom
# commands because CMake 3.25 knows neither CUDA 13's architectures nor a HIP without its device libraries.
set(AFDLINK_CUDA_TARGETS "80;90;100" CACHE STRING "Compute capabilities to build for; empty leaves CUDA out")
set(AFDLINK_HIP_TARGETS "gfx90a;gfx942" CACHE STRING "AMD GPUs to build for; empty leaves HIP out")
option(AFDLINK_REQUIRE_GPU "Fail if a back end is left out, or if a CUDA kernel spills registers" OFF)

file(MAKE_DIRECTORY ${AFDLINK_MODULE_DIR})
add_custom_target(gpu_modules ALL)
file(GLOB headers CONFIGURE_DEPENDS *.h ../*.h ${PROJECT_BINARY_DIR}/include/layout/afdlink/proto/*.h)

# gpu_module(NAME TARGETS COMPILER FLAG...) first tries the command on an empty kernel, so that a toolkit which is
# missing, too old or incomplete costs only this back end.
function(gpu_module name targets)
  set(command ${ARGN} -std=c++20 -O3 -shared -I${PROJECT_BINARY_DIR}/include/kernels -I${PROJECT_BINARY_DIR}/include/layout)
  set(obstacle "")
  if(NOT targets)
    set(obstacle "it has no targets")
  elseif(NOT "${command}" STREQUAL "${AFDLINK_${name}_WORKS}")
    set(trial ${CMAKE_CURRENT_BINARY_DIR}/trial.cu)
    file(WRITE ${trial} "#include \"afdlink/kernels/gpu/platform.h\"\n__global__ void trial() {}\n")
    execute_process(COMMAND ${command} ${trial} -o ${trial}.so RESULT_VARIABLE status ERROR_VARIABLE errors OUTPUT_QUIET)
    if(status EQUAL 0)
      set(AFDLINK_${name}_WORKS "${command}" CACHE INTERNAL "")
    else()
      set(obstacle "${ARGV2} cannot build it (${status}) ${errors}")
    endif()
  endif()
  if(obstacle AND AFDLINK_REQUIRE_GPU)
    message(FATAL_ERROR "afdlink: no ${name} back end: ${obstacle}")
  elseif(obstacle)
    message(STATUS "afdlink: left out the ${name} back end: ${obstacle}")
    return()
  endif()

  set(module ${AFDLINK_MODULE_DIR}/libafdlink_${name}.so)
  add_custom_command(OUTPUT ${module} COMMAND ${command} ${CMAKE_CURRENT_SOURCE_DIR}/module.cu -o ${module}
                     DEPENDS module.cu ${headers} VERBATIM)
  add_custom_target(${name}_module DEPENDS ${module})
  add_dependencies(gpu_modules ${name}_module)
  install(PROGRAMS ${module} DESTINATION ${AFDLINK_MODULE_DESTINATION})
endfunction()

find_program(AFDLINK_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
cmake_path(GET AFDLINK_NVCC PARENT_PATH bin)
list(TRANSFORM AFDLINK_CUDA_TARGETS REPLACE ".+" "-gencode=arch=compute_\\0,code=[sm_\\0,compute_\\0]" OUTPUT_VARIABLE flags)
if(AFDLINK_REQUIRE_GPU)
  list(APPEND flags -Xptxas=--warn-on-spills,--warning-as-error)
endif()
gpu_module(cuda "${AFDLINK_CUDA_TARGETS}" ${AFDLINK_NVCC} ${flags} --expt-relaxed-constexpr --fmad=false -L${bin}/../lib
           -Xcompiler=-fPIC,-fvisibility=hidden)

find_program(AFDLINK_HIP_COMPILER NAMES amdclang++ clang++-19 HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin)
find_path(AFDLINK_ROCM include/hip/hip_runtime.h HINTS ENV ROCM_PATH /opt/rocm PATHS /usr)
list(TRANSFORM AFDLINK_HIP_TARGETS PREPEND --offload-arch= OUTPUT_VARIABLE flags)
gpu_module(hip "${AFDLINK_HIP_TARGETS}" ${AFDLINK_HIP_COMPILER} ${flags} --rocm-path=${AFDLINK_ROCM} -nogpulib
           -ffp-contract=off -fPIC -fvisibility=hidden -Wall -L${AFDLINK_ROCM}/lib -Wl,-rpath,${AFDLINK_ROCM}/lib -lamdhip64
           -x hip)
