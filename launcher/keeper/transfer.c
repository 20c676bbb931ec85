#include "launcher/keeper/transfer.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/os/process.h"

struct transfer {
    struct children *children;
    struct transfer_request request;
    pid_t pid;
    int words; /* from the child: its report, a NUL, and the failure */
};

void transfer_read_back(int fd, struct buffer *out)
{
    for (ssize_t got = 1; got > 0; buffer_grew(out, got > 0 ? (size_t)got : 0))
        got = pread(fd, buffer_reserve(out, STREAM_CHUNK_BYTES), STREAM_CHUNK_BYTES,
                    (off_t)out->length);
}

static void send_request(const struct transfer_request *request)
{
    struct buffer message = {0}, frame = {0};
    channel_encode(&(struct channel_message){.type = request->type, .text = request->folder},
                   &message);
    buffer_add_u32(&frame, (uint32_t)message.length);
    buffer_add(&frame, message.data, message.length);
    file_write_all(STDOUT_FILENO, frame.data, frame.length); /* the body notices a failure */
    buffer_free(&frame);
    buffer_free(&message);
}

static int child_body(void *context)
{
    const struct transfer_request *request = context;
    struct stream stream = {.in_fd = STDIN_FILENO, .out_fd = STDOUT_FILENO};
    struct buffer words = {0};
    struct error error;
    send_request(request);
    bool failed = stream_receive(&stream, STREAM_READY, STREAM_READY, &error) < 0 ||
                  request->body(request->context, &stream, &words, &error) < 0;
    buffer_add_u8(&words, 0);
    buffer_add_text(&words, failed ? error.text : "");
    file_write_all(STDERR_FILENO, words.data, words.length);
    stream_free(&stream);
    return failed;
}

static void exited_cb(void *context, pid_t pid, int wait_status)
{
    (void)pid;
    struct transfer *transfer = context;
    struct transfer_request request = transfer->request;
    struct buffer words = {0};
    transfer_read_back(transfer->words, &words);
    file_close(&transfer->words);
    free(transfer);
    const char *report = buffer_text(&words);
    const char *failure =
        strlen(report) < words.length ? report + strlen(report) + 1 : "the transfer was killed";
    request.done(request.context, report, wait_status ? failure : NULL);
    buffer_free(&words);
}

struct transfer *transfer_start(struct children *children, const struct transfer_request *request,
                                struct error *error)
{
    struct transfer started = {children, *request, -1, memfd_create("transfer", MFD_CLOEXEC)};
    struct process_options options = {
        .stdio = {request->from_agent, request->to_agent, started.words},
        .extra_fd = request->data_fd,
        .context = &started.request};
    if (started.words < 0)
        error_write_errno(error, "cannot start the transfer");
    else
        started.pid = process_fork(child_body, &options, error);
    if (started.pid < 0) {
        file_close(&started.words);
        return NULL;
    }
    struct transfer *transfer = xcalloc(1, sizeof *transfer);
    *transfer = started;
    children_watch(children, transfer->pid, exited_cb, transfer);
    return transfer;
}

void transfer_abandon(struct transfer *transfer)
{
    if (!transfer)
        return;
    children_forget(transfer->children, transfer->pid);
    file_close(&transfer->words);
    free(transfer);
}
