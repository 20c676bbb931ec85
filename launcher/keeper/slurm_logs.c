#include "launcher/keeper/slurm_logs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

enum { LOG_LIMIT = 4, CHUNK_BYTES = 65536, FOLLOW_LIMIT_BYTES = 64 << 20 /* at a time */ };

struct slurm_logs {
    struct strv copy_paths;
    int originals[LOG_LIMIT], copies[LOG_LIMIT];
};

static off_t size_of(int fd)
{
    return lseek(fd, 0, SEEK_END);
}

static bool copy_bytes(int from, off_t from_at, int to, off_t to_at, off_t length)
{
    char chunk[CHUNK_BYTES];
    for (off_t done = 0, got; done < length; done += got) {
        got = pread(from, chunk, length - done < CHUNK_BYTES ? length - done : CHUNK_BYTES,
                    from_at + done);
        if (got <= 0 || pwrite(to, chunk, got, to_at + done) != got)
            return got == 0;
    }
    return true;
}

/* The copy's end tells, since every run may begin with the same lines. */
static bool is_start_of(int copy, int original)
{
    char ours[CHUNK_BYTES], theirs[CHUNK_BYTES];
    off_t size = size_of(copy), at = size > CHUNK_BYTES ? size - CHUNK_BYTES : 0;
    ssize_t got = pread(copy, ours, sizeof ours, at);
    return got >= 0 && pread(original, theirs, got, at) == got && memcmp(ours, theirs, got) == 0;
}

/* In place, since the batch script holds the log open. It appends, so it goes on after this. */
static void restore(int copy, int original)
{
    if (!is_start_of(copy, original) &&
        copy_bytes(original, 0, copy, size_of(copy), size_of(original)))
        copy_bytes(copy, 0, original, 0, size_of(copy));
}

static void add_log(struct slurm_logs *logs, const char *path, bool is_requeued)
{
    struct stat status;
    const char *name = strrchr(path, '/') + 1;
    char *copy_path = xasprintf("%.*s.%s.ddlaunch", (int)(name - path), path, name);
    int original = -1, copy = -1;
    if (!strv_contains(&logs->copy_paths, copy_path) && stat(path, &status) == 0 &&
        S_ISREG(status.st_mode) && (original = open(path, O_RDWR | O_CLOEXEC)) >= 0)
        copy = open(copy_path,
                    O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | (is_requeued ? 0 : O_TRUNC), 0600);
    if (copy >= 0 && fstat(copy, &status) == 0 && status.st_uid == geteuid()) {
        restore(copy, original);
        logs->originals[logs->copy_paths.count] = original;
        logs->copies[logs->copy_paths.count] = copy;
        strv_add(&logs->copy_paths, copy_path);
    } else {
        file_close(&original);
        file_close(&copy);
    }
    free(copy_path);
}

struct slurm_logs *slurm_logs_open(const struct strv *paths, bool is_requeued)
{
    struct slurm_logs *logs = xcalloc(1, sizeof *logs);
    for (size_t i = 0; i < paths->count && logs->copy_paths.count < LOG_LIMIT; i++) {
        char *path = realpath(paths->items[i], NULL);
        if (path)
            add_log(logs, path, is_requeued);
        free(path);
    }
    return logs;
}

void slurm_logs_follow(struct slurm_logs *logs)
{
    for (size_t i = 0; i < logs->copy_paths.count; i++) {
        off_t copied = size_of(logs->copies[i]);
        copy_bytes(logs->originals[i], copied, logs->copies[i], copied, FOLLOW_LIMIT_BYTES);
    }
}

void slurm_logs_close(struct slurm_logs *logs, bool may_run_again)
{
    if (may_run_again)
        slurm_logs_follow(logs);
    for (size_t i = 0; i < logs->copy_paths.count; i++) {
        if (!may_run_again)
            unlink(logs->copy_paths.items[i]);
        close(logs->originals[i]);
        close(logs->copies[i]);
    }
    strv_free(&logs->copy_paths);
    free(logs);
}
