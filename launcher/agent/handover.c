#include "launcher/agent/handover.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/os/peer.h"

enum { NAME_BYTES = 12, NAME_LENGTH = 2 * NAME_BYTES };

struct handover {
    char name[NAME_LENGTH + 1];
    int listener, giver, spool;
    struct event *accepting, *receiving;
    handover_cb *callback;
    void *context;
};

/* One byte, with two descriptors attached. */
struct parcel {
    char byte;
    struct iovec part;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
    struct msghdr header;
};

static void parcel_init(struct parcel *parcel)
{
    *parcel = (struct parcel){
        .part = {&parcel->byte, 1},
        .header = {.msg_iov = &parcel->part,
                   .msg_iovlen = 1,
                   .msg_control = parcel->control,
                   .msg_controllen = sizeof parcel->control},
    };
}

static struct sockaddr_un socket_name(const char *name)
{
    return peer_address("ddagent-%s", name);
}

static char *spool_path(const char *name)
{
    return xasprintf("/tmp/ddlaunch-%s.unread", name);
}

static void release_giver(struct handover *handover)
{
    if (handover->receiving)
        event_free(handover->receiving);
    handover->receiving = NULL;
    file_close(&handover->giver);
}

static void receive_cb(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct handover *handover = context;
    struct parcel parcel;
    int fds[2];
    parcel_init(&parcel);
    if (recvmsg(fd, &parcel.header, MSG_CMSG_CLOEXEC) <= 0)
        return;
    const struct cmsghdr *attached = CMSG_FIRSTHDR(&parcel.header);
    if (!attached || attached->cmsg_len != CMSG_LEN(sizeof fds))
        return;
    memcpy(fds, CMSG_DATA(attached), sizeof fds);
    handover->callback(handover->context, fds[0], fds[1]);
}

static void accept_cb(evutil_socket_t listener, short what, void *context)
{
    (void)what;
    struct handover *handover = context;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0 || !peer_is_own_user(fd, NULL)) {
        file_close(&fd);
        return;
    }
    release_giver(handover);
    handover->giver = fd;
    handover->receiving =
        event_new(event_get_base(handover->accepting), fd, EV_READ, receive_cb, handover);
    event_add(handover->receiving, NULL);
}

struct handover *handover_create(struct event_base *base, handover_cb *callback, void *context)
{
    struct handover *handover = xcalloc(1, sizeof *handover);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    *handover = (struct handover){
        .listener = fd, .giver = -1, .spool = -1, .callback = callback, .context = context};
    uint8_t random[NAME_BYTES];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(handover->name, sizeof handover->name, random, sizeof random);
    struct sockaddr_un address = socket_name(handover->name);
    handover->accepting = event_new(base, fd, EV_READ | EV_PERSIST, accept_cb, handover);
    if (fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 8) == 0)
        event_add(handover->accepting, NULL);
    return handover;
}

void handover_destroy(struct handover *handover)
{
    if (!handover)
        return;
    file_close(&handover->spool);
    release_giver(handover);
    event_free(handover->accepting);
    file_close(&handover->listener);
    free(handover);
}

const char *handover_name(const struct handover *handover)
{
    return handover->name;
}

int handover_spool(struct handover *handover, const void *bytes, size_t length)
{
    if (handover->spool < 0) {
        char *path = spool_path(handover->name);
        handover->spool = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        free(path);
    }
    struct buffer frame = {0};
    buffer_add_u32(&frame, (uint32_t)length);
    buffer_add(&frame, bytes, length);
    int result =
        handover->spool < 0 ? -1 : file_write_all(handover->spool, frame.data, frame.length);
    buffer_free(&frame);
    if (result < 0 && handover->spool >= 0) {
        file_close(&handover->spool);
        handover_remove_spool(handover->name);
    }
    return result;
}

bool handover_give(const char *name, int in_fd, int out_fd)
{
    struct sockaddr_un address = socket_name(name);
    int fds[] = {in_fd, out_fd}, fd = peer_connect(&address);
    struct parcel parcel;
    parcel_init(&parcel);
    struct cmsghdr attached = {CMSG_LEN(sizeof fds), SOL_SOCKET, SCM_RIGHTS};
    memcpy(parcel.control, &attached, sizeof attached);
    memcpy(parcel.control + CMSG_LEN(0), fds, sizeof fds);
    /* An agent that exits with our parcel unread resets the socket rather than closing it. */
    bool given = fd >= 0 && sendmsg(fd, &parcel.header, 0) > 0 &&
                 TEMP_FAILURE_RETRY(read(fd, &parcel.byte, 1)) == 0;
    file_close(&fd);
    return given;
}

FILE *handover_open_spool(const char *name)
{
    if (strlen(name) != NAME_LENGTH || name[strspn(name, "0123456789abcdef")])
        return NULL;
    char *path = spool_path(name);
    struct stat status;
    int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    free(path);
    if (fd >= 0 && fstat(fd, &status) == 0 && status.st_uid == geteuid())
        return fdopen(fd, "r");
    file_close(&fd);
    return NULL;
}

void handover_remove_spool(const char *name)
{
    char *path = spool_path(name);
    unlink(path);
    free(path);
}
