add_executable(test_faults sweep.c scenarios.c inject.c ../samples.c ../every_opcode.c)
target_link_libraries(test_faults PRIVATE test_support)

file(STRINGS inject.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^WRAP[A-Z_]*\\(([A-Za-z0-9_]+),.*" "LINKER:--wrap=\\1")
target_link_options(test_faults PRIVATE ${wrapped})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS inject.c)

foreach(part IN ITEMS starting_up eager_work graphs compiling paging files staging a_peer models
    opcodes)
  add_test(NAME faults.${part} COMMAND test_faults ${part})
  set_tests_properties(faults.${part} PROPERTIES
    ENVIRONMENT CAIRN_NUM_THREADS=2 LABELS faults TIMEOUT 3000)
endforeach()
