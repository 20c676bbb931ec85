/* A folder for a group of tests to write in, and the way to the source tree. */
#pragma once

#include "tests/unit/unit.h"

#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

static char scratch_folder[] = "/tmp/ddlaunch-test-XXXXXX";
static char *scratch_source_tree;

/* A group's set-up: makes the folder the working directory. `make check` sets srcdir. */
static inline int scratch_enter(void **state)
{
    (void)state;
    const char *source = getenv("srcdir");
    scratch_source_tree = realpath(source ? source : ".", NULL);
    return mkdtemp(scratch_folder) ? chdir(scratch_folder) : -1;
}

static inline int scratch_leave(void **state)
{
    (void)state;
    struct error error;
    free(scratch_source_tree);
    return file_remove_tree(scratch_folder, &error);
}

static inline void scratch_write(const char *path, const char *text)
{
    struct error error;
    char *folder = xstrdup(path);
    assert_int_equal(file_make_directories(dirname(folder), 0700, &error), 0);
    free(folder);
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}
