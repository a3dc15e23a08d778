/* The boundary between Python and the kernels. It turns a flat list of fields (integers, floats, buffers and
 * handles) into operations, programs and runs. It checks every size and index, so the kernels check nothing.
 *
 * Calls go one way: the host calls boundary_programs.c, which calls boundary_operations.c. Both read their fields
 * through the functions that the host supplies. The host is module.c, or tests/kernels/remote.c under an emulator.
 */
#pragma once

#include "kernels.h"

enum { MAX_SIZE = 1 << 24 };

/* The host defines this type and the six functions below, which give the fields one by one. After a failure they
 * give zeros and NULL, so a caller can go on reading and check once at the end. */
typedef struct Fields Fields;

typedef enum { READ, OPTIONAL, WRITE } Access;

bool require(Fields *, bool holds, const char *message); /* Returns false after any failure so far. */
int64_t next_integer(Fields *);
float next_real(Fields *);
void *next_memory(Fields *, size_t bytes, Access, const char *name); /* The buffer must have exactly that size. */
const Operation *next_operation(Fields *);
void *allocate(Fields *, size_t bytes); /* The memory is zeroed, and lives as long as the object being made. */

/* The results of the functions below are valid only if nothing has failed. */

/* boundary_operations.c defines these two. */
int next_between(Fields *, int least, int most, const char *message);
Operation read_single_operation(Fields *, Kind);

/* boundary_programs.c defines these three, which the host calls. `read_operation` reads an operation or a whole
 * program. `look_up` is the embedding look-up: it writes the weight rows of some outputs of a linear operation. */
Operation read_operation(Fields *);
Run read_run(Fields *);
void look_up(Fields *);
