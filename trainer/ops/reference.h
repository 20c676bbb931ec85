/* The op table in plain f32 loops: the definition of each op, and what backends are checked
 * against. It has no comm table. */
#pragma once

#include "trainer/ops/backend.h"

extern const struct backend reference_backend;
