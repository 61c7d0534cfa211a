find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

add_library(test_support STATIC support.c)
target_link_libraries(test_support PUBLIC cairn_testable PkgConfig::cmocka)

set(cache CAIRN_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)

# Runs a program with some settings. The label "threads" chooses what ThreadSanitizer runs.
function(add_run program suffix label)
  if(NOT TARGET test_${program})
    add_executable(test_${program} test_${program}.c)
    target_link_libraries(test_${program} PRIVATE test_support)
  endif()
  add_test(NAME ${program}.${suffix} COMMAND test_${program})
  set_tests_properties(${program}.${suffix} PROPERTIES
    ENVIRONMENT "${cache};${ARGN}" LABELS "${label}" SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()

foreach(program IN ITEMS maths functions random kernels matmul microkernels quantized attention index nn fused
    images)
  foreach(isa IN ITEMS baseline avx2 avx512)
    add_run(${program} ${isa} kernels CAIRN_ISA=${isa} CAIRN_NUM_THREADS=2)
  endforeach()
endforeach()
foreach(program IN ITEMS kernels matmul quantized attention index fused)
  add_run(${program} five_threads threads CAIRN_NUM_THREADS=5)
endforeach()

# The kernels for instructions that this CPU may lack, over an emulation of them.
if(TARGET cairn_emulated_avx2 AND NOT CAIRN_SANITIZE)
  foreach(program IN ITEMS microkernels quantized)
    add_executable(test_${program}_emulated test_${program}.c)
    target_link_libraries(test_${program}_emulated PRIVATE cairn_emulated test_support)
    foreach(isa IN ITEMS avx2 avx512)
      add_run(${program}_emulated ${isa} kernels CAIRN_ISA=${isa} CAIRN_NUM_THREADS=2)
    endforeach()
  endforeach()
endif()

set(replays CAIRN_TEST_FILTER=*replay*)
foreach(isa IN ITEMS baseline avx2 avx512)
  add_run(convolution ${isa} kernels CAIRN_ISA=${isa} CAIRN_NUM_THREADS=5)
  add_run(same_bits ${isa} kernels ${replays} CAIRN_ISA=${isa} CAIRN_NUM_THREADS=2)
endforeach()
add_run(same_bits one_thread kernels ${replays} CAIRN_NUM_THREADS=1)
add_run(same_bits three_threads threads ${replays} CAIRN_NUM_THREADS=3 "CAIRN_TEST_SEEDS=1000 6")
add_run(same_bits under_a_budget runtime ${replays} CAIRN_RAM_BUDGET=20M CAIRN_NUM_THREADS=2)
add_run(same_bits tiled runtime CAIRN_TEST_FILTER=tiles* CAIRN_NUM_THREADS=2)
# Sanitizers do not see into generated code.
if(NOT CAIRN_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  add_run(same_bits many_programs kernels CAIRN_TEST_FILTER=compiled* "CAIRN_TEST_SEEDS=10 120"
    CAIRN_CC=${CMAKE_CURRENT_SOURCE_DIR}/quick_cc.sh CAIRN_NUM_THREADS=2)
endif()
target_sources(test_same_bits PRIVATE random_program.c)

foreach(program IN ITEMS queue errors memory graph trace dispatch)
  add_run(${program} one_ring threads PER_STREAM_QUEUE=0 CAIRN_NUM_THREADS=2)
  add_run(${program} ring_per_stream threads PER_STREAM_QUEUE=1 CAIRN_NUM_THREADS=3)
endforeach()
foreach(program IN ITEMS kernels index nn fused errors graph trace dispatch)
  add_run(${program} under_a_budget runtime CAIRN_RAM_BUDGET=20M CAIRN_NUM_THREADS=2)
endforeach()
foreach(isa IN ITEMS baseline avx2 avx512)
  add_run(weights ${isa} kernels CAIRN_ISA=${isa} CAIRN_NUM_THREADS=2)
endforeach()
add_run(weights ring_per_stream threads PER_STREAM_QUEUE=1 CAIRN_NUM_THREADS=3)
foreach(isa IN ITEMS baseline avx2 avx512)
  add_run(triton ${isa} kernels CAIRN_ISA=${isa} CAIRN_NUM_THREADS=2)
endforeach()
target_compile_definitions(test_triton PRIVATE SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/triton")
add_run(gguf default runtime CAIRN_NUM_THREADS=2)
add_run(pieces default runtime CAIRN_NUM_THREADS=3)
add_run(large_operands default runtime CAIRN_NUM_THREADS=2)
add_run(origins default threads CAIRN_NUM_THREADS=2)
add_run(experts default threads CAIRN_NUM_THREADS=2)
add_run(placement one_ring runtime PER_STREAM_QUEUE=0 CAIRN_NUM_THREADS=2)
add_run(placement ring_per_stream threads PER_STREAM_QUEUE=1 CAIRN_NUM_THREADS=2)

add_library(stand_in_cuda SHARED stand_in_cuda.c)
target_compile_definitions(stand_in_cuda PRIVATE _GNU_SOURCE)
set_target_properties(stand_in_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY stand_in)
# LeakSanitizer may crash on the thread-local variables of a library that dlopen loaded.
add_run(vram stand_in threads LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/stand_in
  ASAN_OPTIONS=intercept_tls_get_addr=0)
# With no GPU, or a driver that cannot be loaded, the program fails and says why.
add_run(vram no_gpu runtime LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/stand_in
  CUDA_VISIBLE_DEVICES= ASAN_OPTIONS=intercept_tls_get_addr=0)
set_tests_properties(vram.no_gpu PROPERTIES
  PASS_REGULAR_EXPRESSION "there is no GPU.*CUDA_ERROR_NO_DEVICE.*FAILED")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/broken/libcuda.so.1 "")
add_run(vram broken_driver runtime LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/broken)
set_tests_properties(vram.broken_driver PROPERTIES
  PASS_REGULAR_EXPRESSION "cannot load the CUDA driver: .*libcuda.so.1: file too short.*FAILED")

add_run(devices two threads ASCEND_RT_VISIBLE_DEVICES=0,1)
add_run(registry default threads)
add_run(plan_cache default threads)
add_run(peer_client default threads)
add_run(arguments default runtime)
add_run(process default runtime)
add_run(cgroups default runtime)
# OpenMP's runtimes keep their memory until the process ends.
add_run(affinity default runtime ASAN_OPTIONS=detect_leaks=0)
add_run(jit default runtime)
target_link_options(test_jit PRIVATE LINKER:--wrap=dlopen,--wrap=memfd_create)
add_run(direct_io default runtime)
target_link_options(test_direct_io PRIVATE LINKER:--wrap=pread,--wrap=pwrite)
add_run(stress one_ring threads PER_STREAM_QUEUE=0 CAIRN_NUM_THREADS=2)
add_run(stress ring_per_stream threads PER_STREAM_QUEUE=1 CAIRN_NUM_THREADS=3)
add_run(file_stress one_ring runtime PER_STREAM_QUEUE=0 CAIRN_NUM_THREADS=2)
add_run(file_stress ring_per_stream threads PER_STREAM_QUEUE=1 CAIRN_NUM_THREADS=2)
# A sanitizer's own memory and threads would count as growth.
if(NOT CAIRN_SANITIZE)
  add_run(soak default runtime CAIRN_NUM_THREADS=2)
endif()
add_subdirectory(faults)
add_subdirectory(fuzz)

foreach(example IN ITEMS streams graph placement)
  add_test(NAME example.${example} COMMAND example_${example})
  set_tests_properties(example.${example} PROPERTIES ENVIRONMENT ${cache})
endforeach()
if(NOT CAIRN_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  add_executable(write_classifier write_classifier.c)
  target_link_libraries(write_classifier PRIVATE cairn)
  add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/test_install.sh
    ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} $<TARGET_FILE:write_classifier>)
endif()
