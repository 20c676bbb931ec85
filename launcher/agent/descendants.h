/* Ends everything that this process started, however it hid.
 *
 * As a subreaper, the process inherits each descendant whose parent dies, setsid or not. It signals
 * only its own unreaped children and their groups, whose numbers cannot have been reused, and then
 * looks again. */
#pragma once

#include <sys/types.h>

#include "base/buffer.h"

struct descendant {
    pid_t pid, group;
    char name[16];
};

void descendants_adopt_orphans(void);
/* This process's children. The caller frees the array. */
struct descendant *descendants_list(size_t *count);
void descendants_signal(const struct descendant *child, int signal);
/* Kills and reaps until none is left, or until those left have resisted for some seconds. */
void descendants_kill_all(void);
