/* Kernel programs in a model file's table. */
#ifndef CAIRN_MODEL_PROGRAMS_H
#define CAIRN_MODEL_PROGRAMS_H

#include "base/list.h"
#include "ir/program.h"
#include "model/words.h"

void cairn_write_program(cairn_words *words, const cairn_program *program);

/* Builds it afresh, so that it is sound, and adds it to `programs`. That and `failures` get blocks
 * from malloc, which point into the words. */
void cairn_read_program(cairn_words *words, cairn_list *programs, cairn_list *failures);

#endif
