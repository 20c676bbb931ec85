/* The commands that find a job by name: status, attach, logs and stop. */
#pragma once

#include <stdbool.h>

bool jobs_is_command(const char *word);
/* Takes main's arguments. Returns the exit status. */
int jobs_main(int argc, char **argv);
bool jobs_is_running(const char *name);
