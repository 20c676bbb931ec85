#include "trainer/run/output.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

#define MARKER_PREFIX ".rank-"
/* What file_write_atomic and safetensors_write leave behind when they are killed. */
#define UNFINISHED "*.????????????????.tmp"

enum { LEASE_SECONDS = 300, LOCK_PAUSE_US = 200000 };

void output_remove_matching(const char *folder, const char *pattern)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch(pattern, entry->d_name, 0) == 0)
            unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}

bool output_file_holds(const char *path, FILE *expected)
{
    FILE *file = fopen(path, "re");
    bool same = file && expected;
    while (same && !feof(expected)) {
        char ours[BUFSIZ], theirs[BUFSIZ];
        size_t count = fread(ours, 1, sizeof ours, expected);
        same = fread(theirs, 1, sizeof theirs, file) == count && !ferror(expected) &&
               memcmp(ours, theirs, count) == 0;
    }
    if (file)
        fclose(file);
    if (expected)
        fclose(expected);
    return same;
}

int output_move_changed(const char *source, const char *folder, struct error *error)
{
    DIR *listing = opendir(source);
    if (!listing)
        return error_errno(error, "cannot read %s", source);
    int result = 0;
    for (const struct dirent *entry; result == 0 && (entry = readdir(listing));) {
        char *from = xasprintf("%s/%s", source, entry->d_name);
        char *to = xasprintf("%s/%s", folder, entry->d_name);
        if (*entry->d_name != '.' && !output_file_holds(to, fopen(from, "re")) &&
            rename(from, to) < 0)
            result = error_errno(error, "cannot write %s", to);
        free(from);
        free(to);
    }
    closedir(listing);
    return result;
}

/* Fails with EWOULDBLOCK in errno if another process has the lock. */
static int try_lock(struct output *output, struct error *error)
{
    int fd = open(output->lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) < 0) {
        file_close(&fd);
        return error_errno(error, "cannot lock %s", output->lock_path);
    }
    file_close(&output->lock);
    output->lock = fd;
    output->is_writer = true;
    /* The name is only a hint for the next run, so a full disk may go without it. */
    if (ftruncate(fd, 0) == 0 && file_write_all(fd, output->host, strlen(output->host)) == 0)
        fsync(fd);
    return 0;
}

/* The host that the lock's file names, if that is not ours, or else "". */
static char *other_holder(const struct output *output)
{
    struct buffer name = {0};
    if (file_read(output->lock_path, HOST_NAME_BYTES, &name, &(struct error){0}) < 0 ||
        strcmp(buffer_text(&name), output->host) == 0)
        buffer_truncate(&name, 0);
    return buffer_take(&name);
}

static bool is_restart(void)
{
    static const char *const counters[] = {"TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"};
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(counters) && count == 0; i++)
        place_variable(counters[i], 0, INT_MAX, &count, &(struct error){0});
    return count > 0;
}

/* A file server keeps the lock of a machine that has crashed until its lease runs out, which takes
 * NFS 90 s. A job that has just lost that machine must not spend all its restarts meanwhile. */
static int outwait(struct output *output, const struct ddlora *job, const char *holder,
                   struct error *error)
{
    job_note(job, "%s still has the lock on %s; waiting up to %d s for it to lapse", holder,
             output->folder, LEASE_SECONDS);
    int64_t deadline_ms = clock_now_ms() + (int64_t)LEASE_SECONDS * 1000;
    int result;
    while ((result = try_lock(output, error)) < 0 && errno == EWOULDBLOCK &&
           clock_now_ms() < deadline_ms && !job->stop)
        usleep(LOCK_PAUSE_US);
    return result;
}

static int refuse(const struct output *output, const char *holder, struct error *error)
{
    error_write(error, "another run is writing to %s: stop it, or choose another --out",
                output->folder);
    if (*holder)
        error_write(error, "%s. It is on %s; if that machine is down, remove %s", error->text,
                    holder, output->lock_path);
    return -1;
}

static int lock_folder(struct output *output, const struct ddlora *job, struct error *error)
{
    int result = try_lock(output, error);
    if (result == 0 || errno != EWOULDBLOCK)
        return result;
    char *holder = other_holder(output);
    if (!*holder || !is_restart() || outwait(output, job, holder, error) < 0)
        result = job->stop ? error_set(error, "stopped") : refuse(output, holder, error);
    else
        result = 0;
    free(holder);
    return result;
}

static char *marker_of(const struct output *output, const struct group *group, int rank)
{
    return xasprintf("%s/" MARKER_PREFIX "%s-%d", output->folder, group->session, rank);
}

static bool sees_lower_rank(const struct output *output, const struct group *group)
{
    bool seen = false;
    for (int rank = 0; rank < group->place->rank && !seen; rank++) {
        char *marker = marker_of(output, group, rank);
        seen = access(marker, F_OK) == 0;
        free(marker);
    }
    return seen;
}

/* Ranks find out who shares their disk by leaving markers on it, and not by the lock, since some
 * cluster file systems lock on each node alone. */
static int elect_writer(struct output *output, const struct ddlora *job, struct group *group,
                        struct error *error)
{
    char *marker = marker_of(output, group, group->place->rank);
    int fd = open(marker, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    int result = fd < 0 ? error_errno(error, "cannot write to %s", output->folder) : 0;
    file_close(&fd);
    if (result == 0 && (group_barrier(group, error) < 0 ||
                        (!sees_lower_rank(output, group) && lock_folder(output, job, error) < 0) ||
                        group_barrier(group, error) < 0))
        result = -1;
    unlink(marker);
    free(marker);
    return result;
}

int output_claim(struct output *output, const struct ddlora *job, struct group *group,
                 struct error *error)
{
    const char *folder = job->options.out;
    *output = (struct output){.folder = folder,
                              .host = job->place.host,
                              .checkpoints = xasprintf("%s/checkpoints", folder),
                              .lock_path = xasprintf("%s/.lock", folder),
                              .lock = -1};
    if (file_make_directories(output->checkpoints, 0777, error) < 0 ||
        elect_writer(output, job, group, error) < 0)
        return -1;
    if (output->is_writer) {
        output_remove_matching(folder, MARKER_PREFIX "*");
        output_remove_matching(folder, UNFINISHED);
        output_remove_matching(output->checkpoints, UNFINISHED);
    }
    return 0;
}

bool output_take_over(struct output *output)
{
    struct error ignored;
    return !output->is_taken && try_lock(output, &ignored) == 0;
}

/* On NFS, a file that another machine has removed is stale, and its number may be in use again. */
static bool is_another_file(int fd, const struct stat *named)
{
    struct stat held;
    return fstat(fd, &held) < 0 ? errno == ESTALE : held.st_ino != named->st_ino;
}

bool output_may_write(struct output *output)
{
    if (!output->is_writer)
        return false;
    struct stat named;
    struct error ignored;
    if (stat(output->lock_path, &named) == 0)
        output->is_taken = is_another_file(output->lock, &named);
    else if (errno == ENOENT && file_make_directories(output->folder, 0777, &ignored) == 0)
        try_lock(output, &ignored);
    if (output->is_taken) {
        file_close(&output->lock);
        output->is_writer = false;
    }
    return output->is_writer;
}

void output_close(struct output *output)
{
    if (output->is_writer)
        file_close(&output->lock);
    free(output->checkpoints);
    free(output->lock_path);
}
