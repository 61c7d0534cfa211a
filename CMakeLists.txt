cmake_minimum_required(VERSION 3.21)
project(cairn VERSION 0.1.0 DESCRIPTION "An accelerator runtime for CPUs" LANGUAGES C)

option(CAIRN_TESTS "Build the C tests, which need cmocka" OFF)
option(CAIRN_WERROR "Treat warnings as errors" OFF)
option(CAIRN_WITH_SLEEF "Use SLEEF for vector maths, if it is installed" ON)
set(CAIRN_SANITIZE "" CACHE STRING "What to pass to -fsanitize=, such as thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)

add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${CAIRN_WERROR}>:-Werror>)
if(CAIRN_SANITIZE)
  add_compile_options(-fsanitize=${CAIRN_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${CAIRN_SANITIZE})
endif()

add_subdirectory(src)

add_executable(cairn_cli cli/main.c)
set_target_properties(cairn_cli PROPERTIES OUTPUT_NAME cairn)
target_link_libraries(cairn_cli PRIVATE cairn)

# scikit-build-core sets SKBUILD when pip builds the Python package.
if(SKBUILD)
  add_subdirectory(python/adapter)
else()
  add_executable(example_streams examples/streams.c)
  target_link_libraries(example_streams PRIVATE cairn)
  include(cmake/install.cmake)
endif()

if(CAIRN_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
