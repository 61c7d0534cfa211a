enable_language(CXX)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# PyTorch's own CMake package insists on a CUDA toolkit whenever PyTorch was built with CUDA.
execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/find_torch.py
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "Cairn builds against the PyTorch that will run it. "
                      "Install PyTorch first, then use: pip install --no-build-isolation")
endif()
list(POP_FRONT torch_facts torch_version torch_abi torch_root torch_prefix)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# PyTorch's headers cost far more to compile than these files do, so each core gets one batch of
# them, joined. Names must be unique across the files; scripts/tidy joins them all, and so checks it.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
list(LENGTH sources batch_size)
math(EXPR batch_size "(${batch_size} + ${cores} - 1) / ${cores}")
if(batch_size LESS 8)
  set(batch_size 8)
endif()
Python_add_library(_C MODULE WITH_SOABI ${sources})
set_target_properties(_C PROPERTIES
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${batch_size}
  # `import torch` has loaded PyTorch's libraries by the time that this module is.
  INSTALL_RPATH "$ORIGIN")
# It needs all of ATen, and is the slowest by far, so it starts beside the others.
set_source_files_properties(ops/autocast.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O1)
target_compile_options(_C PRIVATE -O2)
target_compile_definitions(_C PRIVATE _GLIBCXX_USE_CXX11_ABI=${torch_abi})
target_include_directories(_C PRIVATE .)
target_link_libraries(_C PRIVATE cairn)

# conda keeps the headers and libraries in its prefix, and pip inside the package.
foreach(header IN ITEMS ATen/core/Tensor.h pybind11/pybind11.h)
  unset(folder)
  find_path(folder ${header} HINTS ${torch_root}/include ${torch_prefix}/include REQUIRED NO_CACHE)
  target_include_directories(_C SYSTEM PRIVATE ${folder})
endforeach()
foreach(name IN ITEMS c10 torch_cpu torch_python)
  unset(library)
  find_library(library ${name} HINTS ${torch_root}/lib ${torch_prefix}/lib REQUIRED NO_CACHE)
  target_link_libraries(_C PRIVATE ${library})
endforeach()

set_target_properties(cairn_cli PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _C cairn cairn_cli DESTINATION torch_cairn)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/torch-version ${torch_version})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch-version DESTINATION torch_cairn)
