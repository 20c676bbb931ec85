#include "trainer/job/group.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "rendezvous/ddheartbeat.h"
#include "rendezvous/store_client.h"

enum { CONNECT_TIMEOUT_MS = 5 * 60 * 1000, MAX_PAUSE_US = 50000, TOKEN_LENGTH = 16 };

struct meeting {
    struct group *group;
    struct store_client *store;
    const volatile int *stop;
    const char *build; /* ranks can work together only if this is the same */
};

struct key {
    char text[160];
};

static struct key key_of(const char *scope, const char *name, int rank)
{
    struct key key;
    snprintf(key.text, sizeof key.text, "ddlora/%s/%s/%d", scope, name, rank);
    return key;
}

static int make_token(char token[TOKEN_LENGTH + 1], struct error *error)
{
    uint64_t bits;
    if (getrandom(&bits, sizeof bits, 0) < 0)
        return error_errno(error, "getrandom");
    snprintf(token, TOKEN_LENGTH + 1, "%016" PRIx64, bits);
    return 0;
}

static int pause_longer(const struct meeting *meeting, unsigned *pause_us, struct error *error)
{
    usleep(*pause_us);
    *pause_us = *pause_us < MAX_PAUSE_US ? *pause_us * 5 / 4 + 100 : MAX_PAUSE_US;
    return *meeting->stop ? error_set(error, "stopped") : 0;
}

/* 1 with the value, 0 if the key is not there yet, or -1. */
static int peek(const struct meeting *meeting, struct key key, struct buffer *value,
                struct error *error)
{
    int found = store_client_check(meeting->store, key.text, error);
    if (found > 0 && store_client_get(meeting->store, key.text, CONNECT_TIMEOUT_MS, value, error))
        return -1;
    return found;
}

static int await(const struct meeting *meeting, struct key key, struct buffer *value,
                 struct error *error)
{
    int found;
    for (unsigned pause_us = 0; (found = peek(meeting, key, value, error)) == 0;)
        if (pause_longer(meeting, &pause_us, error) < 0)
            return -1;
    return found < 0 ? -1 : 0;
}

static int put(const struct meeting *meeting, struct key key, const char *text, struct error *error)
{
    return store_client_set(meeting->store, key.text, text, strlen(text), error);
}

/* torchrun keeps its store across restarts, so any fixed key may be left from a dead attempt.
 * Each rank therefore announces a fresh token, rank 0 answers under that token with the session,
 * and all later keys lie under the session. Returns 1 once the rank has confirmed it. */
static int invite(const struct meeting *meeting, int rank, struct error *error)
{
    const char *session = meeting->group->session;
    struct buffer token = {0};
    int here = store_client_check(meeting->store, key_of(session, "here", rank).text, error);
    int knocked = here == 0 ? peek(meeting, key_of("any", "token", rank), &token, error) : 0;
    if (knocked > 0) {
        char *answer = xasprintf("%s%s", session, meeting->build);
        knocked = put(meeting, key_of(buffer_text(&token), "answer", rank), answer, error);
        free(answer);
    }
    buffer_free(&token);
    return knocked < 0 ? -1 : here;
}

static int host_meeting(const struct meeting *meeting, struct error *error)
{
    int ranks = meeting->group->place->ranks, missing = ranks - 1, result = 0;
    bool *present = xcalloc(ranks, sizeof *present);
    for (unsigned pause_us = 0; missing > 0 && result >= 0;) {
        result = pause_longer(meeting, &pause_us, error);
        for (int rank = 1; rank < ranks && result >= 0; rank++) {
            if (!present[rank] && (result = invite(meeting, rank, error)) > 0) {
                present[rank] = true;
                missing--;
                pause_us = 0;
            }
        }
    }
    free(present);
    return result < 0 ? -1 : 0;
}

/* Leaves rank 0's build in `answer`. */
static int attend_meeting(const struct meeting *meeting, struct buffer *answer, struct error *error)
{
    char *session = meeting->group->session;
    int rank = meeting->group->place->rank;
    if (put(meeting, key_of("any", "token", rank), session, error) < 0 ||
        await(meeting, key_of(session, "answer", rank), answer, error) < 0)
        return -1;
    snprintf(session, TOKEN_LENGTH + 1, "%.16s", buffer_text(answer));
    buffer_drop_front(answer, strlen(session));
    return put(meeting, key_of(session, "here", rank), "", error);
}

static int lost_peer(struct error *error)
{
    return error_prefix(error, "lost a peer");
}

