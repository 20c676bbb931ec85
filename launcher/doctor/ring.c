#include "launcher/doctor/ring.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/json_text.h"
#include "launcher/node/interfaces.h"

enum { PATIENCE_MS = 4000, CLOCK_ROUNDS = 8, CHUNK_BYTES = 256 << 10 };

static const double FLOOD_SECONDS = 0.4, WINDOW_SECONDS = 0.05;

/* The interface that NCCL would take, which is ddlaunch's choice unless the user made one. */
static const struct interface *find_interface(struct node_info *info, struct arena *arena,
                                              struct error *error)
{
    const char *nccl = getenv("NCCL_SOCKET_IFNAME"), *gloo = getenv("GLOO_SOCKET_IFNAME");
    const char *setting = nccl && *nccl ? nccl : arena_printf(arena, "=%s", gloo ? gloo : "");
    if (interfaces_discover(info, arena, error) < 0)
        return NULL;
    if (interfaces_restrict(info, setting, error) < 0) {
        error_write_prefix(error, "NCCL_SOCKET_IFNAME=%s", setting);
        return NULL;
    }
    const struct interface *chosen = info->interfaces;
    while (!chosen->is_eligible)
        chosen++;
    return chosen;
}

int ring_listen(json_t *report, struct error *error)
{
    struct arena arena = {0};
    struct node_info info = {0};
    const struct interface *chosen = find_interface(&info, &arena, error);
    int listener = chosen ? socket_listen(chosen->address, 0) : -1;
    if (chosen && listener < 0)
        error_write_errno(error, "cannot listen on %s", chosen->name);
    if (listener >= 0) {
        struct ifreq request = {0};
        snprintf(request.ifr_name, sizeof request.ifr_name, "%s", chosen->name);
        ioctl(listener, SIOCGIFMTU, &request);
        json_object_update_new(report,
                               json_pack("{so ss si si sb}", "interface", json_text(chosen->name),
                                         "address", address_format(chosen->address).text,
                                         "speed_mbps", chosen->speed_mbps, "mtu", request.ifr_mtu,
                                         "is_last_resort", chosen->is_last_resort));
    }
    arena_free(&arena);
    return listener;
}

static bool await(int fd, short events, int timeout_ms)
{
    bool is_ready = TEMP_FAILURE_RETRY(poll(&(struct pollfd){fd, events, 0}, 1, timeout_ms)) > 0;
    if (!is_ready)
        errno = ETIMEDOUT;
    return is_ready;
}

static void make_blocking(int fd)
{
    struct timeval patience = clock_timeval(PATIENCE_MS);
    fcntl(fd, F_SETFL, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static double wall_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The server tells the time for each byte of the first few, and then floods the client. */
static void *serve(void *context)
{
    int listener = *(int *)context;
    struct address peer;
    int fd = await(listener, POLLIN, PATIENCE_MS) ? socket_accept(listener, &peer) : -1;
    if (fd < 0)
        return NULL;
    make_blocking(fd);
    char *chunk = xcalloc(CHUNK_BYTES, 1);
    int round = 0;
    for (; round <= CLOCK_ROUNDS && recv(fd, chunk, 1, 0) == 1; round++)
        if (round < CLOCK_ROUNDS)
            send(fd, &(double){wall_seconds()}, sizeof(double), MSG_NOSIGNAL);
    for (double end = clock_now_seconds() + FLOOD_SECONDS + PATIENCE_MS / 1000.0;
         round > CLOCK_ROUNDS && clock_now_seconds() < end &&
         send(fd, chunk, CHUNK_BYTES, MSG_NOSIGNAL) > 0;)
        ;
    free(chunk);
    close(fd);
    return NULL;
}

/* How far the peer's clock is ahead, from the quickest round. */
static bool compare_clocks(int fd, double *ahead)
{
    double quickest = INFINITY, theirs;
    for (int round = 0; round < CLOCK_ROUNDS; round++) {
        double before = wall_seconds();
        if (send(fd, "?", 1, MSG_NOSIGNAL) != 1 ||
            recv(fd, &theirs, sizeof theirs, MSG_WAITALL) != sizeof theirs)
            return false;
        double took = wall_seconds() - before;
        if (took < quickest) {
            quickest = took;
            *ahead = theirs - (before + took / 2);
        }
    }
    return isfinite(*ahead);
}

/* The best of several windows, since a busy processor only ever makes it look worse. 0 if the flood
 * does not come through. */
static double measure_gbps(int fd)
{
    char *chunk = xcalloc(CHUNK_BYTES, 1);
    double start = clock_now_seconds(), window = start, bytes = 0, best = 0;
    ssize_t got = send(fd, "!", 1, MSG_NOSIGNAL);
    while (got > 0 && window - start < FLOOD_SECONDS &&
           (got = recv(fd, chunk, CHUNK_BYTES, 0)) > 0) {
        double now = clock_now_seconds();
        bytes += (double)got;
        if (now - window >= WINDOW_SECONDS) {
            best = fmax(best, 8e-9 * bytes / (now - window));
            window = now;
            bytes = 0;
        }
    }
    free(chunk);
    return got > 0 ? best : 0;
}

static json_t *test_link(struct address next, int port)
{
    struct address source;
    int source_port, fd = socket_connect(next, port);
    double ahead = NAN;
    bool is_open = fd >= 0 && await(fd, POLLOUT, PATIENCE_MS) && (errno = socket_error(fd)) == 0 &&
                   socket_local_address(fd, &source, &source_port) == 0;
    if (is_open)
        make_blocking(fd);
    json_t *link = is_open && compare_clocks(fd, &ahead)
                       ? json_pack("{ss sf sf}", "source", address_format(source).text,
                                   "clock_ahead", ahead, "gbps", measure_gbps(fd))
                       : json_pack("{ss}", "error", strerror(errno));
    file_close(&fd);
    return link;
}

void ring_test(json_t *report, int listener, struct address next, int port)
{
    pthread_t server;
    bool is_serving = pthread_create(&server, NULL, serve, &listener) == 0;
    json_object_set_new(report, "link", test_link(next, port));
    if (is_serving)
        pthread_join(server, NULL);
}
