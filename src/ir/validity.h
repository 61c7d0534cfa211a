/* Which bytes of a buffer come from an op that failed. Call these in the order that ops run. */
#ifndef CAIRN_IR_VALIDITY_H
#define CAIRN_IR_VALIDITY_H

#include "base/status.h"
#include "cairn/host.h"
#include "ir/byteset.h"

/* How much of the view is invalid. If any is, `cause` gets the failed op's message. */
cairn_coverage cairn_find_invalid(const cairn_tensor *view, char cause[CAIRN_MESSAGE_SIZE]);

/* Gives CAIRN_INVALID_DATA, with a message about that cause. */
cairn_status cairn_fail_invalid_read(const char *cause);

/* Notes that the written operands were written. Those that were not also read are valid again. */
void cairn_mark_written(const cairn_operand *operands, int count);

/* Cannot fail: with no memory for the details, the whole buffer becomes invalid. */
void cairn_mark_invalid(const cairn_tensor *view, const char *cause);

#endif
