/* The least that any store could do for one ADD at a time: wait, receive, send eight bytes. It
 * keeps and parses nothing. The benchmark starts it like store_serve, to show the kernel's share.
 */
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/address.h"
#include "base/alloc.h"
#include "rendezvous/store_protocol.h"

enum { GREETING_BYTES = 5, NONCE_BYTES = 4 };

static void watch(int poller, int fd)
{
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN | EPOLLET, {.fd = fd}});
}

static void answer(int fd)
{
    char request[4096];
    ssize_t got = recv(fd, request, sizeof request, 0);
    if (got <= 0)
        close(fd);
    else if (request[0] == STORE_ADD)
        send(fd, request, sizeof(int64_t), 0);
    else if (request[0] == STORE_PING || got > GREETING_BYTES)
        send(fd, request + got - NONCE_BYTES, NONCE_BYTES, 0);
}

int main(void)
{
    struct address address;
    int port, listener = socket_listen(ADDRESS_LOOPBACK, 0), poller = epoll_create1(0);
    if (socket_local_address(listener, &address, &port) < 0)
        return 1;
    dprintf(STDOUT_FILENO, "%d\n", port);
    watch(poller, listener);
    watch(poller, STDIN_FILENO);
    for (struct epoll_event ready[256];;) {
        for (int i = 0, count = epoll_wait(poller, ready, COUNT_OF(ready), -1); i < count; i++) {
            int fd = ready[i].data.fd;
            if (fd == STDIN_FILENO)
                return 0;
            if (fd != listener)
                answer(fd);
            else
                while ((fd = socket_accept(listener, &address)) >= 0)
                    watch(poller, fd);
        }
    }
}
