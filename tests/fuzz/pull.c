/* The input is all that a node says during --pull out. Nothing beside `out` may change, and what a
 * link in it leads to may not either. */
#include <dirent.h>
#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/sync/pull.h"
#include "tests/fuzz/fuzz.h"

static int count_names(const char *folder)
{
    DIR *listing = opendir(folder);
    int count = 0;
    REQUIRE(listing);
    for (const struct dirent *item; (item = readdir(listing));)
        count += entry_path_is_plain(item->d_name);
    closedir(listing);
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char top[] = "/dev/shm/fuzz-pull-XXXXXX";
    struct error error;
    int before = open(".", O_PATH | O_CLOEXEC);
    REQUIRE(sodium_init() >= 0 && mkdtemp(top) && chdir(top) == 0);
    REQUIRE(mkdir("out", 0700) == 0 && mkdir("mine", 0700) == 0 &&
            symlink("../mine", "out/l") == 0);

    struct stream stream = {.in_fd = open(fuzz_file(data, size), O_RDONLY | O_CLOEXEC),
                            .out_fd = open("/dev/null", O_WRONLY | O_CLOEXEC)};
    struct entries taken = {0};
    struct buffer report = {0};
    pull_receive(&stream, &(struct strv){(char *[]){"out", NULL}, 1}, &taken, &report, &error);
    REQUIRE(count_names(".") == 2 && count_names("mine") == 0);
    for (int i = 0; i < taken.count; i++)
        REQUIRE(text_starts_with(taken.items[i].path, "out/") &&
                entry_path_is_plain(taken.items[i].path));

    REQUIRE(fchdir(before) == 0 && file_remove_tree(top, &error) == 0);
    file_close(&before);
    file_close(&stream.in_fd);
    file_close(&stream.out_fd);
    stream_free(&stream);
    buffer_free(&report);
    entries_free(&taken);
    return 0;
}