static int meet(const struct meeting *meeting, struct error *error)
{
    const struct place *place = meeting->group->place;
    if (place->rank == 0)
        return host_meeting(meeting, error) < 0 ? lost_peer(error) : 0;
    struct buffer theirs = {0};
    int result = attend_meeting(meeting, &theirs, error) < 0 ? lost_peer(error) : 0;
    if (result == 0 && strcmp(buffer_text(&theirs), meeting->build) != 0)
        result = error_set(error, "%s runs %s, but rank 0 runs %s", place->host, meeting->build,
                           buffer_text(&theirs));
    buffer_free(&theirs);
    return result;
}

static int session_set(void *context, const char *name, const void *value, size_t length,
                       struct error *error)
{
    const struct meeting *meeting = context;
    return store_client_set(meeting->store, key_of(meeting->group->session, name, 0).text, value,
                            length, error);
}

static int session_get(void *context, const char *name, struct buffer *value, struct error *error)
{
    const struct meeting *meeting = context;
    return await(meeting, key_of(meeting->group->session, name, 0), value, error);
}

static struct store_client *connect_store(struct error *error)
{
    const char *address = getenv("MASTER_ADDR"), *hosted = getenv("TORCHELASTIC_USE_AGENT_STORE");
    int port = 0;
    if (place_variable("MASTER_PORT", 1, 65535, &port, error) < 0)
        return NULL;
    if (address && port && hosted && strcmp(hosted, "True") == 0)
        return store_client_connect(address, port, CONNECT_TIMEOUT_MS, error);
    error_write(error, "WORLD_SIZE asks for several ranks, but no launcher serves a store "
                       "(MASTER_ADDR, MASTER_PORT, TORCHELASTIC_USE_AGENT_STORE=True): start this "
                       "with ddlaunch or torchrun --no-python");
    return NULL;
}

int group_join(struct group *group, const struct place *place, struct device *device,
               const volatile int *stop, struct error *error)
{
    *group = (struct group){.place = place, .ops = device->ops->comm};
    if (make_token(group->session, error) < 0)
        return -1;
    ddheartbeat_waiting(place->ranks > 1);
    if (place->ranks == 1)
        return 0;
    char *build = xasprintf("version " PACKAGE_VERSION " on --device %s", device->ops->name);
    struct meeting meeting = {group, connect_store(error), stop, build};
    struct comm_setup setup = {place->rank, place->ranks, stop, &meeting, session_set, session_get};
    if (meeting.store && meet(&meeting, error) == 0) {
        group->comm = group->ops->connect(device, &setup, error);
        if (!group->comm)
            error_write_prefix(error, "cannot connect to the other ranks");
    }
    if (meeting.store)
        store_client_destroy(meeting.store);
    free(build);
    ddheartbeat_waiting(false);
    return group->comm ? 0 : -1;
}

void group_leave(struct group *group)
{
    if (group->comm)
        group->ops->destroy(group->comm);
    group->comm = NULL;
}

void group_farewell(struct group *group)
{
    struct error ignored;
    group_barrier(group, &ignored);
}

static int after_waiting(int result, struct error *error)
{
    ddheartbeat_waiting(false);
    if (result == COMM_OWN_FAULT)
        return -1;
    return result < 0 ? lost_peer(error) : 0;
}

int group_sum(struct group *group, float *values, size_t count, struct error *error)
{
    if (group->place->ranks == 1)
        return 0;
    ddheartbeat_waiting(true);
    return after_waiting(group->ops->sum(group->comm, values, count, error), error);
}

int group_gather(struct group *group, const void *mine, size_t bytes, void *all,
                 struct error *error)
{
    if (group->place->ranks == 1) {
        memcpy(all, mine, bytes);
        return 0;
    }
    ddheartbeat_waiting(true);
    return after_waiting(group->ops->gather(group->comm, mine, bytes, all, error), error);
}

int group_broadcast(struct group *group, void *host, size_t bytes, int root, struct error *error)
{
    if (group->place->ranks == 1)
        return 0;
    ddheartbeat_waiting(true);
    return after_waiting(group->ops->broadcast(group->comm, host, bytes, root, error), error);
}

int group_barrier(struct group *group, struct error *error)
{
    uint64_t mine = 0, *all = xcalloc(group->place->ranks, sizeof *all);
    int result = group_gather(group, &mine, sizeof mine, all, error);
    free(all);
    return result;
}
