/* Three clients of a small store. Raw bytes seldom get past their first length, so an input is a
 * script: each step of three bytes sends a well-formed request or raw bytes, reads, or reconnects.
 */
#include <sys/socket.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/reader.h"
#include "rendezvous/store_protocol.h"
#include "rendezvous/store_server.h"
#include "tests/fuzz/fuzz.h"

enum { CLIENT_COUNT = 3, MEMORY_LIMIT_BYTES = 40000 };

/* n: a count of 2, k: a key, v: a value, 4 and 8: an integer of that size. */
static const char *const layouts[STORE_QUERY_COUNT] = {
    "4",   "kv",    "kvv", "k", "k8", "nkk", "nkk", "", "k",  "kv",
    "nkk", "nkvkv", "",    "4", "kv", "k",   "k",   "", "k8",
};

static void add_field(struct buffer *out, char kind, unsigned choice)
{
    static const char long_value[6000] = "7";
    static const size_t value_lengths[] = {0, 1, 3000, sizeof long_value};
    if (kind == 'k') {
        buffer_add_u64(out, 1);
        buffer_add_u8(out, (uint8_t)choice);
    } else if (kind == 'v') {
        buffer_add_u64(out, value_lengths[choice]);
        buffer_add(out, long_value, value_lengths[choice]);
    } else if (kind == '4') {
        buffer_add_u32(out, STORE_MAGIC);
    } else {
        buffer_add_u64(out, kind == 'n' ? 2 : choice);
    }
}

static void add_request(struct buffer *out, unsigned type, unsigned choices)
{
    buffer_add_u8(out, (uint8_t)type);
    for (const char *kind = layouts[type]; *kind; kind++, choices >>= 2)
        add_field(out, *kind, choices & 3);
}

/* In two pieces, with a turn of the server after each. */
static void deliver(struct event_base *base, int fd, struct buffer *bytes, size_t cut)
{
    cut %= bytes->length + 1;
    send(fd, bytes->data, cut, MSG_NOSIGNAL);
    event_base_loop(base, EVLOOP_NONBLOCK);
    send(fd, bytes->data + cut, bytes->length - cut, MSG_NOSIGNAL);
    event_base_loop(base, EVLOOP_NONBLOCK);
    buffer_free(bytes);
}

/* The server's end has a tiny buffer, so that clients stall. */
static int connect_client(struct event_base *base, struct store_server *server)
{
    int ends[2], size = 1;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &size, sizeof size);
    store_server_adopt(server, ends[0]);
    struct buffer greeting = {0};
    add_request(&greeting, STORE_VALIDATE, 0);
    deliver(base, ends[1], &greeting, 2);
    return ends[1];
}

static void run_step(struct event_base *base, struct store_server *server, int *clients,
                     struct reader *script)
{
    unsigned action = reader_u8(script) % 32, who = reader_u8(script), choices = reader_u8(script);
    int *client = &clients[who % CLIENT_COUNT];
    struct buffer bytes = {0};
    if (action < STORE_QUERY_COUNT) {
        add_request(&bytes, action, choices);
        deliver(base, *client, &bytes, who);
    } else if (action == 31) {
        size_t length = choices < script->left ? choices : script->left;
        buffer_add(&bytes, reader_bytes(script, length), length);
        deliver(base, *client, &bytes, who);
    } else if (action >= 28) {
        close(*client);
        *client = connect_client(base, server);
    } else {
        char replies[1 << 14];
        recv(*client, replies, sizeof replies, 0);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct event_base *base = event_base_new();
    struct store_server *server = store_server_create(base, NULL, NULL);
    store_server_limit_memory(server, MEMORY_LIMIT_BYTES);
    int clients[CLIENT_COUNT];
    for (int i = 0; i < CLIENT_COUNT; i++)
        clients[i] = connect_client(base, server);
    for (struct reader script = reader_over(data, size); script.left >= 3;)
        run_step(base, server, clients, &script);
    store_server_destroy(server); /* asserts that all memory was accounted for */
    for (int i = 0; i < CLIENT_COUNT; i++)
        close(clients[i]);
    event_base_free(base);
    return 0;
}
