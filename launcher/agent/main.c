/* ddagent runs one node's share of a job. It is two processes, each of which cleans up after the
 * other: the agent proper, and its parent, the guard, which only waits for it. */
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/agent/agent.h"
#include "launcher/agent/descendants.h"
#include "launcher/agent/setup.h"
#include "launcher/core/job.h"
#include "launcher/doctor/examine.h"
#include "launcher/os/process.h"

static int agent_body(void *unused)
{
    (void)unused;
    descendants_adopt_orphans();
    return agent_run();
}

static int guard(pid_t agent, const sigset_t *signals)
{
    for (;;) {
        int status, number = sigwaitinfo(signals, NULL);
        if (number > 0 && number != SIGCHLD)
            kill(agent, number);
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (pid != agent)
                continue;
            descendants_kill_all();
            if (WIFSIGNALED(status))
                fprintf(stderr, "the agent was killed by signal %d\n", WTERMSIG(status));
            return process_exit_code(status);
        }
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], SETUP_REPORT_FLAG) == 0)
        return setup_report();
    if (argc > 1 && strcmp(argv[1], EXAMINE_FLAG) == 0)
        return examine_main(argc > 2);
    if (argc > 1 || isatty(STDIN_FILENO)) {
        fputs("ddagent is started by ddlaunch, and takes no arguments\n", stderr);
        return EXIT_USAGE;
    }
    process_init();
    if (sodium_init() < 0)
        return EXIT_OWN_FAILURE;
    descendants_adopt_orphans();

    static const int passed_on[] = {SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&signals, passed_on[i]);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    struct error error;
    struct process_options options = {.stdio = {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO},
                                      .death_signal = AGENT_GUARD_DIED};
    pid_t agent = process_fork(agent_body, &options, &error);
    if (agent < 0) {
        fprintf(stderr, "%s\n", error.text);
        return EXIT_OWN_FAILURE;
    }
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    process_rename(argv, "ddguard");
    return guard(agent, &signals);
}
