#include "launcher/agent/guard.h"

#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "launcher/agent/descendants.h"
#include "launcher/core/job.h"
#include "launcher/os/process.h"

enum { POLL_NS = 100000000 };

static _Atomic int64_t *shared_deadline_ms;

void guard_set_deadline(int64_t deadline_ms)
{
    *shared_deadline_ms = deadline_ms;
}

static int agent_body(void *context)
{
    int (**agent)(void) = context;
    descendants_adopt_orphans();
    return (*agent)();
}

static int wait_for(pid_t agent, const sigset_t *signals)
{
    for (bool was_frozen = false;;) {
        int status, number = sigtimedwait(signals, NULL, &(struct timespec){.tv_nsec = POLL_NS});
        int64_t deadline_ms = *shared_deadline_ms;
        was_frozen |= deadline_ms && clock_now_ms() >= deadline_ms;
        if (was_frozen || (number > 0 && number != SIGCHLD))
            kill(agent, was_frozen ? SIGKILL : number);
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (pid != agent)
                continue;
            descendants_kill_all();
            if (was_frozen)
                fputs("the agent was frozen for over --node-timeout, and was killed\n", stderr);
            else if (WIFSIGNALED(status))
                fprintf(stderr, "the agent was killed by signal %d\n", WTERMSIG(status));
            return process_exit_code(status);
        }
    }
}

int guard_run(int (*agent)(void), char **argv)
{
    static const int passed_on[] = {SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&signals, passed_on[i]);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    descendants_adopt_orphans();
    shared_deadline_ms = mmap(NULL, sizeof *shared_deadline_ms, PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct error error;
    struct process_options options = {.stdio = {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO},
                                      .death_signal = GUARD_DIED_SIGNAL,
                                      .context = &agent};
    pid_t pid = shared_deadline_ms == MAP_FAILED ? error_errno(&error, "cannot map memory")
                                                 : process_fork(agent_body, &options, &error);
    if (pid < 0) {
        fprintf(stderr, "%s\n", error.text);
        return EXIT_OWN_FAILURE;
    }
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    process_rename(argv, "ddguard");
    return wait_for(pid, &signals);
}
