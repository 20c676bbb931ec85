/* Who is at the other end of a Unix socket. Abstract ones have no permissions, so both ends ask. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* `pid` may be NULL. */
bool peer_is_own_user(int fd, pid_t *pid);
