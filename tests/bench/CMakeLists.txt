set(CMAKE_UNITY_BUILD OFF)  # Each is one file already, and clang-tidy finds this folder's settings by its path.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
pkg_check_modules(ucx REQUIRED IMPORTED_TARGET ucx)

# All of them are built for this machine, as a user's own loops would be. afdlink's libraries are not.
function(afdlink_benchmark name)
  add_executable(bench_${name} ${name}.cc)
  target_compile_options(bench_${name} PRIVATE -O3 -march=native -ffp-contract=fast)
  target_link_libraries(bench_${name} PRIVATE afdlink::cli ${ARGN})
endfunction()

afdlink_benchmark(afdlink)
afdlink_benchmark(failover)
afdlink_benchmark(floor)
afdlink_benchmark(matrix afdlink::afdlink)
afdlink_benchmark(mpi MPI::MPI_CXX)
afdlink_benchmark(ucx PkgConfig::ucx)

add_executable(bench_scale ../faults/scale.cc)
target_include_directories(bench_scale PRIVATE ..)
target_link_libraries(bench_scale PRIVATE afdlink::cli)

# This one also runs in the guest, whose emulated CPU is another.
add_executable(bench_verbs verbs.cc)
target_link_libraries(bench_verbs PRIVATE afdlink::server)
