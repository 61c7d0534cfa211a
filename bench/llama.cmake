# Included in llama.cpp's own project when pip builds llama-cpp-python for `make bench`.

# Its best code for this CPU. These are its defaults, which the benchmark does not leave to chance.
set(GGML_NATIVE ON CACHE BOOL "" FORCE)
set(GGML_CPU_REPACK ON CACHE BOOL "" FORCE)
set(GGML_LLAMAFILE ON CACHE BOOL "" FORCE)

# The image models and the command-line tools' library only lengthen the build.
set(LLAVA_BUILD OFF CACHE BOOL "" FORCE)
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
