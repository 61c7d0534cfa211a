/* One call of the C API's ops, with arguments from the input. */
#ifndef CAIRN_TESTS_FUZZ_CALLS_H
#define CAIRN_TESTS_FUZZ_CALLS_H

#include "arguments.h"

/* The same input makes the same call. A heavy one is made only while the stream is recorded. */
cairn_status call_some_op(source *given, cairn_stream *on, cairn_generator *drawing);

#endif
