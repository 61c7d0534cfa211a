/* The size of a thread's message, and of a stream's. The sanitizer's reports quote two stacks;
 * other copies that are kept are cut to CAIRN_MESSAGE_SIZE. */
#ifndef CAIRN_BASE_MESSAGE_H
#define CAIRN_BASE_MESSAGE_H

enum { CAIRN_LONGEST_MESSAGE = 4096 };

#endif
