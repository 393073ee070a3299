/* Counts, at each tick of processor time, whether the thread that it interrupts holds the GIL. */
#include <Python.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

atomic_long ticks[2]; /* without the GIL, and with it */

static void on_tick(int number) { ticks[PyGILState_Check()]++; }

/* 0 stops it. The kernel may round the interval up to its own tick. */
void sample_every(int microseconds) {
    struct sigaction action = {.sa_handler = on_tick, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &timer, NULL);
}
