/* One row of a data set, of any kind, as a sample. */
#pragma once

#include "trainer/data/dataset.h"
#include "trainer/data/row_reader.h"

/* Replaces the sample, uncut, and names the kind that the row was taken for. The error lacks the
 * file and the line. */
int row_encode(const struct row *row, struct chat *chat, const struct dataset_options *options,
               struct sample *sample, const char **kind_name, struct error *error);
