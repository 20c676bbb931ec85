#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum { READ_CHUNK_BYTES = 65536, WRITE_BEHIND_BYTES = 4 << 20 };

int file_read(const char *path, size_t limit_bytes, struct buffer *out, struct error *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(error, "cannot open %s", path);
    /* A file that is said to be too large still gets one read, since /sys says 4096 of each. */
    struct stat status = {0};
    bool seems_too_large = fstat(fd, &status) == 0 && (size_t)status.st_size > limit_bytes;
    if (!seems_too_large && status.st_size > READ_CHUNK_BYTES) /* growing would take up to twice */
        buffer_reserve(out, (size_t)status.st_size + READ_CHUNK_BYTES);
    size_t start = out->length;
    ssize_t got;
    do {
        got = TEMP_FAILURE_RETRY(read(fd, buffer_reserve(out, READ_CHUNK_BYTES), READ_CHUNK_BYTES));
        buffer_grew(out, got > 0 ? (size_t)got : 0);
    } while (got > 0 && out->length - start <= limit_bytes &&
             !(seems_too_large && got == READ_CHUNK_BYTES));
    file_close(&fd);
    if (got < 0)
        return error_errno(error, "cannot read %s", path);
    if (got > 0)
        return error_set(error, "%s is larger than the limit of %zu bytes", path, limit_bytes);
    return 0;
}

int file_write_all(int fd, const void *bytes, size_t length)
{
    for (const char *next = bytes; length;) {
        ssize_t written = write(fd, next, length);
        if (written >= 0) {
            next += written;
            length -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return -1;
        }
    }
    return 0;
}

/* Makes renames and new names in a folder durable. */
static int sync_directory(const char *path, struct error *error)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some network file systems cannot sync a folder, and say EINVAL. */
    bool failed = fd < 0 || (fsync(fd) < 0 && errno != EINVAL);
    file_close(&fd);
    return failed ? error_errno(error, "cannot sync %s", path) : 0;
}

void file_draft_start(struct file_draft *draft, const char *path, mode_t mode)
{
    /* Random, because pids repeat between the hosts of a shared disk. */
    unsigned long long unique = 0;
    bool named = getrandom(&unique, sizeof unique, 0) >= 0;
    *draft = (struct file_draft){.path = xstrdup(path),
                                 .temporary = xasprintf("%s.%016llx.tmp", path, unique)};
    draft->fd = named ? open(draft->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode) : -1;
    draft->failure = draft->fd < 0 ? errno : 0;
}

void file_draft_add(struct file_draft *draft, const void *bytes, size_t length)
{
    for (const char *next = bytes; length && !draft->failure;) {
        size_t room = WRITE_BEHIND_BYTES - draft->length % WRITE_BEHIND_BYTES;
        size_t piece = length < room ? length : room;
        if (file_write_all(draft->fd, next, piece) < 0)
            draft->failure = errno;
        draft->length += piece;
        next += piece;
        length -= piece;
        /* Sets the disk to work, and frees the pages that it has done for the next piece. */
        if (piece == room)
            posix_fadvise(draft->fd, 0, (off_t)draft->length, POSIX_FADV_DONTNEED);
    }
}

static int draft_fail(struct file_draft *draft, struct error *error)
{
    int result = error_errno(error, "cannot write %s", draft->path);
    file_draft_drop(draft);
    return result;
}

int file_draft_sync(struct file_draft *draft, struct error *error)
{
    errno = draft->failure;
    return draft->failure || fsync(draft->fd) < 0 ? draft_fail(draft, error) : 0;
}

int file_draft_publish(struct file_draft *draft, struct error *error)
{
    if (rename(draft->temporary, draft->path) < 0)
        return draft_fail(draft, error);
    file_close(&draft->fd);
    int result = sync_directory(dirname(draft->path), error);
    file_draft_drop(draft);
    return result;
}

void file_draft_drop(struct file_draft *draft)
{
    int saved_errno = errno;
    if (draft->fd >= 0)
        unlink(draft->temporary);
    file_close(&draft->fd);
    free(draft->temporary);
    free(draft->path);
    errno = saved_errno;
}

int file_write_atomic(const char *path, const void *bytes, size_t length, mode_t mode,
                      struct error *error)
{
    struct file_draft draft;
    file_draft_start(&draft, path, mode);
    file_draft_add(&draft, bytes, length);
    return file_draft_sync(&draft, error) < 0 ? -1 : file_draft_publish(&draft, error);
}

static int make_directory(const char *path, mode_t mode, struct error *error)
{
    struct stat status;
    if (mkdir(path, mode) == 0)
        return 0;
    int cause = errno;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return 0;
    errno = cause == EEXIST ? ENOTDIR : cause;
    return error_errno(error, "cannot make the folder %s", path);
}

int file_make_directories(const char *path, mode_t mode, struct error *error)
{
    char *prefix = xstrdup(path);
    int result = 0;
    for (char *slash = prefix; *slash && result == 0 && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        result = make_directory(prefix, mode, error);
        *slash = '/';
    }
    free(prefix);
    return result < 0 ? -1 : make_directory(path, mode, error);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path) < 0 && errno != ENOENT ? -1 : 0;
}

int file_remove_tree(const char *path, struct error *error)
{
    if (nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) < 0 && errno != ENOENT)
        return error_errno(error, "cannot remove %s", path);
    return 0;
}

void file_close(int *fd)
{
    int saved_errno = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved_errno;
}
