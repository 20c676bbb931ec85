#include "tests/unit/unit.h"

#include <errno.h>
#include <signal.h>
#include <sodium.h>
#include <sys/socket.h>
#include <unistd.h>

#include "rendezvous/link.h"

struct end {
    struct link *link;
    int relay; /* the test's own end of the link's socket */
    bool is_ready;
    int failure; /* -1 for none */
    struct buffer heard;
};

struct pair {
    struct event_base *base;
    struct end ends[2];
    struct buffer carried; /* every byte that crossed */
};

static void ready_cb(void *end, struct link *link)
{
    (void)link;
    ((struct end *)end)->is_ready = true;
}

static void message_cb(void *end, struct link *link, const struct control *message)
{
    (void)link;
    buffer_add_text(&((struct end *)end)->heard, message->text);
}

static void failed_cb(void *end, struct link *link, int cause)
{
    (void)link;
    ((struct end *)end)->failure = cause;
}

static void carry(struct pair *pair)
{
    for (int turn = 0; turn < 16; turn++) {
        char bytes[4096];
        ssize_t got = recv(pair->ends[turn % 2].relay, bytes, sizeof bytes, MSG_DONTWAIT);
        if (got > 0) {
            buffer_add(&pair->carried, bytes, (size_t)got);
            assert_int_equal(write(pair->ends[1 - turn % 2].relay, bytes, (size_t)got), got);
        }
        event_base_loop(pair->base, EVLOOP_NONBLOCK);
    }
}

static void pair_open(struct pair *pair, uint8_t dialler_secret)
{
    static const struct link_handlers handlers = {ready_cb, message_cb, failed_cb};
    *pair = (struct pair){.base = event_base_new()};
    for (int i = 0; i < 2; i++) {
        int fds[2];
        struct secret secret = {{i ? 1 : dialler_secret}};
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, fds), 0);
        pair->ends[i] = (struct end){.relay = fds[1], .failure = -1};
        pair->ends[i].link = link_open(pair->base, fds[0], !i, &secret, &handlers, &pair->ends[i]);
    }
    carry(pair);
}

static void pair_close(struct pair *pair)
{
    for (int i = 0; i < 2; i++) {
        link_close(pair->ends[i].link);
        close(pair->ends[i].relay);
        buffer_free(&pair->ends[i].heard);
    }
    buffer_free(&pair->carried);
    event_base_free(pair->base);
}

static void say(struct pair *pair, const char *text)
{
    link_send(pair->ends[0].link, &(struct control){.type = CONTROL_NOTICE, .text = text});
    carry(pair);
}

TEST(messages_arrive_and_cannot_be_read_on_the_way)
{
    struct pair pair;
    pair_open(&pair, 1);
    assert_true(pair.ends[0].is_ready && pair.ends[1].is_ready);
    assert_int_equal(pair.carried.data[0], LINK_FIRST_BYTE);
    say(&pair, "last words");
    assert_string_equal(buffer_text(&pair.ends[1].heard), "last words");
    assert_null(memmem(pair.carried.data, pair.carried.length, "last words", 10));
    pair_close(&pair);
}

TEST(another_secret_is_refused_and_told_so)
{
    struct pair pair;
    pair_open(&pair, 2);
    for (int i = 0; i < 2; i++) {
        assert_false(pair.ends[i].is_ready);
        assert_int_equal(pair.ends[i].failure, EACCES);
    }
    pair_close(&pair);
}

TEST(a_repeated_frame_ends_the_link)
{
    struct pair pair;
    pair_open(&pair, 1);
    buffer_truncate(&pair.carried, 0);
    say(&pair, "once");
    assert_true(write(pair.ends[1].relay, pair.carried.data, pair.carried.length) > 0);
    carry(&pair);
    assert_string_equal(buffer_text(&pair.ends[1].heard), "once");
    assert_int_equal(pair.ends[1].failure, EPROTO);
    pair_close(&pair);
}

int main(void)
{
    if (sodium_init() < 0)
        return 1;
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_arrive_and_cannot_be_read_on_the_way),
        cmocka_unit_test(another_secret_is_refused_and_told_so),
        cmocka_unit_test(a_repeated_frame_ends_the_link),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
