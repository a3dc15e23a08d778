/* The work stealing that team.h describes. */
#include "team.h"

#include <time.h>

enum { SPINS = 2000 /* about 50 microseconds */ };

static void relax(void) {
#if defined __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("yield");
#endif
}

/* Waits until the counter reaches `wanted`. After a long wait, the thread that holds the last task has probably lost
 * its core, and a short sleep offers it this one. */
static void await(Counter *counter, int64_t wanted) {
    for (long spins = 0; atomic_load_explicit(&counter->value, memory_order_acquire) < wanted; spins++) {
        if (spins < SPINS) relax();
        else nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL);
    }
}

bool next_task(Team *team, int count, int *task) {
    for (; team->emptied < team->threads; team->emptied++) {
        int owner = (team->self + team->emptied) % team->threads;
        int64_t first = team->earlier + (int64_t)count * owner / team->threads;
        int64_t end = team->earlier + (int64_t)count * (owner + 1) / team->threads;
        _Atomic int64_t *taken = &team->taken[owner].value;
        int64_t seen = atomic_load_explicit(taken, memory_order_relaxed), next;
        while ((next = seen > first ? seen : first) < end)
            if (atomic_compare_exchange_weak(taken, &seen, next + 1)) {
                *task = next - team->earlier;
                team->finished++;
                return true;
            }
    }
    if (team->finished) atomic_fetch_add(&team->done->value, team->finished);
    team->earlier += count;
    team->emptied = team->finished = 0;
    await(team->done, team->earlier);
    return false;
}
