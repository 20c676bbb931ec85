#include "rendezvous/link.h"

#include <endian.h>
#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "rendezvous/wire.h"

enum { KEY_BYTES = crypto_secretbox_KEYBYTES, BACKLOG_LIMIT_BYTES = 2 * CONTROL_LIMIT_BYTES };

static const uint8_t GREETING[8] = {'d', 'd', 'l', 'i', 'n', 'k', 0, CONTROL_VERSION};
_Static_assert(sizeof GREETING + crypto_kx_PUBLICKEYBYTES == LINK_FIRST_BYTE, "the hello's size");

struct direction {
    uint8_t key[KEY_BYTES];
    uint64_t count;
};

struct link {
    struct wire *wire;
    int fd;
    bool is_dialler;
    enum { AWAITING_HELLO, AWAITING_PROOF, READY, FAILED } state;
    struct secret secret;
    uint8_t public_key[crypto_kx_PUBLICKEYBYTES], private_key[crypto_kx_SECRETKEYBYTES];
    struct direction in, out;
    const struct link_handlers *handlers;
    void *context;
};

static void next_nonce(struct direction *direction, uint8_t nonce[crypto_secretbox_NONCEBYTES])
{
    uint64_t count = htole64(direction->count++);
    memset(nonce, 0, crypto_secretbox_NONCEBYTES);
    memcpy(nonce, &count, sizeof count);
}

static void send_sealed(struct link *link, const char *bytes, size_t length)
{
    uint8_t nonce[crypto_secretbox_NONCEBYTES];
    uint8_t *sealed = xcalloc(length + crypto_secretbox_MACBYTES, 1);
    next_nonce(&link->out, nonce);
    crypto_secretbox_easy(sealed, (const uint8_t *)bytes, length, nonce, link->out.key);
    wire_send(link->wire, sealed, length + crypto_secretbox_MACBYTES);
    free(sealed);
}

static bool unseal(struct link *link, const void *bytes, size_t length, struct buffer *plain)
{
    uint8_t nonce[crypto_secretbox_NONCEBYTES];
    next_nonce(&link->in, nonce);
    uint8_t *room = (uint8_t *)buffer_reserve(plain, length);
    if (crypto_secretbox_open_easy(room, bytes, length, nonce, link->in.key) < 0)
        return false;
    buffer_grew(plain, length - crypto_secretbox_MACBYTES);
    return true;
}

static void fail(struct link *link, int cause)
{
    if (link->state == FAILED)
        return;
    link->state = FAILED;
    link->handlers->failed(link->context, link, cause);
}

static void mix_in_secret(const struct link *link, uint8_t key[KEY_BYTES])
{
    uint8_t exchanged[KEY_BYTES];
    memcpy(exchanged, key, KEY_BYTES);
    crypto_generichash(key, KEY_BYTES, exchanged, KEY_BYTES, link->secret.bytes,
                       sizeof link->secret.bytes);
}

static void take_hello(struct link *link, const uint8_t *bytes, size_t length)
{
    if (length != LINK_FIRST_BYTE || memcmp(bytes, GREETING, sizeof GREETING) != 0 ||
        (link->is_dialler ? crypto_kx_client_session_keys : crypto_kx_server_session_keys)(
            link->in.key, link->out.key, link->public_key, link->private_key,
            bytes + sizeof GREETING) < 0) {
        fail(link, EPROTO);
        return;
    }
    mix_in_secret(link, link->in.key);
    mix_in_secret(link, link->out.key);
    link->state = AWAITING_PROOF;
    if (link->is_dialler)
        send_sealed(link, "", 0);
}

static void take_proof(struct link *link, bool valid)
{
    if (!valid) {
        wire_send(link->wire, "", 0); /* a frame that cannot be opened tells the dialler why */
        fail(link, EACCES);
        return;
    }
    if (!link->is_dialler)
        send_sealed(link, "", 0);
    link->state = READY;
    wire_set_limit(link->wire, CONTROL_LIMIT_BYTES);
    if (link->handlers->ready)
        link->handlers->ready(link->context, link);
}

static void frame_cb(void *context, const void *bytes, size_t length)
{
    struct link *link = context;
    struct buffer plain = {0};
    struct arena arena = {0};
    struct control message;
    if (link->state == AWAITING_HELLO)
        take_hello(link, bytes, length);
    else if (link->state == AWAITING_PROOF)
        take_proof(link, unseal(link, bytes, length, &plain));
    else if (link->state == READY && unseal(link, bytes, length, &plain) &&
             control_decode(plain.data, plain.length, &arena, &message))
        link->handlers->message(link->context, link, &message);
    else
        fail(link, EPROTO);
    arena_free(&arena);
    buffer_free(&plain);
}

static void closed_cb(void *link, int cause)
{
    fail(link, cause == EMSGSIZE ? EPROTO : cause);
}

struct link *link_open(struct event_base *base, int fd, bool is_dialler,
                       const struct secret *secret, const struct link_handlers *handlers,
                       void *context)
{
    static const struct wire_handlers wire_handlers = {.frame = frame_cb, .closed = closed_cb};
    struct link *link = xcalloc(1, sizeof *link);
    *link = (struct link){
        .wire = wire_open(base, fd, fd, LINK_FIRST_BYTE, &wire_handlers, link),
        .fd = fd,
        .is_dialler = is_dialler,
        .secret = *secret,
        .handlers = handlers,
        .context = context,
    };
    /* Pings that are still queued at the close must not arrive later, and pass for signs of life.
     */
    if (is_dialler)
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
    crypto_kx_keypair(link->public_key, link->private_key);
    uint8_t hello[LINK_FIRST_BYTE];
    memcpy(mempcpy(hello, GREETING, sizeof GREETING), link->public_key, sizeof link->public_key);
    wire_send(link->wire, hello, sizeof hello);
    return link;
}

void link_close(struct link *link)
{
    if (!link)
        return;
    wire_close(link->wire);
    sodium_memzero(link, sizeof *link);
    free(link);
}

void link_send(struct link *link, const struct control *message)
{
    if (wire_backlog(link->wire) > BACKLOG_LIMIT_BYTES) {
        shutdown(link->fd, SHUT_RDWR); /* the peer does not read; the loop reports the end */
        return;
    }
    struct buffer plain = {0};
    control_encode(message, &plain);
    send_sealed(link, plain.data, plain.length);
    buffer_free(&plain);
}

bool link_was_closed_by_peer(int cause)
{
    return cause == 0 || cause == ECONNRESET || cause == EPIPE;
}
