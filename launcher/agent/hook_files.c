#include "launcher/agent/hook_files.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

#define EMBED(symbol, file)                                                                        \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"" HOOK_FOLDER "/" file "\"\n"            \
            ".byte 0\n.popsection")

extern const char hook_loader[], hook_body[];
EMBED(hook_loader, "sitecustomize.py");
EMBED(hook_body, "ddlaunch_hook.py");

/* Not synced, since nothing here outlives the job. */
static int put(const char *folder, const char *name, const char *text, struct error *error)
{
    char *path = xasprintf("%s/%s", folder, name);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int result = fd < 0 || file_write_all(fd, text, strlen(text)) < 0
                     ? error_errno(error, "cannot write %s", path)
                     : 0;
    file_close(&fd);
    free(path);
    return result;
}

/* On a disk these few files take a tenth of a short launch. But logind empties /dev/shm when a user
 * logs out, and a folder on PYTHONPATH must stay ours. A colon would cut PYTHONPATH in two. */
static const char *choose_parent(void)
{
    const char *temporary = getenv("TMPDIR");
    if (access("/run/systemd/users", F_OK) < 0 && access("/dev/shm", W_OK) == 0)
        return "/dev/shm";
    return temporary && *temporary == '/' && !strchr(temporary, ':') ? temporary : "/tmp";
}

char *hook_files_create(bool with_hook, struct error *error)
{
    const char *parent = choose_parent();
    char *folder = xasprintf("%s/ddwatch_XXXXXX", parent);
    struct error unused;
    if (!mkdtemp(folder))
        error_write_errno(error, "cannot make a folder in %s", parent);
    else if (!with_hook || (put(folder, "ddlaunch_hook.py", hook_body, error) == 0 &&
                            put(folder, "sitecustomize.py", hook_loader, error) == 0))
        return folder;
    else
        file_remove_tree(folder, &unused);
    free(folder);
    return NULL;
}
