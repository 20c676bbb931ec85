/* A job's folder on the machine where ddlaunch ran: events.jsonl and output.log. It is how later
 * commands find the job, and how they know its end. docs/jobs.md gives the format. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"
#include "base/json_text.h"
#include "base/strv.h"

enum { RECORD_FORMAT = 1 };

/* The keeper's side. Writing never fails a job, and every call accepts NULL. */
struct record *record_create(const char *name, struct error *error);
struct record *record_open(const char *folder, struct error *error);
void record_destroy(struct record *record);
/* Takes over `fields`, an object, and adds the time and the event's name. */
void record_event(struct record *record, const char *event, json_t *fields);
void record_output(struct record *record, const void *bytes, size_t length);
/* The socket on which viewers connect, or -1. The record owns it. */
int record_listener(const struct record *record);
void record_stop_listening(struct record *record);

/* Other commands' side. Folders come oldest first; `name` may be NULL for all. */
int record_find(const char *name, struct strv *folders, struct error *error);
/* An array of the events. */
json_t *record_read(const char *folder, struct error *error);
/* A blocking socket to the job's keeper, or -1 if it has none on this machine. */
int record_connect(const char *folder);
