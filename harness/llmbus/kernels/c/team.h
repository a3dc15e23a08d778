/* A work-stealing scheduler for the threads of one parallel region, which go through a series of phases.
 *
 * Each thread owns a stretch of a phase's tasks, so that it reads memory in order, and then helps with the others'
 * stretches. A phase ends when its tasks are done, not when every thread has arrived: the event loop and Redis take
 * a core now and then, and a thread that lost its core is not waited for. Counters only grow, so a thread that is
 * late finds the phases that it missed used up.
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

/* Takes the next of this phase's `count` tasks. If none is left, it waits until all are done and returns false. */
bool next_task(Team *, int count, int *task);

#define EACH_TASK(task, team, count) for (int task; next_task(team, count, &task);)

/* Where one row is too little work for a task, EACH_OF_ROWS gives each task several rows of a large batch. */
static inline int rows_a_task(const Team *team, int rows) { return 1 + rows / (16 * team->threads); }

#define EACH_OF_ROWS(row, team, rows)                                                 \
    EACH_TASK(task, team, (rows + rows_a_task(team, rows) - 1) / rows_a_task(team, rows)) \
    for (int size = rows_a_task(team, rows), row = task * size; row < (task + 1) * size && row < rows; row++)
