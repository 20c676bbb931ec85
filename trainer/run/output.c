#include "trainer/run/output.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"

#define MARKER_PREFIX ".rank-"
/* What file_write_atomic and safetensors_write leave behind when they are killed. */
#define UNFINISHED "*.????????????????.tmp"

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

static int lock_folder(struct output *output, struct error *error)
{
    char *path = xasprintf("%s/.lock", output->folder);
    output->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    output->is_writer = output->lock >= 0 && flock(output->lock, LOCK_EX | LOCK_NB) == 0;
    if (!output->is_writer && errno == EWOULDBLOCK)
        error_write(error, "another run is writing to %s: stop it, or choose another --out",
                    output->folder);
    else if (!output->is_writer)
        error_write_errno(error, "cannot lock %s", path);
    if (!output->is_writer)
        file_close(&output->lock);
    free(path);
    return output->is_writer ? 0 : -1;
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
static int elect_writer(struct output *output, struct group *group, struct error *error)
{
    char *marker = marker_of(output, group, group->place->rank);
    int fd = open(marker, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    int result = fd < 0 ? error_errno(error, "cannot write to %s", output->folder) : 0;
    file_close(&fd);
    if (result == 0 && (group_barrier(group, error) < 0 ||
                        (!sees_lower_rank(output, group) && lock_folder(output, error) < 0) ||
                        group_barrier(group, error) < 0))
        result = -1;
    unlink(marker);
    free(marker);
    return result;
}

int output_claim(struct output *output, const char *folder, struct group *group,
                 struct error *error)
{
    *output = (struct output){folder, xasprintf("%s/checkpoints", folder), -1, false};
    if (file_make_directories(output->checkpoints, 0777, error) < 0 ||
        elect_writer(output, group, error) < 0)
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
    return lock_folder(output, &ignored) == 0;
}

void output_close(struct output *output)
{
    if (output->is_writer)
        file_close(&output->lock);
    free(output->checkpoints);
}
