#include "launcher/os/logfile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

static void start_file(struct logfile *log)
{
    int fd = log->path ? open(log->path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666) : -1;
    log->failure = fd >= 0 ? 0 : log->path ? errno : ENOENT;
    log->current =
        (struct logfile_part){fd, fd < 0 ? 0 : lseek(fd, 0, SEEK_END), log->total, log->total};
}

void logfile_open(struct logfile *log, char *path, int64_t cap_bytes)
{
    *log = (struct logfile){.cap_bytes = cap_bytes, .old.fd = -1};
    log->path = path;
    start_file(log);
}

void logfile_close(struct logfile *log)
{
    file_close(&log->old.fd);
    file_close(&log->current.fd);
    free(log->path);
}

static void rotate(struct logfile *log)
{
    char *old_path = xasprintf("%s.1", log->path);
    if (rename(log->path, old_path) < 0)
        unlink(log->path);
    free(old_path);
    file_close(&log->old.fd);
    log->old = log->current;
    start_file(log);
}

void logfile_append(struct logfile *log, const void *bytes, size_t length)
{
    struct logfile_part *part = &log->current;
    if (log->cap_bytes && part->position + part->end - part->start >= log->cap_bytes)
        rotate(log);
    if (part->fd >= 0 && file_write_all(part->fd, bytes, length) < 0) {
        log->failure = errno;
    } else if (part->fd >= 0) {
        /* After a hole, only what follows it can be found again by its offset. */
        if (part->end != log->total) {
            part->start = log->total;
            part->position = lseek(part->fd, 0, SEEK_CUR) - (int64_t)length;
        }
        part->end = log->total + (int64_t)length;
        log->failure = 0;
    }
    log->total += (int64_t)length;
}

size_t logfile_read(const struct logfile *log, int64_t *offset, void *bytes, size_t size)
{
    const struct logfile_part *part = *offset < log->old.end ? &log->old : &log->current;
    if (*offset < part->start)
        *offset = part->start;
    if (part->end - *offset < (int64_t)size)
        size = *offset < part->end ? (size_t)(part->end - *offset) : 0;
    ssize_t got = size ? pread(part->fd, bytes, size, part->position + *offset - part->start) : 0;
    if (got <= 0)
        *offset = part == &log->old ? part->end : log->total;
    return got > 0 ? (size_t)got : 0;
}
