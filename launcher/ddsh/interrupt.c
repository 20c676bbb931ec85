#include "launcher/ddsh/interrupt.h"

#include <errno.h>
#include <signal.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/file.h"

enum { SECOND_PRESS_MS = 1000 };

static const int caught[] = {SIGINT, SIGTERM, SIGHUP};
static struct sigaction saved[COUNT_OF(caught)];
static volatile sig_atomic_t ending_signal;
static int wake_fd = -1;
static bool one_press_ends;

static void handle(int number)
{
    static int64_t pressed_at_ms = -SECOND_PRESS_MS;
    int saved_errno = errno;
    int64_t now_ms = clock_now_ms();
    if (number != SIGINT || one_press_ends || now_ms - pressed_at_ms < SECOND_PRESS_MS)
        ending_signal = number;
    pressed_at_ms = now_ms;
    eventfd_write(wake_fd, 1);
    errno = saved_errno;
}

int interrupt_catch(bool batch, struct error *error)
{
    if ((wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return error_errno(error, "cannot watch for signals");
    one_press_ends = batch;
    ending_signal = 0;
    struct sigaction action = {.sa_handler = handle};
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < COUNT_OF(caught); i++)
        if (sigaction(caught[i], NULL, &saved[i]) == 0 && saved[i].sa_handler != SIG_IGN)
            sigaction(caught[i], &action, NULL);
    return wake_fd;
}

void interrupt_release(void)
{
    for (size_t i = 0; i < COUNT_OF(caught); i++)
        sigaction(caught[i], &saved[i], NULL);
    file_close(&wake_fd);
}

int interrupt_signal(void)
{
    return ending_signal;
}
