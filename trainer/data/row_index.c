/* The file is the block itself. No other version or kind of machine has its key. */
#include "trainer/data/row_index.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "trainer/data/row_reader.h"
#include "trainer/data/words.h"

enum { HASHED_AT_ONCE = 256 << 10, LOCK_PAUSE_US = 20000 };

struct fingerprint row_index_key(int64_t data_bytes, const struct chat *chat,
                                 const struct dataset_options *options)
{
    struct fingerprinter printer;
    fingerprint_start(&printer);
    int64_t numbers[] = {data_bytes, (int64_t)row_index_bytes(1), options->seq_len,
                         options->vocab_size};
    fingerprint_add(&printer, numbers, sizeof numbers);
    fingerprint_add_text(&printer, PACKAGE_VERSION);
    fingerprint_add_text(&printer, options->prompt_field);
    fingerprint_add_text(&printer, options->response_field);
    words_add_unicode_version(&printer);
    chat_fingerprint(chat, &printer);
    return fingerprint_finish(&printer);
}

/* A failure or a stop is left for the check that follows to report. */
static bool has_contents(int fd, struct fingerprint contents, const volatile int *stop)
{
    struct fingerprinter printer;
    fingerprint_start(&printer);
    char *chunk = xcalloc(HASHED_AT_ONCE, 1);
    ssize_t got = 1;
    for (off_t at = 0; got > 0 && !(stop && *stop); at += got)
        if ((got = TEMP_FAILURE_RETRY(pread(fd, chunk, HASHED_AT_ONCE, at))) > 0)
            fingerprint_add_more(&printer, chunk, (size_t)got);
    free(chunk);
    return fingerprint_equal(fingerprint_finish(&printer), contents) && got == 0;
}

static struct fingerprint checksum_of(const struct row_index *index)
{
    struct fingerprinter printer;
    fingerprint_start(&printer);
    size_t start = offsetof(struct row_index, contents);
    fingerprint_add(&printer, (const char *)index + start, row_index_bytes(index->samples) - start);
    return fingerprint_finish(&printer);
}

/* The bounds are those that memory is taken by. The rest is compared as each row is read. */
static bool is_sound(const struct row_index *index, int32_t seq_len)
{
    for (int64_t i = 0; i < index->samples; i++) {
        const struct row_entry *entry = &index->entries[i];
        if (entry->length > ROW_MAX_BYTES || entry->size.tokens > seq_len ||
            entry->size.targets < 1 || entry->size.targets >= entry->size.tokens)
            return false;
    }
    return !index->first_kind[sizeof index->first_kind - 1] &&
           fingerprint_equal(checksum_of(index), index->checksum);
}

struct row_index *row_index_read(int data_fd, const struct dataset_options *options,
                                 struct fingerprint key)
{
    FILE *file = fopen(options->index_path, "re");
    if (!file)
        return NULL;
    struct row_index head, *index = NULL;
    struct stat status;
    if (fread(&head, sizeof head, 1, file) == 1 && fingerprint_equal(head.key, key) &&
        head.samples >= 1 && head.samples <= MAX_SAMPLES && fstat(fileno(file), &status) == 0 &&
        (size_t)status.st_size == row_index_bytes(head.samples) &&
        (index = malloc(row_index_bytes(head.samples)))) {
        *index = head;
        size_t count = (size_t)head.samples;
        if (fread(index->entries, sizeof *index->entries, count, file) != count ||
            !is_sound(index, options->seq_len) ||
            !has_contents(data_fd, head.contents, options->stop)) {
            free(index);
            index = NULL;
        }
    }
    fclose(file);
    return index;
}

int row_index_write(const char *path, struct row_index *index, struct fingerprint key,
                    struct error *error)
{
    index->key = key;
    index->checksum = checksum_of(index);
    return file_write_atomic(path, index, row_index_bytes(index->samples), 0666, error);
}

static char *lock_path_of(const char *path)
{
    return xasprintf("%s.lock", path);
}

/* Those who wait do not take turns afterwards, or a bad row or a full disk would have each of them
 * check the data after the other. */
int row_index_lock(const char *path, int64_t patience_ms, const volatile int *stop)
{
    char *folder = xstrdup(path), *lock_path = lock_path_of(path);
    file_make_directories(dirname(folder), 0777, &(struct error){0});
    int fd = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    free(folder);
    free(lock_path);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) == 0)
        return fd;
    int64_t deadline_ms = clock_now_ms() + patience_ms;
    while (flock(fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK &&
           clock_now_ms() < deadline_ms && !(stop && *stop))
        usleep(LOCK_PAUSE_US);
    close(fd);
    return -1;
}

void row_index_unlock(const char *path, int lock)
{
    if (lock < 0)
        return;
    char *lock_path = lock_path_of(path);
    unlink(lock_path);
    free(lock_path);
    close(lock);
}
