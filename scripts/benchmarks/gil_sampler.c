/* Counts, at each tick of processor time, what the thread that it interrupts is doing. */
#include <Python.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

enum { HOLDS_THE_GIL, OUTSIDE_A_TASK, IN_A_TASK, KINDS };

atomic_long ticks[KINDS];
/* The other models may allocate on first use, which a signal handler must not. */
static _Thread_local int task_depth __attribute__((tls_model("initial-exec")));

void add_task_depth(int change) { task_depth += change; }

static void on_tick(int number) {
    ticks[PyGILState_Check() ? HOLDS_THE_GIL : task_depth ? IN_A_TASK : OUTSIDE_A_TASK]++;
}

/* 0 stops it. The kernel may round the interval up to its own tick. */
void sample_every(int microseconds) {
    struct sigaction action = {.sa_handler = on_tick, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &timer, NULL);
}
