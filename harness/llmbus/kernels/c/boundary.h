/* Makes operations and runs of plain fields. Every size and index is checked, so kernels check nothing. */
#pragma once

#include "kernels.h"

enum { MAX_SIZE = 1 << 24 };

/* The host's: it gives the fields one by one. After a failure it gives zeros and NULL. */
typedef struct Fields Fields;

typedef enum { READ, OPTIONAL, WRITE } Access;

bool require(Fields *, bool holds, const char *message); /* false after any failure */
int64_t next_integer(Fields *);
float next_real(Fields *);
void *next_memory(Fields *, size_t bytes, Access, const char *name); /* which must be that long */
const Operation *next_operation(Fields *);
void *allocate(Fields *, size_t bytes); /* zeroed, and lasting as long as what is being made */

/* What these return is of use only if nothing has failed. */
int next_between(Fields *, int least, int most, const char *message);
Operation read_operation(Fields *);
Program read_program(Fields *);
Run read_run(Fields *);

/* Writes the weights of some outputs of a linear operation. */
void look_up(Fields *);
