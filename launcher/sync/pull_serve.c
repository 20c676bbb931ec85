#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/sync/pull.h"
#include "launcher/sync/tree.h"

static int list_folder(const char *folder, struct entries *files, struct strv *folders,
                       struct error *error)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return error_errno(error, "cannot read %s", folder);
    for (const struct dirent *item; files->count <= ENTRY_LIMIT && (item = readdir(listing));) {
        if (!entry_path_is_plain(item->d_name))
            continue;
        char *path =
            strcmp(folder, ".") ? xasprintf("%s/%s", folder, item->d_name) : xstrdup(item->d_name);
        struct found found;
        place_inspect((struct place){dirfd(listing), item->d_name}, path, &found);
        if (found.presence == PRESENCE_FOLDER)
            strv_add(folders, path);
        else if (found.presence == PRESENCE_FILE)
            entries_add(files, &found.entry);
        free(path);
    }
    closedir(listing);
    return files->count > ENTRY_LIMIT
               ? error_set(error, "%s holds more than %d files", folders->items[0], ENTRY_LIMIT)
               : 0;
}

/* What --sync wrote is no result, and the workstation's own may have been edited since. */
static void drop_synced(struct entries *files)
{
    struct entries synced = {0};
    int kept = 0;
    ledger_load(".", SYNC_LEDGER, &synced);
    for (int i = 0; i < files->count; i++)
        if (!ledger_match(&synced, &files->items[i]))
            files->items[kept++] = files->items[i];
    files->count = kept;
    entries_free(&synced);
}

/* The path itself may be a link, and then it stands for its target. */
static int list_path(struct stream *stream, const char *path, struct entries *files,
                     struct error *error)
{
    char *target = realpath(path, NULL);
    if (!target)
        return errno == ENOENT ? 0 : error_errno(error, "cannot read %s", path);
    struct strv folders = {0};
    struct found found;
    place_inspect((struct place){AT_FDCWD, target}, path, &found);
    free(target);
    if (found.presence == PRESENCE_FILE)
        entries_add(files, &found.entry);
    else if (found.presence == PRESENCE_FOLDER)
        strv_add(&folders, path);
    int result = 0;
    for (size_t i = 0; i < folders.count && result == 0; i++) {
        result = list_folder(folders.items[i], files, &folders, error);
        stream_keep_alive(stream);
    }
    strv_free(&folders);
    drop_synced(files);
    entries_sort(files);
    return result;
}

static int send_wanted(struct stream *stream, const struct entries *files, struct error *error)
{
    int result = 0;
    for (int i = 0; i < files->count && result == 0; i++) {
        const struct entry *file = &files->items[i];
        if (!stream->frame.data[i])
            continue;
        int fd = *file->link ? -1 : open(file->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        result = *file->link ? stream_send_text(stream, STREAM_END, "", error)
                             : stream_send_file(stream, fd, 0, file->size, error);
        file_close(&fd);
    }
    return result;
}

int pull_serve(struct stream *stream, const char *folder, struct error *error)
{
    if (chdir(folder) < 0)
        return error_errno(error, "cannot enter %s", folder);
    int kind;
    while ((kind = stream_receive(stream, STREAM_PATH, STREAM_DONE, error)) == STREAM_PATH) {
        struct entries files = {0};
        char *path = xstrdup(buffer_text(&stream->frame));
        bool failed = list_path(stream, path, &files, error) < 0 ||
                      stream_offer(stream, &files, error) < 0 ||
                      send_wanted(stream, &files, error) < 0;
        free(path);
        entries_free(&files);
        if (failed)
            return -1;
    }
    return kind < 0 ? -1 : 0;
}
