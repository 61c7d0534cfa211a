/* The interpreter's registers for one block. Each thread has its own, on the heap: callers run ops
 * too, and their stacks may be small. */
#ifndef CAIRN_CPU_INTERPRETER_REGISTERS_H
#define CAIRN_CPU_INTERPRETER_REGISTERS_H

enum { CAIRN_REGISTER_BYTES = 128 << 10 };

/* NULL if there is no memory. */
char *cairn_own_registers(void);

#endif
