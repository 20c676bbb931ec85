/* ddagent runs one node's share of a job. It is two processes, each of which cleans up after the
 * other: the agent proper, and its guard. */
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/agent/agent.h"
#include "launcher/agent/guard.h"
#include "launcher/agent/setup.h"
#include "launcher/core/job.h"
#include "launcher/doctor/examine.h"
#include "launcher/os/process.h"

static bool has_channel(void)
{
    struct stat input;
    return fstat(STDIN_FILENO, &input) == 0 && (S_ISFIFO(input.st_mode) || S_ISSOCK(input.st_mode));
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], SETUP_REPORT_FLAG) == 0)
        return setup_report();
    if (argc > 1 && strcmp(argv[1], EXAMINE_FLAG) == 0)
        return examine_main(argc > 2);
    if (argc > 1 || !has_channel()) {
        fputs("ddagent is started by ddlaunch, and takes no arguments\n", stderr);
        return EXIT_USAGE;
    }
    process_init();
    if (sodium_init() < 0)
        return EXIT_OWN_FAILURE;
    return guard_run(agent_run, argv);
}
