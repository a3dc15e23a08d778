/* Shares out the tasks of one phase after another among the threads of a parallel region.
 *
 * Each thread has a stretch of a phase's tasks, so that it reads memory in order, and then helps
 * with the others'. A phase ends when its tasks are done, not when every thread has arrived: the
 * event loop and Redis take a core now and then, and a thread that lost its own is not waited for.
 * Counters only grow, so a thread that is late finds the phases that it missed used up.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    _Alignas(128) _Atomic int64_t value; /* alone in its pair of cache lines */
} Counter;

/* One thread's view of the team. */
typedef struct {
    Counter *done, *taken; /* `taken` has one for each thread's stretch */
    int threads, self;
    int64_t earlier;       /* tasks of the phases before this one */
    int emptied, finished; /* in this phase: stretches found empty, and tasks done by this thread */
} Team;

/* The next of this phase's `count` tasks; or false, once all of them are done. */
bool next_task(Team *, int count, int *task);

#define EACH_TASK(task, team, count) for (int task; next_task(team, count, &task);)

/* For work on a row that is over as soon as a task is taken. Of many rows, a task is several. */
static inline int rows_a_task(const Team *team, int rows) { return 1 + rows / (16 * team->threads); }

#define EACH_OF_ROWS(row, team, rows)                                                 \
    EACH_TASK(task, team, (rows + rows_a_task(team, rows) - 1) / rows_a_task(team, rows)) \
    for (int size = rows_a_task(team, rows), row = task * size; row < (task + 1) * size && row < rows; row++)
