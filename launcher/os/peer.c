#include "launcher/os/peer.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/file.h"

bool peer_is_own_user(int fd, pid_t *pid)
{
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        return false;
    if (pid)
        *pid = peer.pid;
    return peer.uid == geteuid();
}

struct sockaddr_un peer_address(const char *format, ...)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX}; /* the leading NUL makes it abstract */
    va_list args;
    va_start(args, format);
    vsnprintf(address.sun_path + 1, sizeof address.sun_path - 1, format, args);
    va_end(args);
    return address;
}

int peer_connect(const struct sockaddr_un *address)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (connect(fd, (const struct sockaddr *)address, sizeof *address) < 0 ||
                    !peer_is_own_user(fd, NULL)))
        file_close(&fd);
    return fd;
}
