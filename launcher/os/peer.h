/* Who is at the other end of a Unix socket. Abstract ones have no permissions, so both ends ask. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>
#include <sys/un.h>

#include "base/alloc.h"

/* An abstract socket's. */
struct sockaddr_un peer_address(const char *format, ...) PRINTF_LIKE(1, 2);
/* A stream to a listener of our own user, or -1. */
int peer_connect(const struct sockaddr_un *address);
/* `pid` may be NULL. */
bool peer_is_own_user(int fd, pid_t *pid);
