#include "launcher/sync/entries.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

enum { FORMAT = 1, PATHS_SHOWN = 5 };

void entries_add(struct entries *list, const struct entry *entry)
{
    if (list->count == list->capacity) {
        list->capacity = 2 * list->capacity + 16;
        list->items = xreallocarray(list->items, (size_t)list->capacity, sizeof *list->items);
    }
    struct entry *added = &list->items[list->count++];
    *added = *entry;
    added->path = arena_strdup(&list->arena, entry->path);
    added->link = *entry->link ? arena_strdup(&list->arena, entry->link) : "";
}

static int compare_paths(const void *a, const void *b)
{
    return strcmp(((const struct entry *)a)->path, ((const struct entry *)b)->path);
}

void entries_sort(struct entries *list)
{
    if (list->count)
        qsort(list->items, (size_t)list->count, sizeof *list->items, compare_paths);
}

int entries_seek(const struct entries *list, const char *path)
{
    int low = 0, high = list->count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (strcmp(list->items[middle].path, path) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct entry *entries_find(const struct entries *list, const char *path)
{
    int at = entries_seek(list, path);
    return at < list->count && strcmp(list->items[at].path, path) == 0 ? &list->items[at] : NULL;
}

void entries_free(struct entries *list)
{
    free(list->items);
    arena_free(&list->arena);
    *list = (struct entries){0};
}

static void code_entry(struct codec *codec, struct entry *entry)
{
    codec_text(codec, &entry->path);
    codec_text(codec, &entry->link);
    codec_int(codec, &entry->mode, 0, 0777);
    codec_amount(codec, &entry->size);
    codec_amount(codec, &entry->modified_seconds);
    codec_int(codec, &entry->modified_ns, 0, 999999999);
    codec_fixed(codec, entry->hash, sizeof entry->hash);
}

void entries_encode(const struct entries *list, struct buffer *out)
{
    struct codec codec = codec_writer(out);
    buffer_add_u8(out, FORMAT);
    for (int i = 0; i < list->count; i++)
        code_entry(&codec, &list->items[i]);
}

bool entries_decode(const void *bytes, size_t length, struct entries *list)
{
    struct arena arena = {0};
    struct codec codec = codec_reader(bytes, length, &arena);
    if (reader_u8(&codec.in) != FORMAT)
        reader_reject(&codec.in);
    /* A ledger may hold two versions of each file. */
    while (codec.in.status == READER_OK && codec.in.left && list->count < 2 * ENTRY_LIMIT) {
        struct entry entry = {0};
        code_entry(&codec, &entry);
        if (codec.in.status == READER_OK && strlen(entry.path) < PATH_MAX)
            entries_add(list, &entry);
        else
            reader_reject(&codec.in);
    }
    arena_free(&arena);
    if (!codec_read_all(&codec))
        entries_free(list);
    entries_sort(list);
    return codec_read_all(&codec);
}

void ledger_load(const char *folder, const char *name, struct entries *list)
{
    char *path = xasprintf("%s/" OWN_FOLDER "/%s", folder, name);
    struct buffer bytes = {0};
    struct error unused;
    if (file_read(path, 2 * ENTRIES_LIMIT_BYTES, &bytes, &unused) == 0)
        entries_decode(bytes.data, bytes.length, list);
    buffer_free(&bytes);
    free(path);
}

int ledger_make_folder(const char *folder, struct error *error)
{
    char *own = xasprintf("%s/" OWN_FOLDER, folder), *ignore = xasprintf("%s/.gitignore", own);
    int result = file_make_directories(own, 0700, error);
    if (result == 0 && access(ignore, F_OK) < 0)
        result = file_write_atomic(ignore, "*\n", 2, 0666, error);
    free(ignore);
    free(own);
    return result;
}

int ledger_save(const char *folder, const char *name, const struct entries *list,
                struct error *error)
{
    if (ledger_make_folder(folder, error) < 0)
        return -1;
    char *path = xasprintf("%s/" OWN_FOLDER "/%s", folder, name);
    struct buffer bytes = {0};
    entries_encode(list, &bytes);
    int result = file_write_atomic(path, bytes.data, bytes.length, 0666, error);
    buffer_free(&bytes);
    free(path);
    return result;
}

const struct entry *ledger_match(const struct entries *ledger, const struct entry *file)
{
    for (int at = entries_seek(ledger, file->path);
         at < ledger->count && strcmp(ledger->items[at].path, file->path) == 0; at++)
        if (entry_same_stamp(&ledger->items[at], file))
            return &ledger->items[at];
    return NULL;
}

bool entry_same_stamp(const struct entry *a, const struct entry *b)
{
    if (*a->link || *b->link)
        return strcmp(a->link, b->link) == 0;
    return a->size == b->size && a->modified_seconds == b->modified_seconds &&
           a->modified_ns == b->modified_ns;
}

bool entry_path_is_plain(const char *path)
{
    static const char *const refused[] = {"", ".", "..", ".git", OWN_FOLDER};
    for (const char *part = path;; part++) {
        size_t length = strcspn(part, "/");
        for (size_t i = 0; i < COUNT_OF(refused); i++)
            if (length == strlen(refused[i]) && strncasecmp(part, refused[i], length) == 0)
                return false;
        part += length;
        if (!*part)
            return true;
    }
}

struct size_text size_format(int64_t bytes)
{
    static const char *const units[] = {"bytes", "kB", "MB", "GB", "TB"};
    struct size_text size;
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1000;
    snprintf(size.text, sizeof size.text, "%.3g %s", amount, units[unit]);
    return size;
}

char *paths_summarize(const struct strv *paths)
{
    struct buffer text = {0};
    for (size_t i = 0; i < paths->count && i < PATHS_SHOWN; i++)
        buffer_printf(&text, "%s%.200s", i ? ", " : "", paths->items[i]);
    if (paths->count > PATHS_SHOWN)
        buffer_printf(&text, " and %zu more", paths->count - PATHS_SHOWN);
    return buffer_take(&text);
}
