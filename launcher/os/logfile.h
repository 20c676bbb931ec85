/* A stream's file. At its cap it becomes NAME.1, replacing the one before. Offsets
 * count from the start of the stream. A failed write loses those bytes and nothing else. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { LOGFILE_CAP_BYTES = 32 << 20 };

struct logfile {
    char *path;        /* NULL: no file */
    int64_t cap_bytes; /* 0: none */
    struct logfile_part {
        int fd;
        int64_t position; /* of `start`, in the file */
        int64_t start, end;
    } old, current;
    int64_t total;
    int failure; /* the errno of the last write, or 0 */
};

/* `path` is taken over, and may be NULL. */
void logfile_open(struct logfile *log, char *path, int64_t cap_bytes);
void logfile_close(struct logfile *log);
void logfile_append(struct logfile *log, const void *bytes, size_t length);
/* Reads from `*offset`, first moving it past whatever is no longer held. */
size_t logfile_read(const struct logfile *log, int64_t *offset, void *bytes, size_t size);
