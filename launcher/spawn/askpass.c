#include "launcher/spawn/askpass.h"

#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/file.h"
#include "base/strv.h"
#include "launcher/os/peer.h"
#include "launcher/os/process.h"

/* From OpenSSH 8.5 a server's questions start with (user@host). Before, a server could word one as
 * a passphrase prompt, and must not be sent a remembered answer. */
static bool ssh_marks_remote_questions(void)
{
    int version[2];
    char text[256] = "", *end;
    struct error ignored;
    if (pipe(version) < 0)
        return false;
    struct process_options options = {.stdio = {PROCESS_NULL, PROCESS_NULL, version[1]}};
    process_start((char *[]){"ssh", "-V", NULL}, NULL, &options, &ignored);
    close(version[1]);
    ssize_t count = read(version[0], text, sizeof text - 1);
    close(version[0]);
    if (count <= 0 || !text_starts_with(text, "OpenSSH_"))
        return false;
    long major = strtol(text + strlen("OpenSSH_"), &end, 10);
    return major > 8 || (major == 8 && *end == '.' && strtol(end + 1, NULL, 10) >= 5);
}

static bool hint_is(const char *wanted)
{
    const char *hint = getenv("SSH_ASKPASS_PROMPT");
    return hint && strcmp(hint, wanted) == 0;
}

static enum askpass_kind kind_of(const char *text)
{
    if (hint_is("none"))
        return ASKPASS_NOTICE;
    if (hint_is("confirm") || strstr(text, "(yes/no") || strstr(text, "type 'yes'"))
        return ASKPASS_VISIBLE;
    if (text_starts_with(text, "Enter passphrase for key '") && ssh_marks_remote_questions())
        return ASKPASS_PASSPHRASE;
    return ASKPASS_SECRET;
}

static int connect_to_prompts(const char *name)
{
    struct sockaddr_un address = peer_address("%s", name);
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd >= 0 &&
        (connect(fd, (struct sockaddr *)&address, length) < 0 || !peer_is_own_user(fd, NULL)))
        file_close(&fd);
    return fd;
}

static int ask(const char *socket_name, const char *text)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* which takes the question off the terminal */
    struct askpass_question question = {.kind = kind_of(text), .asker = getppid()};
    snprintf(question.text, sizeof question.text, "%s%s", text,
             hint_is("confirm") ? " (yes/no) " : "");
    char answer[ASKPASS_ANSWER_LIMIT_BYTES];
    int fd = connect_to_prompts(socket_name);
    if (fd < 0 || send(fd, &question, sizeof question, MSG_NOSIGNAL) < 0)
        return EXIT_FAILURE;
    ssize_t count = recv(fd, answer, sizeof answer, 0);
    return count > 0 && file_write_all(STDOUT_FILENO, answer, count) == 0 ? 0 : EXIT_FAILURE;
}

void askpass_dispatch(int argc, char **argv)
{
    const char *socket_name = getenv(ASKPASS_SOCKET_VARIABLE), *program = getenv("SSH_ASKPASS");
    if (argc == 2 && socket_name && program && strcmp(argv[0], program) == 0)
        _exit(ask(socket_name, argv[1]));
}
