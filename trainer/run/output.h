/* The --out folder. Of the ranks that see the same one, the lowest writes to it, and holds a lock
 * that dies with the process. */
#pragma once

#include <stdio.h>

#include "trainer/job/group.h"
#include "trainer/job/job.h"

struct output {
    const char *folder, *host;
    char *checkpoints; /* the folder for them */
    char *lock_path;
    int lock;
    bool is_writer;
    bool is_taken;      /* by another run, since this one began */
    int64_t sound_step; /* of the newest checkpoint here that this rank has read or written, or 0 */
};

/* All ranks call this together. It fails if another live run has the folder. */
int output_claim(struct output *output, const struct ddlora *job, struct group *group,
                 struct error *error);
/* Becomes the writer if the writer has gone. */
bool output_take_over(struct output *output);
/* Whether this rank is still the writer; ask before each write. A lock that someone has removed,
 * perhaps with the whole folder, is made again, unless another run got there first. */
bool output_may_write(struct output *output);
/* Accepts a zeroed output. */
void output_close(struct output *output);

/* Removes the files whose names match a shell pattern, as far as it can. */
void output_remove_matching(const char *folder, const char *pattern);
/* Whether the file has just the bytes of `expected`, which this closes, and which may be NULL. */
bool output_file_holds(const char *path, FILE *expected);
/* Moves each file of `source` into `folder`, unless that has the same one already. */
int output_move_changed(const char *source, const char *folder, struct error *error);
