#include "launcher/os/peer.h"

#include <sys/socket.h>
#include <unistd.h>

bool peer_is_own_user(int fd, pid_t *pid)
{
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        return false;
    if (pid)
        *pid = peer.pid;
    return peer.uid == geteuid();
}
