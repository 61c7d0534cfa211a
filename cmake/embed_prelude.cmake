# Writes <name>.c, which defines the text that generated source starts with. The later arguments are
# the headers that the prelude includes, outermost first.
function(embed_prelude name prelude)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${prelude} ${ARGN})
  file(READ ${prelude} text)
  foreach(header IN LISTS ARGN)
    file(READ ${header} included)
    string(REPLACE "#include \"${header}\"" "${included}" text "${text}")
  endforeach()
  string(REPLACE "#include <stdint.h>" "" text "${text}")
  string(HEX "${text}" text)
  string(REGEX REPLACE "(..)" "0x\\1," text "${text}")
  file(CONFIGURE OUTPUT ${name}.c CONTENT "const char ${name}[] = {${text}0};\n")
  set(sources ${sources} ${CMAKE_CURRENT_BINARY_DIR}/${name}.c PARENT_SCOPE)
endfunction()

embed_prelude(cairn_prelude cpu/codegen/prelude.h cpu/codegen/scalars.h cpu/simd/maths.h)
embed_prelude(cairn_triton_prelude triton/emit/prelude.h cpu/codegen/scalars.h cpu/simd/maths.h
  triton/run/frame.h)
