/* One rank's training run: what train.c steps, saver.c saves and resume.c restores. */
#pragma once

#include "trainer/data/order.h"
#include "trainer/job/job.h"
#include "trainer/models/family.h"
#include "trainer/models/optimizer.h"
#include "trainer/run/history.h"
#include "trainer/run/identity.h"
#include "trainer/run/output.h"

/* The random streams that come from --seed. */
enum { STREAM_ADAPTER, STREAM_STEPS, STREAM_EVALUATION };

struct run {
    struct ddlora *job;
    const struct options *options;
    struct arena arena;
    struct device *device;
    const struct family *family;
    struct model *model;
    struct samples *data, *held_out; /* the second may be NULL */
    const char *eval_data;  /* the fingerprint of the latest start's that had any, or NULL */
    bool eval_data_changed; /* at some start, so that earlier losses do not compare with later */
    struct order order;
    struct lr_plan lr;
    struct plan plan;
    float *start; /* the first adapter, on the host, until it is loaded */
    struct identity identity;
    struct group group;
    struct output output;
    struct optimizer optimizer;
    struct history history; /* its step is the last one completed */
    bool is_as_resumed;     /* nothing has changed since this disk's own checkpoint was read */
};

/* Reads and checks everything, meets the other ranks and claims --out. Loads no weights. Close
 * the run even after a failure. */
int run_open(struct run *run, struct ddlora *job, struct error *error);
/* Loads the model, with `start` as its adapter, and opens the optimizer unless resuming has. */
int run_load(struct run *run, struct error *error);
void run_close(struct run *run);
