find_package(Threads REQUIRED)

add_library(cairn_internal INTERFACE)
target_include_directories(cairn_internal INTERFACE . ../include)
target_compile_definitions(cairn_internal INTERFACE _GNU_SOURCE CAIRN_VERSION="${PROJECT_VERSION}")
# The compiler must never fuse a multiplication and an addition by itself: results would then
# depend on how it happened to vectorise. The other flags change no result.
target_compile_options(cairn_internal INTERFACE
  -Wpedantic -Wstrict-prototypes -ffp-contract=off -fno-math-errno -fno-trapping-math
  -fno-strict-aliasing -fopenmp-simd)
# Clang warns of each loop that asks to be vectorised and calls libm, or has a sanitizer's checks.
target_compile_options(cairn_internal INTERFACE $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>)
target_link_libraries(cairn_internal INTERFACE Threads::Threads m ${CMAKE_DL_LIBS})

set(isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
    -mtune=skylake-avx512 -mprefer-vector-width=512)
  if(CAIRN_WITH_SLEEF)
    find_path(SLEEF_INCLUDE_DIR sleef.h)
    find_library(SLEEF_LIBRARY sleef)
    if(SLEEF_INCLUDE_DIR AND SLEEF_LIBRARY)
      include(CheckLibraryExists)
      check_library_exists(${SLEEF_LIBRARY} Sleef_finz_sinf16_u10avx512f "" SLEEF_IS_USABLE)
    endif()
    if(SLEEF_IS_USABLE)
      target_compile_definitions(cairn_internal INTERFACE CAIRN_HAVE_SLEEF)
      target_include_directories(cairn_internal SYSTEM INTERFACE ${SLEEF_INCLUDE_DIR})
      target_link_libraries(cairn_internal INTERFACE ${SLEEF_LIBRARY})
    endif()
  endif()
endif()

# Defines CAIRN_HAVE_<name> as 1 or 0. -DCAIRN_WITH_<name>=OFF builds without the library.
function(use_if_installed name header library)
  option(CAIRN_WITH_${name} "Use ${library}, if it is installed" ON)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${library})
  set(found 0)
  if(CAIRN_WITH_${name} AND ${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    set(found 1)
    target_include_directories(cairn_internal SYSTEM INTERFACE ${${name}_INCLUDE_DIR})
    target_link_libraries(cairn_internal INTERFACE ${${name}_LIBRARY})
  endif()
  target_compile_definitions(cairn_internal INTERFACE CAIRN_HAVE_${name}=${found})
endfunction()

use_if_installed(ZSTD zstd.h zstd)
use_if_installed(HIREDIS hiredis/hiredis.h hiredis)
use_if_installed(JANSSON jansson.h jansson)
use_if_installed(XXHASH xxhash.h xxhash)
if(XXHASH_LIBRARY)
  include(CheckLibraryExists)
  check_library_exists(${XXHASH_LIBRARY} XXH3_64bits_dispatch "" XXHASH_DISPATCHES)
  if(XXHASH_DISPATCHES AND EXISTS ${XXHASH_INCLUDE_DIR}/xxh_x86dispatch.h)
    target_compile_definitions(cairn_internal INTERFACE CAIRN_XXHASH_DISPATCHES)
  endif()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/src/cpu/simd/")
include(../cmake/embed_prelude.cmake)
add_library(cairn_common OBJECT ${sources})
target_link_libraries(cairn_common PRIVATE cairn_internal)
set(objects $<TARGET_OBJECTS:cairn_common>)

file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS cpu/simd/*.c)
foreach(isa IN LISTS isas)
  add_library(cairn_${isa} OBJECT ${simd_sources})
  target_compile_options(cairn_${isa} PRIVATE ${${isa}_flags} -Wno-psabi)
  string(TOUPPER ${isa} upper)
  list(JOIN ${isa}_flags " " flags)
  target_compile_definitions(cairn_${isa} PRIVATE CAIRN_FOR_${upper} CAIRN_ISA_FLAGS="${flags}")
  target_link_libraries(cairn_${isa} PRIVATE cairn_internal)
  list(APPEND objects $<TARGET_OBJECTS:cairn_${isa}>)
endforeach()

add_library(cairn SHARED ${objects})
add_library(cairn::cairn ALIAS cairn)
target_link_libraries(cairn PRIVATE $<BUILD_INTERFACE:cairn_internal>)
target_include_directories(cairn PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Its threads outlive dlclose, so their code must too.
target_link_options(cairn PRIVATE -Wl,-z,nodelete -Wl,-Bsymbolic-functions)
if(NOT SKBUILD)
  set_target_properties(cairn PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()

# The same code with its inner functions in reach, for the tests.
add_library(cairn_testable STATIC EXCLUDE_FROM_ALL ${objects})
target_link_libraries(cairn_testable PUBLIC cairn_internal)

# The kernels that use VNNI or bf16 instructions, over an emulation of those. A test that links
# these objects gets them in the place of the library's own.
set(dot_sources cpu/simd/quantized/matmul.c cpu/simd/gemm/dot.c cpu/simd/gemm/microkernel.c
  cpu/simd/gemm/packed.c cpu/simd/gemm/streamed_columns.c cpu/simd/gemm/streamed_strips.c)
list(REMOVE_ITEM isas baseline)
add_library(cairn_emulated INTERFACE)
target_compile_definitions(cairn_emulated INTERFACE CAIRN_EMULATED_DOTS)
foreach(isa IN LISTS isas)
  add_library(cairn_emulated_${isa} OBJECT EXCLUDE_FROM_ALL ${dot_sources})
  string(TOUPPER ${isa} upper)
  # Unoptimised, since they are only checked.
  target_compile_options(cairn_emulated_${isa} PRIVATE ${${isa}_flags} -Wno-psabi -Og)
  target_compile_definitions(cairn_emulated_${isa} PRIVATE CAIRN_FOR_${upper} CAIRN_EMULATED_DOTS)
  target_link_libraries(cairn_emulated_${isa} PRIVATE cairn_internal)
  set_target_properties(cairn_emulated_${isa} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_sources(cairn_emulated INTERFACE $<TARGET_OBJECTS:cairn_emulated_${isa}>)
endforeach()
