#!/usr/bin/env bash
# Installs into a new prefix, then builds and runs examples with pkg-config and with CMake.
set -euo pipefail
source_dir=$1
build_dir=$2
write_classifier=$3
scratch=$(mktemp -d)
export CAIRN_CACHE_DIR=$scratch/cache
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cmake --install "$build_dir" --prefix "$scratch/prefix" >/dev/null
prefix/bin/cairn info | grep '^threads'

PKG_CONFIG_PATH=$(dirname "$(find "$scratch/prefix" -name cairn.pc)")
export PKG_CONFIG_PATH
read -ra flags <<<"$(pkg-config --cflags --libs cairn)"
cc -std=c11 -Wall -Wpedantic -Werror "$source_dir/examples/streams.c" "${flags[@]}" -o example
LD_LIBRARY_PATH=$(pkg-config --variable=libdir cairn) ./example

# A model file runs from a copy of the example, with only the public headers and with no compiler.
test -z "$(find prefix -name 'private*')"
"$write_classifier" model.cairn
prefix/bin/cairn inspect model.cairn | grep 'scores: float32 \[1, 6\]'
cp "$source_dir/examples/classify.c" .
cc -std=c11 -Wall -Wpedantic -Werror classify.c "${flags[@]}" -o classify
printf 'P6 1 1 255\n\xff\x80\x00' >orange.ppm
classes=$(CAIRN_CC=none LD_LIBRARY_PATH=$(pkg-config --variable=libdir cairn) \
  ./classify model.cairn orange.ppm)
diff <(echo "$classes") <(printf '%s\n' 0 5 1 4 2)

cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.21)
project(user C)
find_package(cairn 0.1 REQUIRED)
add_executable(example "$source_dir/examples/streams.c")
target_link_libraries(example PRIVATE cairn::cairn)
END
cmake -S . -B user -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build user >/dev/null
user/example
