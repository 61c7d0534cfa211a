/* The blocks that fix the order of attention's sums, so that it is cut only between them. */
#ifndef CAIRN_IR_ATTENTION_H
#define CAIRN_IR_ATTENTION_H

/* A block has few enough queries and keys that its scores stay in L2. */
enum { CAIRN_QUERY_BLOCK = 96, CAIRN_KEY_BLOCK = 512 };

#endif
