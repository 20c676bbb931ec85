/* slow_link TAP TAP DELAY_MS: carries frames between two tap devices, each after a delay, until its
 * input ends. It gives the benchmarks latency on kernels that have no netem. */
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"

enum { FRAME_BYTES = 1600, FRAMES_IN_FLIGHT = 1 << 16 };

static struct frame {
    double due_s;
    int to;
    ssize_t length;
    char bytes[FRAME_BYTES];
} frames[FRAMES_IN_FLIGHT];

static int open_tap(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) < 0)
        err(1, "%s", name);
    return fd;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    double delay_s = strtod(argv[3], NULL) / 1000;
    struct pollfd fds[] = {
        {open_tap(argv[1]), POLLIN, 0}, {open_tap(argv[2]), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    for (size_t taken = 0, given = 0; !fds[2].revents;) {
        for (int side = 0; side < 2; side++)
            for (; taken - given < FRAMES_IN_FLIGHT; taken++) {
                struct frame *frame = &frames[taken % FRAMES_IN_FLIGHT];
                if ((frame->length = read(fds[side].fd, frame->bytes, FRAME_BYTES)) <= 0)
                    break;
                frame->to = fds[!side].fd;
                frame->due_s = clock_now_seconds() + delay_s;
            }
        double wait_s = 0;
        for (; given < taken; given++) {
            const struct frame *frame = &frames[given % FRAMES_IN_FLIGHT];
            if ((wait_s = frame->due_s - clock_now_seconds()) > 0)
                break;
            if (write(frame->to, frame->bytes, (size_t)frame->length) < 0)
                warn("a frame was lost");
        }
        time_t whole_s = (time_t)wait_s;
        struct timespec wait = {whole_s, (long)((wait_s - (double)whole_s) * 1e9)};
        ppoll(fds, 3, given < taken ? &wait : NULL, NULL);
    }
    return 0;
}
