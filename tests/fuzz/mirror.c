/* An input is all that a node hears during two --syncs in a row. What the node has of its own may
 * not change, and nor may anything beside the folder. */
#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

#include "launcher/sync/mirror.h"
#include "tests/fuzz/fuzz.h"

static void receive(struct stream *stream, const char *folder)
{
    /* The lock that marks the folder as in use is kept open for good. */
    int first_free = dup(stream->out_fd);
    close(first_free);
    mirror_receive(stream, folder, &(struct error){0});
    for (int fd = first_free; fd < first_free + 2; fd++)
        close(fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *top = fuzz_folder_make(), *folder = xasprintf("%s/work", top);
    char *own = xasprintf("%s/own", folder), *link = xasprintf("%s/l", folder);
    fuzz_folder_put(top, "work/own", "mine", 4);
    REQUIRE(sodium_init() >= 0 && symlink("..", link) == 0);
    struct stream stream = {.in_fd = open(fuzz_file(data, size), O_RDONLY | O_CLOEXEC),
                            .out_fd = open("/dev/null", O_WRONLY | O_CLOEXEC)};
    receive(&stream, folder);
    receive(&stream, folder);

    struct buffer kept = {0};
    REQUIRE(file_read(own, 4, &kept, &(struct error){0}) == 0 && strcmp(kept.data, "mine") == 0);
    REQUIRE(file_remove_tree(folder, &(struct error){0}) == 0 && rmdir(top) == 0);
    file_close(&stream.in_fd);
    file_close(&stream.out_fd);
    stream_free(&stream);
    buffer_free(&kept);
    free(link);
    free(own);
    free(folder);
    free(top);
    return 0;
}
