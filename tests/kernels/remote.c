/* The kernels as a program, for a CPU that has no Python here. `remote.py` is the other end.
 *
 * Each field comes on standard input as its length and its bytes, and gets an allocation of just
 * that size, so that AddressSanitizer sees any access outside it. Nothing is ever freed.
 */
#include <stdio.h>
#include <stdlib.h>

#include "boundary.h"

struct Fields {
    struct {
        void *data;
        size_t bytes;
    } written[MAX_GIVEN];
    int count;
};

static void *receive(size_t *bytes) {
    if (fread(bytes, sizeof *bytes, 1, stdin) != 1) exit(0);
    void *data = *bytes ? malloc(*bytes) : NULL;
    if (*bytes && fread(data, *bytes, 1, stdin) != 1) exit(1);
    return data;
}

bool require(Fields *fields, bool holds, const char *message) {
    (void)fields;
    if (!holds) fputs(message, stderr), exit(1);
    return true;
}

void *next_memory(Fields *fields, size_t wanted, Access access, const char *name) {
    size_t bytes;
    void *data = receive(&bytes);
    require(fields, bytes == wanted || (access == OPTIONAL && !bytes), name);
    if (access == WRITE) fields->written[fields->count].data = data, fields->written[fields->count++].bytes = bytes;
    return data;
}

int64_t next_integer(Fields *fields) { return *(int64_t *)next_memory(fields, 8, READ, "integer"); }
float next_real(Fields *fields) { return *(float *)next_memory(fields, 4, READ, "real"); }
const Operation *next_operation(Fields *fields) { return (const Operation *)next_integer(fields); }
void *allocate(Fields *fields, size_t bytes) { return (void)fields, calloc(1, bytes); }

int main(void) {
    Isa usable[MAX_ISAS];
    int count = find_instruction_sets(usable);
    for (int i = 0; i < count; i++) printf("%s%c", usable[i].name, i + 1 < count ? ' ' : '\n');
    for (;;) {
        fflush(stdout);
        Fields fields = {0};
        int call = next_integer(&fields);
        if (call == 0) {
            Operation *op = malloc(sizeof *op);
            *op = read_operation(&fields);
            fwrite(&op, sizeof op, 1, stdout);
            continue;
        }
        if (call == 1) {
            Run run = read_run(&fields);
            run_program(&run);
        } else {
            look_up(&fields);
        }
        for (int i = 0; i < fields.count; i++) fwrite(fields.written[i].data, fields.written[i].bytes, 1, stdout);
    }
}
