/* Writes the code that runs once for each box. It computes the values that are steady or affine
 * there, and shrinks the box until they really are: a comparison ends the box where its result
 * would change, and a division where its quotient would. */
#ifndef CAIRN_TRITON_EMIT_AFFINE_H
#define CAIRN_TRITON_EMIT_AFFINE_H

#include "triton/emit/uses.h"

/* The use is not irregular. NULL gives terms with no text. */
tt_terms cairn_tt_terms(tt_nest *nest, tt_use *use);

/* The terms as a tt_affine. */
const char *cairn_tt_affine(const tt_nest *nest, tt_terms terms);

#endif
