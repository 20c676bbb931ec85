/* The ddlaunch commands that are watching the job. The first is the one that started it. */
#pragma once

#include <event2/event.h>

#include "launcher/keeper/record.h"
#include "launcher/keeper/view_protocol.h"
#include "rendezvous/codec.h"

struct viewers_handlers {
    void (*signal)(void *context, int number);
    void (*input)(void *context, struct blob bytes, bool was_typed);
    /* The first viewer lost its terminal, or else was killed. */
    void (*owner_gone)(void *context, bool has_hung_up);
    void (*drained)(void *context);
    /* What `ddlaunch status` shows of the ranks. */
    json_t *(*ranks)(void *context);
};

struct viewers *viewers_create(struct event_base *base, int owner_fd, struct record *record,
                               const struct viewers_handlers *handlers, void *context);
void viewers_destroy(struct viewers *viewers);

/* Output also goes to the record. */
void viewers_send(struct viewers *viewers, enum view_kind kind, const void *bytes, size_t length);
/* Asks for one piece of the first viewer's standard input, unless it has been asked already. */
void viewers_want_input(struct viewers *viewers);
/* Lets the first viewer exit while the job goes on. */
void viewers_release_owner(struct viewers *viewers);
/* Tells all of them to exit. */
void viewers_finish(struct viewers *viewers, int exit_code);

/* Whether the first viewer is behind, so that no more output should be asked for. */
bool viewers_are_behind(const struct viewers *viewers);
bool viewers_have_owner(const struct viewers *viewers);
bool viewers_are_flushed(const struct viewers *viewers);
